// Package sidecar carries, as JSON beside a message, what a broker whose headers
// are only text would lose: the types of its headers, and its properties.
package sidecar

import (
	"bytes"
	"encoding/json"
	"strconv"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// The names that the two parts travel under.
const (
	Types      = "tailrace-types"
	Properties = "tailrace-properties"
)

// Write passes the parts that a message needs to carry. The broker must keep
// the headers' order and their text, and which of them are null.
func Write(message *deadletter.Envelope, carry func(name string, value []byte)) error {
	var typed deadletter.Headers // named by their position
	for i, header := range message.Headers {
		if _, isText := header.Value.(string); !isText && header.Value != nil {
			typed = append(typed, deadletter.Header{Name: strconv.Itoa(i), Value: header.Value})
		}
	}
	if len(typed) > 0 {
		encoded, err := json.Marshal(typed)
		if err != nil {
			return err
		}
		carry(Types, encoded)
	}
	if message.Properties != (deadletter.Properties{}) {
		encoded, err := encodeProperties(&message.Properties)
		if err != nil {
			return err
		}
		carry(Properties, encoded)
	}
	return nil
}

// Restore applies the parts to a message whose headers are text. It ignores one that is empty or damaged.
func Restore(message *deadletter.Envelope, types, properties []byte) {
	if len(properties) > 0 {
		if read, err := decodeProperties(properties); err == nil {
			message.Properties = read
		}
	}
	if len(types) == 0 {
		return
	}
	var typed deadletter.Headers
	if json.Unmarshal(types, &typed) != nil {
		return
	}
	for _, header := range typed {
		// Someone may have changed the headers since, and then the text is what counts.
		if i, err := strconv.Atoi(header.Name); err == nil && i >= 0 && i < len(message.Headers) && message.Headers[i].Text() == header.Text() {
			message.Headers[i].Value = header.Value
		}
	}
}

// Most messages have no property but the time that their broker gave them. That form is
// written and read by hand, as encoding/json would take a quarter of the time to park one.
const timeOpening, timeClosing = `{"timestamp":"`, `"}`

func encodeProperties(p *deadletter.Properties) ([]byte, error) {
	if *p == (deadletter.Properties{Timestamp: p.Timestamp}) && !p.Timestamp.IsZero() {
		opened := append(make([]byte, 0, len(timeOpening)+len(time.RFC3339Nano)), timeOpening...)
		if encoded, err := p.Timestamp.UTC().AppendText(opened); err == nil {
			return append(encoded, timeClosing...), nil
		}
	}
	return p.MarshalJSON()
}

func decodeProperties(encoded []byte) (deadletter.Properties, error) {
	rest, opened := bytes.CutPrefix(encoded, []byte(timeOpening))
	text, closed := bytes.CutSuffix(rest, []byte(timeClosing))
	var at time.Time
	if opened && closed && at.UnmarshalText(text) == nil {
		return deadletter.Properties{Timestamp: at}, nil
	}
	var p deadletter.Properties
	err := p.UnmarshalJSON(encoded)
	return p, err
}
