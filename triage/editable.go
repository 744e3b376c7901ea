package triage

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
)

var editMark = regexp.MustCompile(`\[redacted [0-9]+\]`)

// hiddenField is a value that a mark stands for.
type hiddenField struct {
	path  string
	value []byte
}

// Editable returns a payload for a person to edit, with a numbered mark, such as
// "[redacted 1]", for each hidden value. It fails for a payload that is hidden whole.
func (r Redaction) Editable(payload []byte) ([]byte, error) {
	text, _, err := r.mark(payload)
	return text, err
}

func (r Redaction) mark(payload []byte) (text []byte, hidden map[string]hiddenField, err error) {
	hidden = map[string]hiddenField{}
	text = r.substituted(payload, func(path string, value []byte) []byte {
		mark := quoted(fmt.Sprintf("[redacted %d]", len(hidden)+1))
		hidden[string(mark)] = hiddenField{path, value}
		return mark
	})
	if len(r.Fields) > 0 && string(text) == Redacted {
		return nil, nil, errors.New("the whole payload is redacted, so it cannot be edited")
	}
	return text, hidden, nil
}

// substituted keeps a byte order mark, since its result is sent.
func (r Redaction) substituted(payload []byte, substitute func(path string, value []byte) []byte) []byte {
	pass := redactor{Redaction: r, substitute: substitute}
	text := pass.payload(payload)
	if rest, marked := bytes.CutPrefix(payload, byteOrderMark); marked && len(r.Fields) > 0 && json.Valid(rest) {
		return append(bytes.Clone(byteOrderMark), text...)
	}
	return text
}

// Restore puts the original's hidden values in place of their marks in an edit of what
// Editable returned. It refuses a mark in another field, where the value would show.
func (r Redaction) Restore(edited, original []byte) ([]byte, error) {
	_, hidden, err := r.mark(original)
	if err != nil || len(hidden) == 0 {
		return edited, err
	}
	if !json.Valid(bytes.TrimPrefix(edited, byteOrderMark)) {
		return nil, errors.New("the payload has hidden fields, so it must stay JSON")
	}
	restored := 0
	payload := r.substituted(edited, func(path string, value []byte) []byte {
		if field, isMark := hidden[string(value)]; isMark && field.path == path {
			restored++
			return field.value
		}
		return value
	})
	if len(editMark.FindAll(edited, -1)) > restored {
		return nil, errors.New("a mark such as [redacted 1] was moved or changed; leave it in its own field, or replace it with a value")
	}
	return payload, nil
}
