package triage

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Redacted stands in place of what a [Redaction] hides.
const Redacted = "[redacted]"

// Redaction hides chosen values from those who look at letters. It never changes
// what is stored or replayed. Names match in any letter case.
type Redaction struct {
	Headers []string
	// Fields are names in a JSON payload, at any depth. A dotted one, such as
	// card.number, matches the end of a path. A payload that is not JSON is hidden
	// whole if it is binary or mentions one.
	Fields []string
}

// IsZero reports whether it hides nothing.
func (r Redaction) IsZero() bool { return len(r.Headers)+len(r.Fields) == 0 }

// Apply returns the letter with the chosen values hidden, also where its errors, key, properties or business id quote them.
func (r Redaction) Apply(letter *deadletter.Letter) deadletter.Letter {
	hidden := *letter
	if r.IsZero() {
		return hidden
	}
	r.hideOwnHeaders(&hidden)
	letter = new(hidden)
	pass := redactor{Redaction: r}
	hidden.Message = pass.message(&letter.Message)
	hidden.FailureHeaders = pass.headers(letter.FailureHeaders)
	scrub := pass.scrubber()
	if scrub == nil {
		return hidden
	}
	hidden.Error.Message, hidden.Error.Stack = scrub(letter.Error.Message), scrub(letter.Error.Stack)
	hidden.BusinessID = scrub(letter.BusinessID)
	hidden.Origin.RoutingKeys = slices.Clone(letter.Origin.RoutingKeys)
	for i, key := range hidden.Origin.RoutingKeys {
		hidden.Origin.RoutingKeys[i] = scrub(key)
	}
	hidden.History = slices.Clone(letter.History)
	for i := range hidden.History {
		hidden.History[i].Error = scrub(hidden.History[i].Error)
	}
	scrubMessage(&hidden.Message, scrub)
	scrubHeaders(hidden.FailureHeaders, scrub)
	return hidden
}

// hideOwnHeaders serves those of Tailrace's headers that hold free text, which a letter has as fields.
func (r Redaction) hideOwnHeaders(letter *deadletter.Letter) {
	for _, name := range r.Headers {
		switch strings.ToLower(name) {
		case "tailrace-error", "tailrace-history": // The two say the same.
			letter.Error.Message, letter.History = Redacted, slices.Clone(letter.History)
			for i := range letter.History {
				letter.History[i].Error = Redacted
			}
		case "tailrace-error-stack":
			letter.Error.Stack = Redacted
		case "tailrace-business-id":
			letter.BusinessID = Redacted
		}
	}
}

// redactor notes the values that it hides.
type redactor struct {
	Redaction
	secrets []string
	// substitute, if set, returns the JSON that takes a chosen field's place.
	substitute func(path string, value []byte) []byte
}

func (r *redactor) message(message *deadletter.Envelope) deadletter.Envelope {
	hidden := *message
	hidden.Headers, hidden.Payload = r.headers(message.Headers), r.payload(message.Payload)
	return hidden
}

func (r *redactor) headers(headers deadletter.Headers) deadletter.Headers {
	headers = slices.Clone(headers)
	for i, header := range headers {
		if slices.ContainsFunc(r.Headers, func(name string) bool { return strings.EqualFold(name, header.Name) }) {
			// An error may quote the token of "Bearer TOKEN" alone.
			r.secrets = append(append(r.secrets, header.Text()), strings.Fields(header.Text())...)
			headers[i].Value = Redacted
		} else if table, nested := header.Value.(deadletter.Headers); nested {
			headers[i].Value = r.headers(table)
		}
	}
	return headers
}

func (r *redactor) payload(payload []byte) []byte {
	if len(r.Fields) == 0 || len(payload) == 0 {
		return payload
	}
	text := bytes.TrimPrefix(payload, byteOrderMark)
	if json.Valid(text) {
		return r.json(text, "")
	}
	if !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 || r.mentioned(text) {
		r.secrets = append(r.secrets, string(text))
		return []byte(Redacted)
	}
	return payload
}

