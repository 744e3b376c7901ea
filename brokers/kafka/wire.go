package kafka

import (
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/sidecar"
)

const (
	headerUUID = "_watermill_message_uuid"
	// headerDue is when a record of a retry topic may run, in Unix microseconds.
	headerDue = "tailrace-due"
	// headerUndated marks the copy of a message that has no timestamp, as one from another broker may not.
	headerUndated = "tailrace-undated"

	// batchOverhead and headerOverhead bound the framing of a batch with one record, and of a header.
	batchOverhead  = 128
	headerOverhead = 8
)

// toRecord leaves the record's timestamp to be the present, since retention would
// delete a copy that kept an old one. With limit, it sheds its own headers to fit.
func toRecord(topicName string, message *deadletter.Envelope, limit int) (*kgo.Record, error) {
	record := &kgo.Record{Topic: topicName, Key: message.Key, Value: message.Payload, Headers: make([]kgo.RecordHeader, 0, len(message.Headers)+3)}
	length := len(message.ID)
	for _, header := range message.Headers {
		text, _ := header.Value.(string)
		length += len(text)
	}
	values := make([]byte, 0, length) // They share one allocation.
	add := func(name, value string) {
		start := len(values)
		values = append(values, value...)
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: values[start:len(values):len(values)]})
	}
	if message.ID != "" {
		add(headerUUID, message.ID)
	}
	for _, header := range message.Headers {
		if header.Value == nil {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: header.Name})
		} else {
			add(header.Name, header.Text())
		}
	}
	return record, sidecar.Write(message, func(name string, value []byte) {
		if recordSize(record)+len(name)+len(value)+headerOverhead <= limit {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: value})
		}
	})
}

// envelopeSize is the recordSize of what toRecord makes without a limit.
func envelopeSize(message *deadletter.Envelope) (int, error) {
	size := batchOverhead + len(message.Key) + len(message.Payload)
	if message.ID != "" {
		size += len(headerUUID) + len(message.ID) + headerOverhead
	}
	for _, header := range message.Headers {
		size += len(header.Name) + len(header.Text()) + headerOverhead
	}
	err := sidecar.Write(message, func(name string, value []byte) { size += len(name) + len(value) + headerOverhead })
	return size, err
}

func recordSize(record *kgo.Record) int {
	size := batchOverhead + len(record.Key) + len(record.Value)
	for _, header := range record.Headers {
		size += len(header.Key) + len(header.Value) + headerOverhead
	}
	return size
}

func fromRecord(record *kgo.Record) deadletter.Envelope {
	message := deadletter.Envelope{Key: record.Key, Payload: record.Value}
	var types, properties []byte
	dated := record.Timestamp.UnixMilli() > 0
	for i, header := range record.Headers {
		switch {
		case header.Key == headerUUID && len(header.Value) > 0 && message.ID == "":
			message.ID = string(header.Value)
		case header.Key == sidecar.Types:
			types = header.Value
		case header.Key == sidecar.Properties:
			properties = header.Value
		case header.Key == headerUndated:
			dated = false
		case header.Key == headerDue:
		default:
			if message.Headers == nil {
				message.Headers = make(deadletter.Headers, 0, len(record.Headers)-i)
			}
			read := deadletter.Header{Name: header.Key}
			if header.Value != nil {
				read.Value = string(header.Value)
			}
			message.Headers = append(message.Headers, read)
		}
	}
	sidecar.Restore(&message, types, properties)
	if message.Properties.Timestamp.IsZero() && dated {
		message.Properties.Timestamp = record.Timestamp.UTC()
	}
	return message
}

func dueHeader(due time.Time) kgo.RecordHeader {
	return kgo.RecordHeader{Key: headerDue, Value: strconv.AppendInt(nil, due.UnixMicro()+1, 10)}
}

// dueTime is long ago for a record that does not say.
func dueTime(record *kgo.Record) time.Time {
	var micros int64
	for _, header := range record.Headers {
		if header.Key == headerDue {
			micros, _ = strconv.ParseInt(string(header.Value), 10, 64)
		}
	}
	return time.UnixMicro(micros)
}
