package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// editedPayload returns the payload that a person meant by what an editor saved. If the
// original is text, it undoes what editors add unasked: a byte order mark, UTF-16, CRLF
// and a final line break. If the original is JSON, the edit must be too.
func editedPayload(original, saved []byte) ([]byte, error) {
	if !utf8.Valid(original) || bytes.IndexByte(original, 0) >= 0 {
		return saved, nil
	}
	edited, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), saved)
	if err != nil || !utf8.Valid(edited) {
		return nil, errors.New("the original payload is UTF-8, and the edit is not; save it as UTF-8")
	}
	crlf, lf, byteOrderMark := []byte("\r\n"), []byte("\n"), []byte("\uFEFF")
	if !bytes.Contains(original, crlf) {
		edited = bytes.ReplaceAll(edited, crlf, lf)
	}
	if !bytes.HasSuffix(original, lf) {
		edited = bytes.TrimRight(edited, "\r\n")
	}
	text, marked := bytes.CutPrefix(original, byteOrderMark)
	if isDocument := json.Valid(text) && bytes.ContainsAny(text, "{["); isDocument {
		if syntax, broken := errors.AsType[*json.SyntaxError](json.Unmarshal(edited, new(json.RawMessage))); broken {
			line := 1 + bytes.Count(edited[:min(int(syntax.Offset), len(edited))], lf)
			return nil, fmt.Errorf("the original payload is JSON, and the edit is not: line %d: %w", line, syntax)
		}
	}
	if marked {
		edited = append(bytes.Clone(byteOrderMark), edited...)
	}
	return append([]byte{}, edited...), nil
}
