// Package driver is the contract between Tailrace and a broker adapter.
// Services do not import it; they use package brokers.
//
// A driver translates and transports. Windows, reconnection, retries, parking
// and replay exist once, above it. [Driver] and [Stream] are required; the other
// interfaces are optional, and are found by type assertion. Package brokertest
// checks a driver, and docs/adapters.md says how to write one.
package driver

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Driver talks to one broker. Its methods are safe for concurrent use, and
// return when their context ends. After losing its connection a driver fails
// what was in flight, and connects again on the next call; it does not retry.
type Driver interface {
	// String names the broker for people, without credentials.
	String() string

	// Declare creates what is missing of a subscription, adopts what exists, and
	// checks that retrying and parking will be allowed. Each warning names a
	// setting of an adopted queue that breaks a promise, with its fix. A setting
	// that the broker lacks is an error that wraps [errors.ErrUnsupported].
	Declare(ctx context.Context, sub Subscription) (warnings []string, err error)

	// Send returns once the broker has durably stored the messages, in order.
	// Sends are pipelined, within a call and across calls. The result is nil if
	// all were stored, and otherwise holds each message's error. A message that
	// the broker would drop is an error; one with an error may still be stored.
	// A missing parking queue is declared again.
	Send(ctx context.Context, to Destination, messages []deadletter.Envelope) []error

	// Consume starts delivering from a declared subscription, with at most window
	// deliveries unsettled. ctx covers only the start.
	Consume(ctx context.Context, sub Subscription, window int) (Stream, error)

	// Scan passes the messages that are in a parking queue at its start to visit,
	// page by page, and leaves every message that visit does not remove as it was.
	Scan(ctx context.Context, queue string, mode ScanMode, visit Visitor) error

	// Stats counts a subscription's messages.
	Stats(ctx context.Context, sub Subscription) (Stats, error)

	// Close ends all streams and fails all sends. It returns within seconds.
	Close() error
}

// Stream is a subscription's deliveries for the life of one connection. When it
// ends, the broker takes back whatever is unsettled.
type Stream interface {
	// Next waits for a delivery. An error other than the context's means that the
	// stream has ended. Calls to Next and Resize never overlap.
	Next(ctx context.Context) (Delivery, error)
	// Resize changes the window. At zero nothing more arrives, and deliveries
	// that Next has not yet returned go back to the broker.
	Resize(ctx context.Context, window int) error
	// Ack removes a delivery, and Release returns it to its queue. Neither
	// blocks, and a delivery gets at most one of them. They may be batched, but
	// an unsettled delivery must not hold back later ones.
	Ack(tag uint64)
	Release(tag uint64)
	// Lost reports that the stream has ended, so settling has no effect.
	Lost() bool
	// Close flushes acknowledgements and ends the stream, within seconds.
	Close() error
}

// TroubleReporter is a Stream that can go on while a part of its subscription cannot be read.
type TroubleReporter interface {
	// ReportTrouble names the function that is told of it, from any goroutine, now and then for as long as it lasts.
	ReportTrouble(report func(error))
}

// Delivery is a message that the broker has lent to a stream.
type Delivery struct {
	Message deadletter.Envelope
	Tag     uint64
	// Redelivered is set if the message may have been delivered before.
	Redelivered bool
	// Unreadable is set if the broker no longer has the message's content. It is parked with this error, and no handler sees it.
	Unreadable error
	// Position is set for a delivery from a topic that is a partitioned log.
	Position *Position
	// Revoked, if set, ends when the broker wants this delivery back while the stream
	// goes on, as in a rebalance. Settle it soon; acknowledging it still counts for a while.
	Revoked context.Context //nolint:containedctx // It is the delivery's lifetime.
	// Lapsed, if set, ends when another consumer may have the message. A handler
	// that keeps an order is then cancelled, so that it does not finish out of turn.
	Lapsed context.Context //nolint:containedctx // See Revoked.
}

