package console

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

const (
	shownText, shownBinary = 64 << 10, 2 << 10
	longestEdit            = 1 << 20
	// deepestIndent keeps indentation, which grows with the square of the depth, in proportion.
	deepestIndent = 32
)

// payloadView is a payload made readable.
type payloadView struct {
	// Kind is JSON, text, binary, empty or null.
	Kind, Size string
	Pieces     []piece
	// Cut is set if only its start is shown.
	Cut bool
}

// piece is a run of text in one colour.
type piece struct{ Class, Text string }

var jsonToken = regexp.MustCompile(`"(?:[^"\\]|\\.)*":?|[-+.\w]+|[^-+.\w"]+`)

func isText(payload []byte) bool { return utf8.Valid(payload) && bytes.IndexByte(payload, 0) < 0 }

func viewPayload(payload []byte) payloadView {
	v := payloadView{Size: humanize.IBytes(uint64(len(payload)))}
	switch text := bytes.TrimPrefix(payload, []byte("\uFEFF")); {
	case payload == nil:
		v.Kind = "null"
	case len(payload) == 0:
		v.Kind = "empty"
	case !isText(payload):
		v.Kind, v.Cut = "binary", len(payload) > shownBinary
		v.Pieces = []piece{{Text: hex.Dump(payload[:min(len(payload), shownBinary)])}}
	case len(text) <= shownText && json.Valid(text):
		v.Kind, v.Pieces = "JSON", colour(indent(text))
	default:
		v.Kind, v.Cut = "text", len(payload) > shownText
		v.Pieces = []piece{{Text: safetext.Block(strings.ReplaceAll(safetext.Fit(string(text), shownText), "\r\n", "\n"))}}
	}
	return v
}

// indent takes valid JSON, and keeps its numbers, escapes and order as they are written.
func indent(document []byte) string {
	depth := 0
	for _, token := range jsonToken.FindAll(document, -1) {
		for i := 0; token[0] != '"' && i < len(token); i++ {
			switch token[i] {
			case '{', '[':
				if depth++; depth > deepestIndent {
					return string(document)
				}
			case '}', ']':
				depth--
			}
		}
	}
	var out bytes.Buffer
	_ = json.Indent(&out, bytes.TrimSpace(document), "", "  ") // It is valid.
	return out.String()
}

func colour(document string) (pieces []piece) {
	for _, token := range jsonToken.FindAllString(document, -1) {
		class := ""
		switch first := token[0]; {
		case token == `"`+triage.Redacted+`"`:
			class = "hidden-value"
		case first == '"' && strings.HasSuffix(token, ":"):
			class = "json-name"
		case first == '"':
			class = "json-string"
		case strings.IndexByte("-0123456789tfn", first) >= 0:
			class = "json-literal"
		}
		pieces = append(pieces, piece{class, safetext.Block(token)})
	}
	return pieces
}