// mentioned reports whether a chosen field could be in the text, where its name may also be escaped.
func (r *redactor) mentioned(text []byte) bool {
	lower := bytes.ToLower(text)
	return bytes.Contains(text, []byte(`\u`)) || slices.ContainsFunc(r.Fields, func(field string) bool {
		return bytes.Contains(lower, []byte(strings.ToLower(field[strings.LastIndexByte(field, '.')+1:])))
	})
}

// json replaces the chosen fields of a valid document, and leaves the rest as it is written.
func (r *redactor) json(document []byte, path string) []byte {
	if !r.mentioned(document) {
		return document
	}
	walk := jsonWalk{redactor: r, document: document, decoder: json.NewDecoder(bytes.NewReader(document))}
	walk.decoder.UseNumber()
	walk.value(path)
	return append(walk.out, document[walk.copied:]...)
}

func (r *redactor) chosen(path string) bool {
	return slices.ContainsFunc(r.Fields, func(field string) bool {
		at := len(path) - len(field)
		return at > 0 && path[at-1] == '.' && strings.EqualFold(path[at:], field)
	})
}

// jsonWalk reads a document that is known to be valid, so its decoder does not fail.
type jsonWalk struct {
	*redactor
	document []byte
	decoder  *json.Decoder
	out      []byte
	copied   int
}

func (w *jsonWalk) value(path string) {
	before := int(w.decoder.InputOffset())
	if w.chosen(path) {
		var secret any
		_ = w.decoder.Decode(&secret)
		if w.note(secret); w.substitute == nil {
			w.replace(before, quoted(Redacted))
		} else {
			w.replace(before, w.substitute(path, w.document[w.start(before):w.decoder.InputOffset()]))
		}
		return
	}
	token, _ := w.decoder.Token()
	switch token := token.(type) {
	case json.Delim:
		for w.decoder.More() {
			inner := path
			if token == '{' {
				name, _ := w.decoder.Token()
				const longestPath = 1000 // Only its end is compared.
				inner = path[max(0, len(path)-longestPath):] + "." + name.(string)
			}
			w.value(inner)
		}
		_, _ = w.decoder.Token()
	case string: // Envelopes often carry JSON inside a string.
		if inner := []byte(token); bytes.ContainsAny(inner, "{[") && json.Valid(inner) {
			if hidden := w.json(inner, path); !bytes.Equal(hidden, inner) {
				w.replace(before, quoted(string(hidden)))
			}
		}
	}
}

// start returns where the value begins that follows an offset.
func (w *jsonWalk) start(before int) int {
	return len(w.document) - len(bytes.TrimLeft(w.document[before:], ":, \t\r\n"))
}

// replace puts other JSON in place of the value that was just read.
func (w *jsonWalk) replace(before int, value []byte) {
	w.out = append(append(w.out, w.document[w.copied:w.start(before)]...), value...)
	w.copied = int(w.decoder.InputOffset())
}

func quoted(text string) []byte {
	encoded, _ := json.Marshal(text) // A string always encodes.
	return encoded
}

func (r *redactor) note(secret any) {
	switch secret := secret.(type) {
	case string:
		r.secrets = append(r.secrets, secret)
	case json.Number:
		r.secrets = append(r.secrets, secret.String())
	case []any:
		for _, item := range secret {
			r.note(item)
		}
	case map[string]any:
		for _, field := range secret {
			r.note(field)
		}
	}
}

// parked is Apply for a message as it is parked, whose errors are in its headers.
func (r Redaction) parked(message *deadletter.Envelope) deadletter.Envelope {
	pass := redactor{Redaction: r}
	hidden := pass.message(message)
	if scrub := pass.scrubber(); scrub != nil {
		scrubMessage(&hidden, scrub)
	}
	return hidden
}
