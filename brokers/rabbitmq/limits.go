package rabbitmq

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// RabbitMQ answers a message that breaks these limits by closing the channel or
// the whole connection, so they are checked first.
const (
	maxShortString = 255
	maxExpiration  = 315_360_000_000
	frameOverhead  = 8
	// readerReserve is for the counters that a quorum queue adds to a delivery.
	readerReserve = 64
)

// deathReserve is for the x-death headers of a passage through a slot and then a
// death in the work queue. A message that outgrows a frame cannot be read by anyone.
func deathReserve(longestName string) int { return 1024 + 16*(len(longestName)+len(hubSuffix)) }

func (r *rabbit) maxHeaderBytes() int {
	const usual = 128 << 10
	if size := int(r.frameSize.Load()); size > 0 {
		return size - frameOverhead
	}
	return usual - frameOverhead
}

func (r *rabbit) HeaderRoom(to driver.Destination, message *deadletter.Envelope) int {
	publishing := toCopy(message, math.MaxInt, copyOptions{persist: true, toBack: true})
	room := r.maxHeaderBytes() - headerFrameSize(&publishing) - readerReserve
	recycle(publishing.Headers)
	if to.Kind == driver.ToParking {
		return room
	}
	sub := &to.Subscription
	return room - deathReserve(sub.Queue) - 4*(len(sub.RetryQueue)+len(sub.DeadLetterQueue))
}

func shortStrings(p *amqp.Publishing) [9][2]string {
	return [...][2]string{
		{"content type", p.ContentType}, {"content encoding", p.ContentEncoding}, {"correlation id", p.CorrelationId},
		{"reply-to", p.ReplyTo}, {"expiration", p.Expiration}, {"message id", p.MessageId},
		{"type", p.Type}, {"user id", p.UserId}, {"app id", p.AppId},
	}
}

// headerFrameSize returns the size of the one frame that holds all properties and headers.
func headerFrameSize(p *amqp.Publishing) int {
	size := 14 // class, weight, body size and flags
	for _, property := range shortStrings(p) {
		if property[1] != "" {
			size += 1 + len(property[1])
		}
	}
	if len(p.Headers) > 0 {
		size += valueSize(p.Headers)
	}
	if !p.Timestamp.IsZero() {
		size += 8
	}
	return size + int(min(p.DeliveryMode, 1)+min(p.Priority, 1))
}

func fieldSize(name string, value any) int { return 1 + len(name) + 1 + valueSize(value) }

func valueSize(value any) (size int) {
	switch value := value.(type) {
	case nil:
		return 0
	case string:
		return 4 + len(value)
	case []byte:
		return 4 + len(value)
	case time.Time:
		return 8
	case []any:
		for _, item := range value {
			size += 1 + valueSize(item)
		}
		return 4 + size
	case amqp.Table:
		for name, field := range value {
			size += fieldSize(name, field)
		}
		return 4 + size
	default:
		return binary.Size(value)
	}
}

// check refuses a message that RabbitMQ would, or whose headers leave less than reserve.
func (r *rabbit) check(p *amqp.Publishing, reserve int) error {
	for _, property := range shortStrings(p) {
		if len(property[1]) > maxShortString {
			return tooLong("the "+property[0], property[1])
		}
	}
	if p.Expiration != "" {
		if ms, err := strconv.ParseUint(p.Expiration, 10, 64); err != nil || ms > maxExpiration {
			return fmt.Errorf("the expiration %q is not a number of milliseconds up to ten years", p.Expiration)
		}
	}
	if p.DeliveryMode > amqp.Persistent && reserve > 0 {
		return fmt.Errorf("the delivery mode is %d; it must be 1 or 2", p.DeliveryMode)
	}
	if limit := r.maxPayload.Load(); limit > 0 && int64(len(p.Body)) > limit {
		return fmt.Errorf("the payload is %d bytes; this RabbitMQ's limit is %d", len(p.Body), limit)
	}
	if size, limit := headerFrameSize(p), r.maxHeaderBytes()-reserve; size > limit {
		return fmt.Errorf("the headers are %d bytes; the limit on RabbitMQ is %d", size, limit)
	}
	for _, name := range [...]string{"CC", "BCC"} {
		if value, found := p.Headers[name]; found {
			if _, isList := value.([]any); !isList {
				return fmt.Errorf("RabbitMQ routes by the header %s, which must be a list; use another name", name)
			}
		}
	}
	return checkField(p.Headers)
}

func checkField(value any) error {
	switch value := value.(type) {
	case float32:
		return checkField(float64(value))
	case float64:
		if math.IsNaN(value) || math.IsInf(value, 0) {
			return errors.New("RabbitMQ cannot carry NaN or infinity")
		}
	case []any:
		for _, item := range value {
			if err := checkField(item); err != nil {
				return err
			}
		}
	case amqp.Table:
		for name, field := range value {
			if len(name) > maxShortString {
				return tooLong("a header's name", name)
			}
			if err := checkField(field); err != nil {
				return fmt.Errorf("header %q: %w", name, err)
			}
		}
	}
	return nil
}

func tooLong(what, value string) error {
	return fmt.Errorf("%s is %d bytes long; RabbitMQ's limit is %d", what, len(value), maxShortString)
}
