package middleware

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// Hook is told about a message once its retry or its letter is stored. It runs
// before the delivery is acknowledged, on many goroutines at once, and must not
// modify the letter.
type Hook func(ctx context.Context, letter deadletter.Letter, err error)

// journey is a received message with the record of its failures so far.
type journey struct {
	msg *message.Message
	// ctx is the message's context on arrival, as inner middleware may replace it with a dead one.
	ctx context.Context //nolint:containedctx // It lives as long as one call.
	// delivery is nil unless the message came from a Tailrace broker.
	delivery *intake.Delivery
	letter   deadletter.Letter
	// err is the latest failure.
	err       error
	errorText string

	telemetry *telemetry.Subscription
	// traced is ctx with the latest attempt's span.
	traced context.Context //nolint:containedctx // It lives as long as one call.
	span   telemetry.Attempt
	// abandoned is the failure of an attempt whose goroutine was left behind with its handler.
	abandoned error
}

// journeys spares a message that succeeds, as most do, the allocation of a letter.
var journeys = sync.Pool{New: func() any { return new(journey) }}

func (j *journey) recycle() {
	*j = journey{}
	journeys.Put(j)
}

// abandon takes the journey up again on another goroutine.
func (j *journey) abandon(attempt context.Context, err error) {
	if box, ok := attempt.Value(outboxKey{}).(*outbox); ok {
		box.seal()
	}
	if current, ok := attempt.Value(attemptKey{}).(*attemptContext); ok {
		_, _ = current.end(nil, err)
	}
	j.abandoned, j.delivery.Unfinished = err, j
	j.delivery.FreeWorker()
	j.delivery.Runner.Replace(j.delivery)
}

// stockTopics stands in for the subscription of messages that came from stock subscribers.
type stockTopics struct {
	// queueOf may be nil.
	queueOf func(topic string) string
	byTopic sync.Map
}

func (s *stockTopics) telemetry(topic string) *telemetry.Subscription {
	found, ok := s.byTopic.Load(topic)
	if !ok {
		found, _ = s.byTopic.LoadOrStore(topic, telemetry.ForSubscription("watermill:", &driver.Subscription{Topic: topic, Queue: topic}))
	}
	return found.(*telemetry.Subscription)
}

func (s *stockTopics) resume(ctx context.Context, msg *message.Message) *journey {
	delivery := intake.From(ctx)
	if delivery != nil && delivery.Unfinished != nil {
		j := delivery.Unfinished.(*journey)
		delivery.Unfinished = nil
		return j
	}
	j := journeys.Get().(*journey)
	j.msg, j.ctx, j.traced, j.delivery = msg, ctx, ctx, delivery
	if delivery != nil {
		j.letter, j.telemetry = deadletter.Resume(j.delivery.Message, j.delivery.Subscription().Queue), j.delivery.Telemetry()
	} else {
		topic := message.SubscribeTopicFromCtx(ctx)
		queue := topic
		if s.queueOf != nil {
			queue = s.queueOf(topic)
		}
		j.letter, j.telemetry = deadletter.Resume(convert.ToEnvelope(msg), queue), s.telemetry(topic)
		j.letter.Origin.Inferred = s.queueOf == nil // A queue with the topic's name may be another subscriber's.
	}
	return j
}

// identify asks the route for the message's business id, once it is needed.
func (j *journey) identify(businessID func(*message.Message) string) {
	if businessID == nil || j.letter.BusinessID != "" {
		return
	}
	defer func() { _ = recover() }() // A message that is too malformed to name must still be parked.
	const longest = 255
	j.letter.BusinessID = safetext.Fit(businessID(j.msg), longest)
}

// interrupted tells a shutdown from a failure by the state of the subscription.
// The error cannot: a handler may return context.Canceled for reasons of its own.
func (j *journey) interrupted() bool {
	return errors.Is(j.ctx.Err(), context.Canceled) || j.delivery != nil && j.delivery.Interrupted()
}

func (j *journey) waitsInBroker() bool { return j.delivery != nil && !j.delivery.InPlace() }

// remember lets the count of a retry in place survive a restart, as the message cannot carry it.
func (j *journey) remember() {
	if j.delivery == nil {
		return
	}
	const errorBytes = 200
	letter := &j.letter
	j.delivery.Remember(intake.Progress{
		Attempts: int(letter.Attempts), FirstFailedAt: letter.FirstFailedAt, LastFailedAt: letter.LastFailedAt, RetryAt: letter.RetryAt,
		Error: deadletter.Error{Message: safetext.Fit(letter.Error.Message, errorBytes), Class: letter.Error.Class},
	})
}

func (j *journey) recall() {
	if !j.delivery.InPlace() {
		return
	}
	letter, past := &j.letter, j.delivery.Recall()
	if past.Attempts <= int(letter.Attempts) {
		return
	}
	letter.Attempts, letter.Error = deadletter.Count(past.Attempts), past.Error
	letter.FirstFailedAt, letter.LastFailedAt, letter.RetryAt = past.FirstFailedAt, past.LastFailedAt, past.RetryAt
	letter.History = slices.Concat([]deadletter.Event{{
		Kind: deadletter.EventAttempt, At: past.LastFailedAt, Attempt: past.Attempts,
		Class: past.Error.Class, Error: past.Error.Message, RetryAt: past.RetryAt,
	}}, letter.History)
}

