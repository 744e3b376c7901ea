package triage

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// exportLine is version 1 of the export format. Each line stands alone, so that
// files can be cut, searched and joined. Only Message is read back.
type exportLine struct {
	Version   int               `json:"tailrace_export"`
	Queue     string            `json:"queue"`
	ID        string            `json:"id"`
	MessageID string            `json:"message_id,omitempty"`
	Reason    deadletter.Reason `json:"reason"`
	Redacted  bool              `json:"redacted,omitempty"`
	// Message is as it was parked, with every failure header.
	Message *deadletter.Envelope `json:"message"`
}

type exporter struct {
	out       *bufio.Writer
	queue     string
	redaction Redaction
}

func newExporter(out io.Writer, queue string, redaction Redaction) exporter {
	const buffer = 256 << 10
	return exporter{bufio.NewWriterSize(out, buffer), queue, redaction}
}

func (e exporter) write(letter *deadletter.Letter, message *deadletter.Envelope) error {
	line := exportLine{Version: 1, Queue: e.queue, ID: letter.ID, MessageID: letter.MessageID, Reason: letter.Reason}
	if !e.redaction.IsZero() {
		line.Redacted, message = true, new(e.redaction.parked(message))
	}
	// The message takes the place of the closing null, which spares it a second scan by encoding/json.
	head, headErr := json.Marshal(line)
	encoded, err := message.MarshalJSON()
	if err = cmp.Or(headErr, err); err != nil {
		return fmt.Errorf("letter %s: %w", letter.ID, err)
	}
	_, _ = e.out.Write(safetext.JSON(bytes.TrimSuffix(head, []byte("null}")))) // The last write repeats their errors.
	_, _ = e.out.Write(safetext.JSON(encoded))
	_, err = e.out.WriteString("}\n")
	return err
}

// Export writes the matching letters as JSON Lines, without loss, and leaves them
// parked. It returns how many. With a redaction the file is for reading only, and
// Import refuses it.
func Export(ctx context.Context, broker *brokers.Broker, queue string, filter Filter, redaction Redaction, out io.Writer) (n int, err error) {
	e := newExporter(out, queue, redaction)
	err = browse(ctx, broker, queue, filter, func(letter *deadletter.Letter, message *deadletter.Envelope) error {
		n++
		return e.write(letter, message)
	})
	if flushErr := e.out.Flush(); flushErr != nil {
		return n, flushErr
	}
	return n, err
}

// maxLineBytes holds the largest message that any broker takes, at its worst escaping.
const maxLineBytes = 1 << 30

// readExport passes each line's message to visit, from the start of the file.
func readExport(ctx context.Context, file io.ReadSeeker, visit func(*deadletter.Envelope) error) error {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(make([]byte, 256<<10), maxLineBytes)
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		// Some other kind of file is refused at once, and not after a gigabyte.
		if start := bytes.TrimLeft(data, " \t\r\uFEFF"); len(start) > len(byteOrderMark) && start[0] != '{' && start[0] != '\n' {
			return len(data), start[:1], nil
		}
		return bufio.ScanLines(data, atEOF)
	})
	number := 1
	for ; lines.Scan(); number++ {
		line := bytes.Trim(lines.Bytes(), " \t\r\uFEFF") // Files that were joined have a mark in the middle.
		if len(line) == 0 {
			continue
		}
		message, err := decodeLine(line)
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		if err := errors.Join(ctx.Err(), visit(message)); err != nil {
			return err
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than the limit of 1 GiB", number)
	}
	return lines.Err()
}

func decodeLine(text []byte) (*deadletter.Envelope, error) {
	switch {
	case text[0] != '{' || len(text) == 1:
		return nil, errors.New("it is not a JSON object on one line, as 'tailrace export' writes; jq needs -c to keep that form")
	case !utf8.Valid(text):
		return nil, errors.New("it is not valid UTF-8; save the file as UTF-8")
	}
	var line exportLine
	err := jsonv2.Unmarshal(text, &line, jsontext.AllowInvalidUTF8(true)) // Here that means only a lone surrogate.
	switch {
	case line.Version > 1:
		return nil, fmt.Errorf("its format is version %d, and this Tailrace knows only 1: upgrade Tailrace", line.Version)
	case err != nil:
		return nil, err
	case line.Version != 1:
		return nil, errors.New("it has no tailrace_export field; import takes what export writes, and not what list --json does")
	case line.Message == nil:
		return nil, errors.New("it has no message")
	case line.Redacted:
		return nil, errors.New("it was exported with redaction, so it is not the whole message")
	}
	return line.Message, line.Message.Headers.Validate()
}
