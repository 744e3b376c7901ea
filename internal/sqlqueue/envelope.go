package sqlqueue

import (
	"bytes"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tailrace-go/tailrace/deadletter"
)

// decoder reads the envelopes of one queue, one after another. It reads the usual one, with text
// headers and no properties, by hand: a JSON decoder would take half of the time to list a letter.
type decoder struct {
	// rest is what is left of the envelope, and nil once that has proved unusual.
	rest []byte
	// recent has the last headers that were read. Neighbours share most of theirs.
	recent   []spelledHeader
	unquoted []byte
}

type spelledHeader struct {
	deadletter.Header
	json []byte
}

func (d *decoder) decode(body Body) deadletter.Envelope {
	message, isUsual := d.readUsual(body.Envelope)
	if !isUsual && message.UnmarshalJSON(body.Envelope) != nil {
		// A row that someone damaged must not block its queue, or lose what is left of it.
		message = deadletter.Envelope{Headers: deadletter.Headers{{Name: "damaged-envelope", Value: string(body.Envelope)}}}
	}
	message.Payload = body.Payload
	return message
}

func (d *decoder) readUsual(envelope []byte) (message deadletter.Envelope, isUsual bool) {
	d.rest = envelope
	d.expect(`{`)
	if d.skip(`"id":`) {
		message.ID = d.text()
		d.expect(`,`)
	}
	if d.skip(`"key":`) {
		message.Key = []byte(d.text())
		d.expect(`,`)
	}
	d.expect(`"payload":null`)
	if d.skip(`,"headers":[`) {
		count := 0
		for more := true; more; more = d.skip(`,`) {
			d.readHeader(count)
			count++
		}
		d.expect(`]`)
		d.recent = slices.Delete(d.recent, count, len(d.recent))
		message.Headers = make(deadletter.Headers, count)
		for i := range message.Headers {
			message.Headers[i] = d.recent[i].Header
		}
	}
	return message, string(d.rest) == `}`
}

func (d *decoder) readHeader(position int) {
	if position == len(d.recent) {
		d.recent = append(d.recent, spelledHeader{})
	}
	header, start := &d.recent[position], d.rest
	if header.json != nil && bytes.HasPrefix(start, header.json) {
		d.rest = start[len(header.json):]
	} else {
		d.expect(`{"name":`)
		header.Name = d.text()
		d.expect(`,"value":`)
		header.Value = d.text()
		d.expect(`}`)
	}
	if header.json = nil; d.rest != nil {
		header.json = start[:len(start)-len(d.rest)]
	}
}

func (d *decoder) skip(prefix string) bool {
	found := len(d.rest) >= len(prefix) && string(d.rest[:len(prefix)]) == prefix
	if found {
		d.rest = d.rest[len(prefix):]
	}
	return found
}

func (d *decoder) expect(prefix string) {
	if !d.skip(prefix) {
		d.rest = nil
	}
}

// text reads a string.
func (d *decoder) text() string {
	for end := 1; end < len(d.rest); end++ {
		switch d.rest[end] {
		case '\\':
			end++
		case '"':
			var err error
			if d.unquoted, err = jsontext.AppendUnquote(d.unquoted[:0], d.rest[:end+1]); err != nil {
				d.rest = nil
				return ""
			}
			d.rest = d.rest[end+1:]
			return string(d.unquoted)
		}
	}
	d.rest = nil
	return ""
}
