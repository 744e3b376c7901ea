// Package deadletter describes every dead letter in one model, whoever wrote it.
//
// [Read] turns a parked message into a [Letter]. It understands Tailrace's own
// headers, RabbitMQ's x-death and the dialects of other frameworks, to which
// [Register] adds. It never fails: what has no evidence is left at its zero
// value, which means unknown.
//
// A service needs little more than [Letter] and [Envelope]. [Resume], [Letter.Encode]
// and [Letter.Replayed] are the steps of a retry, a parking and a replay, for
// tools that write the header format themselves; docs/letters.md describes it.
package deadletter

import (
	"fmt"
	"strings"
	"time"
)

// Letter is a message with the story of its failures.
type Letter struct {
	// ID is stable for as long as the letter is parked. Letters from other
	// writers get a hash of their content, so exact duplicates share one.
	ID        string `json:"id"`
	MessageID string `json:"message_id"`
	// Reason is that of the newest event. It is empty until the message is parked.
	Reason Reason `json:"reason"`
	// Attempts counts failed attempts since the last replay.
	Attempts Count `json:"attempts"`
	Replays  int   `json:"replays"`
	// Dialect names the headers that Reason was read from.
	Dialect Dialect `json:"dialect"`
	// TraceID is that of the latest attempts.
	TraceID string `json:"trace_id"`
	// Traceparent is the W3C trace context of those attempts, where it is not the
	// message's own: the producer did not trace, or a replay began a new trace.
	Traceparent string `json:"traceparent,omitempty"`
	// BusinessID is what the route calls the message, such as an order number.
	BusinessID    string    `json:"business_id,omitempty"`
	Origin        Origin    `json:"origin"`
	Error         Error     `json:"error"`
	FirstFailedAt time.Time `json:"first_failed_at,omitzero"`
	LastFailedAt  time.Time `json:"last_failed_at,omitzero"`
	// RetryAt is when the next attempt is due. It is zero once the message is parked.
	RetryAt time.Time `json:"retry_at,omitzero"`
	// History is newest first. It keeps the latest 20 events.
	History []Event `json:"history,omitempty"`
	// FailureHeaders are another framework's failure headers and counters, as it
	// wrote them, damaged or not. A replay leaves them behind.
	FailureHeaders Headers `json:"failure_headers,omitempty"`
	// Message is what the producer sent, without anyone's failure headers.
	Message Envelope `json:"message"`
}

// Count is a number of attempts. Zero means unknown, and is null in JSON.
type Count int

// MarshalJSON encodes an unknown count as null.
func (c Count) MarshalJSON() ([]byte, error) { return c.append(nil), nil }

// Dialect names a convention for dead-letter headers.
type Dialect string

// The dialects that Read understands.
const (
	DialectTailrace Dialect = "tailrace"
	DialectRabbitMQ Dialect = "rabbitmq"
	DialectUnknown  Dialect = "unknown"

	DialectWatermill         Dialect = "watermill"
	DialectSpringKafka       Dialect = "spring-kafka"
	DialectSpringAMQP        Dialect = "spring-amqp"
	DialectSpringCloudStream Dialect = "spring-cloud-stream"
	DialectKafkaConnect      Dialect = "kafka-connect"
	DialectKafkaStreams      Dialect = "kafka-streams"
	DialectMassTransit       Dialect = "masstransit"
	DialectNServiceBus       Dialect = "nservicebus"
)

// Origin is where a message failed.
type Origin struct {
	Queue string `json:"queue"`
	// Inferred is set when Queue is a guess from the parking queue's name.
	Inferred bool `json:"inferred,omitempty"`
	// TopicOnly is set when Queue names a topic or an exchange, as nothing narrower
	// is known. A replay there reaches every subscriber.
	TopicOnly   bool     `json:"topic_only,omitempty"`
	Broker      string   `json:"broker,omitempty"`
	Topic       string   `json:"topic,omitempty"`
	Group       string   `json:"group,omitempty"`
	Exchange    string   `json:"exchange,omitempty"`
	RoutingKeys []string `json:"routing_keys,omitempty"`
	Handler     string   `json:"handler,omitempty"`
	Host        string   `json:"host,omitempty"`
	// Partition and Offset locate the record that failed. Nil means unknown.
	Partition *int32 `json:"partition,omitempty"`
	Offset    *int64 `json:"offset,omitempty"`
}

// Error is the last error that a handler returned.
type Error struct {
	Message string `json:"message"`
	Class   Class  `json:"class,omitempty"`
	// Rule names what decided the class.
	Rule  string `json:"rule,omitempty"`
	Type  string `json:"type,omitempty"`
	Stack string `json:"stack,omitempty"`
}

// Class says whether an error can heal.
type Class string

// The classes.
const (
	ClassTransient Class = "transient"
	ClassPermanent Class = "permanent"
)

// Event is one entry in a letter's history.
type Event struct {
	Kind EventKind `json:"kind"`
	// At is, for repeated deaths, the time of the first: RabbitMQ keeps no other.
	At time.Time `json:"at,omitzero"`

	// An attempt has these.
	Attempt int       `json:"attempt,omitempty"`
	Class   Class     `json:"class,omitempty"`
	Error   string    `json:"error,omitempty"`
	RetryAt time.Time `json:"retry_at,omitzero"`

	// A death has these, and a replay has the queue that it went to.
	Queue  string `json:"queue,omitempty"`
	Reason Reason `json:"reason,omitempty"`
	Count  int    `json:"count,omitempty"`

	// Traceparent is, for a replay, the trace context that it left behind.
	Traceparent string `json:"traceparent,omitempty"`
}

// EventKind says what happened to a message.
type EventKind string

// The kinds of event.
const (
	EventAttempt EventKind = "attempt" // a handler failed
	EventDeath   EventKind = "death"   // the broker, or another framework, dead-lettered it
	EventReplay  EventKind = "replay"  // an operator sent it back
)

// Reason says why a message is a dead letter.
type Reason string

// The reasons.
const (
	Permanent     Reason = "permanent"      // the error cannot heal
	Exhausted     Reason = "exhausted"      // the retries ran out
	Rejected      Reason = "rejected"       // a consumer declined it, and left no class
	Expired       Reason = "expired"        // nobody picked it up in time
	MaxLen        Reason = "maxlen"         // the queue was full
	DeliveryLimit Reason = "delivery_limit" // delivered again and again without being settled
	Unknown       Reason = "unknown"        // no evidence
)

// Reasons returns every reason.
func Reasons() []Reason {
	return []Reason{Exhausted, Permanent, Rejected, Expired, MaxLen, DeliveryLimit, Unknown}
}

var remedies = map[Reason]string{
	Permanent:     "fix the data or the code first",
	Exhausted:     "replay once the dependency is back",
	Rejected:      "fix what made the consumer decline it first",
	Expired:       "check that it is still wanted",
	MaxLen:        "the message is fine: replay when there is room",
	DeliveryLimit: "investigate: it may be killing its consumer",
	Unknown:       "inspect it",
}

// ParseReason accepts a reason in any letter case.
func ParseReason(s string) (Reason, error) {
	reason := Reason(strings.ToLower(s))
	if _, known := remedies[reason]; !known {
		return Unknown, fmt.Errorf("%q is not a reason: use one of %v", s, Reasons())
	}
	return reason, nil
}

// Remedy says what an operator usually does about the reason.
func (r Reason) Remedy() string { return remedies[r] }
