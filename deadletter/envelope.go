package deadletter

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"
)

// Envelope is a message as a broker carries it, with everything that
// Watermill's string-only metadata would lose.
type Envelope struct {
	// ID is the Watermill message UUID. Other producers leave it empty.
	ID string
	// Key and Payload keep nil and empty distinct.
	Key        []byte
	Payload    []byte
	Headers    Headers
	Properties Properties
}

// Properties are a broker's native message fields. Zero means absent.
type Properties struct {
	ContentType     string
	ContentEncoding string
	CorrelationID   string
	ReplyTo         string
	MessageID       string
	Type            string
	AppID           string
	UserID          string
	// Expiration is AMQP's time to live, in milliseconds.
	Expiration string
	Timestamp  time.Time
	Priority   uint8
	// DeliveryMode is AMQP's: 1 is transient and 2 persistent.
	DeliveryMode uint8
	// Exchange and RoutingKey say how the producer addressed the message.
	// They stay the same on retries and replays.
	Exchange   string
	RoutingKey string
}

// MessageID returns the id that the producer gave the message, or "".
func (e *Envelope) MessageID() string {
	if e.ID != "" {
		return e.ID
	}
	return e.Properties.MessageID
}

// Clone returns a copy that shares no memory with e.
func (e *Envelope) Clone() Envelope {
	clone := *e
	clone.Key = bytes.Clone(e.Key)
	clone.Payload = bytes.Clone(e.Payload)
	clone.Headers = e.Headers.clone()
	return clone
}

// Fingerprint is a hash of the content, and the same for every delivery of one stored e.
func (e *Envelope) Fingerprint() string {
	hash := sha256.New()
	fmt.Fprintf(hash, "%q %q %q %d ", e.ID, e.Key, e.Properties.MessageID, e.Properties.Timestamp.Unix())
	fmt.Fprintf(hash, "%q %q %d ", e.Properties.CorrelationID, e.Properties.Type, len(e.Headers))
	for _, header := range e.Headers {
		fmt.Fprintf(hash, "%q %q ", header.Name, header.Text())
	}
	hash.Write(e.Payload)
	return hex.EncodeToString(hash.Sum(nil)[:8])
}
