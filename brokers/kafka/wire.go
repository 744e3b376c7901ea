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

	// batchOverhead and headerOverhead bound the framing of a batch with one record, and of a header.
	batchOverhead  = 128
	headerOverhead = 8
)

// toRecord leaves the record's timestamp to be the present, since retention would
// delete a copy that kept an old one. With limit, it sheds its own headers to fit.
func toRecord(topicName string, message *deadletter.Envelope, limit int) (*kgo.Record, error) {
	record := &kgo.Record{Topic: topicName, Key: message.Key, Value: message.Payload, Headers: make([]kgo.RecordHeader, 0, len(message.Headers)+3)}
	if message.ID != "" {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: headerUUID, Value: []byte(message.ID)})
	}
	for _, header := range message.Headers {
		var value []byte
		if header.Value != nil {
			value = []byte(header.Text())
		}
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: header.Name, Value: value})
	}
	return record, sidecar.Write(message, func(name string, value []byte) {
		if recordSize(record)+len(name)+len(value)+headerOverhead <= limit {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: value})
		}
	})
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
	for _, header := range record.Headers {
		switch {
		case header.Key == headerUUID && len(header.Value) > 0 && message.ID == "":
			message.ID = string(header.Value)
		case header.Key == sidecar.Types:
			types = header.Value
		case header.Key == sidecar.Properties:
			properties = header.Value
		case header.Key == headerDue:
		case header.Value == nil:
			message.Headers = append(message.Headers, deadletter.Header{Name: header.Key})
		default:
			message.Headers = append(message.Headers, deadletter.Header{Name: header.Key, Value: string(header.Value)})
		}
	}
	sidecar.Restore(&message, types, properties)
	if message.Properties.Timestamp.IsZero() && record.Timestamp.UnixMilli() > 0 {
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