// Position is a message's place in a log.
type Position struct {
	Partition int32
	Offset    int64
}

// Destination says where a message goes.
type Destination struct {
	Kind DestinationKind
	// Subscription needs only Topic for ToTopic, only Queue for ToQueue without a
	// Delay, and only DeadLetterQueue for ToParking.
	Subscription Subscription
	// Delay holds a message for ToQueue in the broker, where it delays no other.
	Delay time.Duration
}

// DestinationKind is the part of a subscription that a message goes to.
type DestinationKind int

// The kinds of destination.
const (
	ToTopic   DestinationKind = iota // every subscription of the topic
	ToQueue                          // one subscription
	ToParking                        // its parking queue
)

// ScanMode says whether a scan may remove messages.
type ScanMode int

// The modes of a scan.
const (
	Browse ScanMode = iota // removes nothing
	Take                   // no other scan that takes sees the same message at the same time
)

// Visitor receives a page of messages, and returns the indexes of those to
// remove. They are removed even if it also returns an error, which ends the scan.
type Visitor func(page []deadletter.Envelope) (remove []int, err error)

// Stats counts a subscription's messages.
type Stats struct {
	// Ready are due, and not lent to any consumer.
	Ready int
	// Waiting are retries that are not yet due.
	Waiting int
	Parked  int
}

// Errors that drivers wrap.
var (
	ErrNoSubscription = errors.New("no subscription would receive the message")
	ErrQueueNotFound  = errors.New("no such queue")
	ErrClosed         = errors.New("the broker is closed")
	// ErrIncomplete ends a scan that visited what it could, but may have missed some messages.
	ErrIncomplete = errors.New("some letters could not be seen")
)

// FailAll is the result of a Send of n messages that all failed with err.
func FailAll(n int, err error) []error {
	errs := make([]error, n)
	for i := range errs {
		errs[i] = err
	}
	return errs
}

// Journal is a Driver that keeps a small log beside each subscription, for what
// a message cannot carry. Crash isolation needs it. Its records last for about a
// day, or until there are many megabytes of them.
type Journal interface {
	// Append returns once the record is stored.
	Append(ctx context.Context, sub Subscription, record []byte) error
	// Tail passes every record to visit, in the one order that all readers see,
	// from the oldest and then as they come. It returns why it had to stop.
	Tail(ctx context.Context, sub Subscription, visit func(record []byte)) error
}

// InPlaceRetrier is a Driver that cannot send to one subscription, or after a delay.
// Its messages wait for their retries in place.
type InPlaceRetrier interface {
	RetriesInPlace()
}

// WindowSharer is a Driver that keeps one partition's messages from filling a window.
type WindowSharer interface {
	// WindowShare returns the most places that they can take.
	WindowShare(window int) int
}

// HeaderLimiter is a Driver whose broker limits the size of headers.
type HeaderLimiter interface {
	// HeaderRoom returns how many bytes of headers can be added to a message for
	// it to go to the destination and be read back from there.
	HeaderRoom(to Destination, message *deadletter.Envelope) int
}

// DelayRounder is a Driver that offers only certain delays.
type DelayRounder interface {
	// RoundDelay returns the delay that Send would give in place of delay.
	RoundDelay(sub Subscription, delay time.Duration) time.Duration
}

// QueueNamer is a Driver with its own convention for queue names.
type QueueNamer interface {
	// QueueName returns the default for Subscription.Queue, or "" for Tailrace's.
	QueueName(topic, group string) string
}

// Marshaler is a Driver that can be given its own mapping between Watermill
// messages and envelopes.
type Marshaler interface {
	// Marshaling returns the mapping, or nil for Tailrace's.
	Marshaling() *Marshaling
}

// Marshaling maps between Watermill messages and envelopes.
type Marshaling struct {
	Marshal   func(*message.Message) (deadletter.Envelope, error)
	Unmarshal func(*deadletter.Envelope) (*message.Message, error)
}
