package redis

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/sidecar"
)

const (
	// These are watermill-redisstream's fields. It ignores all others.
	fieldUUID     = "_watermill_message_uuid"
	fieldMetadata = "metadata"
	fieldPayload  = "payload"
	// fieldNull marks a payload that is null rather than empty.
	fieldNull = "tailrace-null-payload"
	// headerTrimmed names the stream, in the notice that lua/consumer.lua leaves for an entry without a body.
	headerTrimmed = "x-trimmed-from"
)

// appendFields adds a message's fields to a command's arguments, and tells their size.
func appendFields(args []any, message *deadletter.Envelope) (_ []any, size int, err error) {
	metadata := encodeMetadata(message)
	args = append(args, fieldUUID, message.ID, fieldMetadata, metadata, fieldPayload, message.Payload)
	if message.Payload == nil {
		args = append(args, fieldNull, "")
	}
	const framing = 100
	size = framing + len(message.ID) + len(metadata) + len(message.Payload)
	err = sidecar.Write(message, func(name string, value []byte) {
		args, size = append(args, name, value), size+len(value)
	})
	return args, size, err
}

// encodeMetadata writes a MessagePack map that keeps the headers' order, repeats and nulls.
func encodeMetadata(message *deadletter.Envelope) []byte {
	entries, size := len(message.Headers), 32+len(message.Key)
	if message.Key != nil {
		entries++
	}
	if entries == 0 {
		return nil
	}
	for _, header := range message.Headers {
		text, _ := header.Value.(string)
		size += len(header.Name) + len(text) + 6
	}
	out := bytes.NewBuffer(make([]byte, 0, size))
	encoder := msgpack.GetEncoder()
	defer msgpack.PutEncoder(encoder)
	encoder.Reset(out)
	_ = encoder.EncodeMapLen(entries) // Writing to a buffer never fails.
	for _, header := range message.Headers {
		if _ = encoder.EncodeString(header.Name); header.Value == nil {
			_ = encoder.EncodeNil()
		} else {
			_ = encoder.EncodeString(header.Text())
		}
	}
	if message.Key != nil {
		_, _ = encoder.EncodeString(convert.KeyMetadata), encoder.EncodeString(string(message.Key))
	}
	return out.Bytes()
}

// decodeMetadata reports whether the field is a map of text, and only then changes the message.
func decodeMetadata(encoded string, message *deadletter.Envelope) bool {
	if encoded == "" {
		return true
	}
	in := strings.NewReader(encoded)
	decoder := msgpack.GetDecoder()
	defer msgpack.PutDecoder(decoder)
	decoder.Reset(in)
	entries, err := decoder.DecodeMapLen()
	if err != nil || entries < 0 || entries > in.Len()/2 {
		return false
	}
	// Names and values are parts of the field, so they take no memory of their own.
	next := func() (text string, ok bool) {
		length, err := decoder.DecodeBytesLen()
		if err != nil || length < 0 || length > in.Len() {
			return "", false
		}
		rest := encoded[len(encoded)-in.Len():]
		in.Reset(rest[length:])
		return rest[:length], true
	}
	headers, key := make(deadletter.Headers, 0, min(entries, 64)), []byte(nil)
	for range entries {
		name, ok := next()
		if !ok {
			return false
		}
		if code, err := decoder.PeekCode(); err == nil && code == msgpcode.Nil {
			_ = decoder.DecodeNil()
			headers = append(headers, deadletter.Header{Name: name})
		} else if text, ok := next(); !ok {
			return false
		} else if name == convert.KeyMetadata {
			key = []byte(text)
		} else {
			headers = append(headers, deadletter.Header{Name: name, Value: text})
		}
	}
	if in.Len() > 0 {
		return false
	}
	if message.Key = key; len(headers) > 0 {
		message.Headers = headers
	}
	return true
}

// entry is a stream's entry, whose names and values alternate.
type entry struct {
	id     string
	fields []any
}

func (e entry) field(i int) string {
	text, _ := e.fields[i].(string)
	return text
}

func (e entry) size() (size int) {
	for i := range e.fields {
		size += len(e.field(i))
	}
	return size
}

// envelope makes a header of every field that has no other meaning, so that nothing of a plain producer's is lost.
func (e entry) envelope() (message deadletter.Envelope) {
	var watermill, decoded, null bool
	for i := 0; i < len(e.fields) && !watermill; i += 2 {
		watermill = e.field(i) == fieldUUID
	}
	var others deadletter.Headers
	var types, properties []byte
	for i := 1; i < len(e.fields); i += 2 {
		switch name, value := e.field(i-1), e.field(i); {
		case name == fieldUUID && message.ID == "":
			message.ID = value
		case name == fieldPayload && message.Payload == nil:
			message.Payload = []byte(value)
		case name == fieldMetadata && watermill && !decoded && decodeMetadata(value, &message):
			decoded = true
		case name == convert.KeyMetadata:
			message.Key = []byte(value)
		case name == fieldNull:
			null = true
		case name == sidecar.Types:
			types = []byte(value)
		case name == sidecar.Properties:
			properties = []byte(value)
		default:
			others = append(others, deadletter.Header{Name: name, Value: value})
		}
	}
	message.Headers = append(message.Headers, others...)
	if null && len(message.Payload) == 0 {
		message.Payload = nil
	}
	if !watermill {
		message.Properties.MessageID = e.id
	}
	sidecar.Restore(&message, types, properties)
	return message
}

// unreadable explains the notice of a trimmed entry. Being a header, it also holds for a replay.
func unreadable(message *deadletter.Envelope) error {
	if len(message.Payload) > 0 {
		return nil
	}
	if stream := message.Headers.Text(headerTrimmed); stream != "" {
		return fmt.Errorf("entry %s was trimmed or deleted from the stream %q before it was acknowledged; its content is gone", message.ID, stream)
	}
	return nil
}

// readEntries reads a reply like XRANGE's.
func readEntries(reply any) []entry {
	list, _ := reply.([]any)
	entries := make([]entry, 0, len(list))
	for _, item := range list {
		if pair, _ := item.([]any); len(pair) == 2 {
			id, _ := pair[0].(string)
			fields, _ := pair[1].([]any)
			entries = append(entries, entry{id, fields})
		}
	}
	return entries
}

// streamOf returns one stream's part of a reply like XREAD's.
func streamOf(reply any, key string) any {
	streams, _ := reply.([]any)
	for _, item := range streams {
		if pair, _ := item.([]any); len(pair) == 2 && pair[0] == key {
			return pair[1]
		}
	}
	return nil
}

// batchSize says how many entries to ask for, since Redis cannot limit a reply in bytes.
type batchSize int

const firstBatch, mostBatch = 16, 1000

func (b *batchSize) observe(entries []entry) {
	if len(entries) == 0 {
		return
	}
	bytes := 1
	for _, e := range entries {
		bytes += e.size()
	}
	fits := int64(tripBytes) * int64(len(entries)) / int64(bytes)
	*b = batchSize(max(1, min(fits, 4*int64(*b), mostBatch)))
}