// fail records a failed attempt.
func (j *journey) fail(err error, rules []Rule) Verdict {
	verdict, description := describe(err, rules)
	// The payload is masked in the raw text, where it still matches.
	j.errorText, description.Message = description.Message, safetext.WithoutPasswords(description.Message)
	j.letter.Attempts++
	j.record(err, description, deadletter.Event{
		Kind: deadletter.EventAttempt, Attempt: int(j.letter.Attempts), Class: verdict.Class, Error: description.Message,
	})
	return verdict
}

// failByCrashes records that the message is not run again, as it kills the process.
func (j *journey) failByCrashes(err error) {
	j.letter.Reason, j.errorText = deadletter.DeliveryLimit, err.Error()
	j.record(err, deadletter.Error{Message: err.Error(), Rule: "crash isolation"}, deadletter.Event{
		Kind: deadletter.EventDeath, Queue: j.letter.Origin.Queue, Reason: deadletter.DeliveryLimit, Count: 1,
	})
}

func (j *journey) record(err error, description deadletter.Error, event deadletter.Event) {
	event.At, j.err = time.Now().UTC(), err
	withholdMark(j.ctx)
	letter := &j.letter
	letter.Error, letter.Dialect, letter.Origin = description, deadletter.DialectTailrace, j.origin()
	letter.LastFailedAt, letter.RetryAt = event.At, time.Time{}
	if letter.FirstFailedAt.IsZero() {
		letter.FirstFailedAt = event.At
	}
	letter.History = slices.Concat([]deadletter.Event{event}, letter.History)
}

// String is the latest error as logs and spans may show it.
func (j *journey) String() string {
	const longest = 500
	return safetext.Fit(safetext.WithoutPasswords(safetext.WithoutPayload(j.errorText, j.msg.Payload)), longest)
}

var hostname = sync.OnceValue(func() string {
	name, _ := os.Hostname() // unknown on failure
	return name
})

func (j *journey) origin() deadletter.Origin {
	origin := deadletter.Origin{
		Queue:    j.letter.Origin.Queue,
		Inferred: j.delivery == nil && j.letter.Origin.Inferred,
		Topic:    message.SubscribeTopicFromCtx(j.ctx),
		Exchange: j.letter.Message.Properties.Exchange,
		Handler:  message.HandlerNameFromCtx(j.ctx),
		Host:     hostname(),
	}
	if key := j.letter.Message.Properties.RoutingKey; key != "" {
		origin.RoutingKeys = []string{key}
	}
	if j.delivery != nil {
		sub := j.delivery.Subscription()
		origin.Broker, origin.Topic, origin.Group = j.delivery.BrokerName(), sub.Topic, sub.Group
		// A retry keeps the place of the record that first failed.
		origin.Partition, origin.Offset = j.letter.Origin.Partition, j.letter.Origin.Offset
		if at := j.delivery.Position; at != nil {
			origin.Partition, origin.Offset = &at.Partition, &at.Offset
		}
	}
	return origin
}

// maxErrorBytes bounds the work done on an error's text; a letter keeps less.
const maxErrorBytes = 4 << 10

// describe classifies an error. That calls the user's code, in rules and in the
// error's own methods, and a panic there must not escape to be retried for ever.
func describe(err error, rules []Rule) (verdict Verdict, description deadletter.Error) {
	defer func() {
		if value := recover(); value != nil {
			verdict, description = describe(newPanicError(value), nil)
		}
	}()
	verdict = Classify(err, rules...)
	description = deadletter.Error{
		Message: safetext.Fit(err.Error(), maxErrorBytes),
		Class:   verdict.Class,
		Rule:    verdict.Rule,
		Type:    errorType(err),
	}
	if panicked, ok := errors.AsType[*PanicError](err); ok {
		description.Stack = panicked.Stack
	}
	return verdict, description
}

// errorType names the outermost type that is more than a wrapper.
func errorType(err error) string {
	for {
		name := reflect.TypeOf(err).String()
		switch name {
		case "*fmt.wrapError", "*middleware.markedError", "*middleware.badPayloadError", "*backoff.PermanentError":
			if inner := errors.Unwrap(err); inner != nil {
				err = inner
				continue
			}
		}
		return name
	}
}

// report logs what happened to the message, and then tells the hook.
func (j *journey) report(log *slog.Logger, level slog.Level, event string, hook Hook, attrs ...slog.Attr) {
	letter := &j.letter
	if log.Enabled(j.traced, level) {
		log.LogAttrs(j.traced, level, event, slices.Concat(
			[]slog.Attr{slog.String("subscription", letter.Origin.Queue)}, telemetry.LogIDs(letter), attrs,
			[]slog.Attr{slog.Int("attempt", int(letter.Attempts)), slog.String("rule", letter.Error.Rule), slog.String("error", j.String())},
		)...)
	}
	if hook == nil {
		return
	}
	defer func() {
		if value := recover(); value != nil { // The copy is stored, so the delivery must still be acknowledged.
			log.ErrorContext(j.traced, "a hook panicked", "after", event, "stack", newPanicError(value).Stack)
		}
	}()
	hook(j.traced, *letter, j.err)
}

// finalError is how Retry hands Poison a message that gets no more attempts.
type finalError struct{ *journey }

func (e finalError) Error() string { return e.letter.Error.Message }
func (e finalError) Unwrap() error { return e.err }

// errInterrupted makes Poison stand back, so that the message returns to its broker.
var errInterrupted = fmt.Errorf("interrupted, with no attempt spent: %w", context.Canceled)
