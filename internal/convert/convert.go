// Package convert maps between Watermill's messages and envelopes.
package convert

import (
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// KeyMetadata holds the key of a Watermill message. It is also the key's header on RabbitMQ.
const KeyMetadata = "tailrace-key"

// ToEnvelope turns metadata into string headers, sorted by name.
func ToEnvelope(msg *message.Message) deadletter.Envelope {
	envelope := deadletter.Envelope{ID: msg.UUID, Payload: msg.Payload}
	if len(msg.Metadata) > 0 {
		envelope.Headers = make(deadletter.Headers, 0, len(msg.Metadata))
		for name, value := range msg.Metadata {
			if name == KeyMetadata {
				envelope.Key = []byte(value)
				continue
			}
			envelope.Headers = append(envelope.Headers, deadletter.Header{Name: name, Value: value})
		}
		SortHeaders(envelope.Headers)
	}
	return envelope
}

// SortHeaders gives headers that came from a map a stable order.
func SortHeaders(headers deadletter.Headers) {
	slices.SortFunc(headers, func(a, b deadletter.Header) int { return strings.Compare(a.Name, b.Name) })
}

// smallMap is how many entries a map takes before it has to grow.
const smallMap = 8

// ToMessage turns headers into metadata as text, except those that hidden matches.
func ToMessage(envelope *deadletter.Envelope, hidden func(name string) bool) *message.Message {
	msg := message.NewMessage(envelope.MessageID(), envelope.Payload)
	if n := len(envelope.Headers); n > smallMap {
		msg.Metadata = make(message.Metadata, n)
	}
	for _, header := range envelope.Headers {
		if !hidden(header.Name) && !isAMQPRouting(header) {
			msg.Metadata[header.Name] = header.Text()
		}
	}
	return msg
}

// ToMessageWhole hides nothing, and is the reverse of ToEnvelope.
func ToMessageWhole(envelope *deadletter.Envelope) *message.Message {
	msg := ToMessage(envelope, func(string) bool { return false })
	if envelope.Key != nil {
		msg.Metadata[KeyMetadata] = string(envelope.Key)
	}
	return msg
}

// isAMQPRouting matches the CC list. A handler that copied it to its output as
// text would have that output refused by RabbitMQ.
func isAMQPRouting(header deadletter.Header) bool {
	_, isList := header.Value.([]any)
	return isList && header.Name == "CC"
}

// For returns the mapping that a driver asks for, or else Tailrace's.
func For(d driver.Driver) driver.Marshaling {
	if marshaler, ok := d.(driver.Marshaler); ok && marshaler.Marshaling() != nil {
		return *marshaler.Marshaling()
	}
	return driver.Marshaling{
		Marshal: func(msg *message.Message) (deadletter.Envelope, error) { return ToEnvelope(msg), nil },
		Unmarshal: func(envelope *deadletter.Envelope) (*message.Message, error) {
			return ToMessage(envelope, deadletter.IsBookkeeping), nil
		},
	}
}
