// Package sidecar carries, as JSON beside a message, what a broker whose headers
// are only text would lose: the types of its headers, and its properties.
package sidecar

import (
	"encoding/json"
	"strconv"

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
		encoded, err := json.Marshal(message.Properties)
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
		var read deadletter.Properties
		if json.Unmarshal(properties, &read) == nil {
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
