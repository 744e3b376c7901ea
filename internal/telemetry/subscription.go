package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Outcome is what follows an attempt.
type Outcome string

// The outcomes.
const (
	Handled     Outcome = "handled"
	Retried     Outcome = "retried"
	Parked      Outcome = "parked"
	Interrupted Outcome = "interrupted"
)

// Subscription is the telemetry of what one subscription consumes.
type Subscription struct {
	source
	topic, queue, parkingQueue string

	consumed, attempts, parked metric.Int64Counter
	duration, lateness         metric.Float64Histogram

	// These are built once, since most messages need nothing else.
	own                []attribute.KeyValue
	processing         []attribute.KeyValue
	spanName, parkName string
	start, parkStart   []trace.SpanStartOption
	processingSet      metric.MeasurementOption
	byOutcome          map[Outcome]metric.MeasurementOption
}

// ForSubscription takes a driver's name.
func ForSubscription(brokerName string, sub *driver.Subscription) *Subscription {
	s := &Subscription{source: newSource(brokerName), topic: sub.Topic, queue: sub.Queue, spanName: "process " + sub.Topic}
	s.parkingQueue = cmp.Or(sub.DeadLetterQueue, sub.Queue+".dlq")
	counter := func(name, unit, description string) metric.Int64Counter {
		return instrument(s.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description)))
	}
	seconds := func(name, description string) metric.Float64Histogram {
		return instrument(s.meter.Float64Histogram(name, metric.WithUnit("s"), durationBuckets, metric.WithDescription(description)))
	}
	s.consumed = counter("messaging.client.consumed.messages", "{message}", "Messages that were delivered to the service.")
	s.attempts = counter("tailrace.attempts", "{attempt}", "Runs of a handler, by what followed.")
	s.parked = counter("tailrace.parked", "{message}", "Letters that were stored, by reason.")
	s.duration = seconds("messaging.process.duration", "Time of an attempt.")
	s.lateness = seconds("tailrace.retry.lateness", "Time from when a retry was due to its start.")

	identity := []attribute.KeyValue{semconv.MessagingDestinationSubscriptionName(sub.Queue)}
	if sub.Group != "" {
		identity = append(identity, semconv.MessagingConsumerGroupName(sub.Group))
	}
	s.own = slices.Concat(s.server, identity, []attribute.KeyValue{semconv.MessagingDestinationName(sub.Topic)})
	s.processing = slices.Concat(s.operation("process", semconv.MessagingOperationTypeProcess, sub.Topic), identity)
	s.start = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(s.processing...)}
	s.parkName, s.parkStart = "park "+s.parkingQueue, []trace.SpanStartOption{
		trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(s.operation("park", semconv.MessagingOperationTypeSend, s.parkingQueue)...),
	}
	s.processingSet = metric.WithAttributeSet(attribute.NewSet(slices.Clone(s.processing)...))
	s.byOutcome = map[Outcome]metric.MeasurementOption{}
	for _, outcome := range []Outcome{Handled, Retried, Parked, Interrupted} {
		s.byOutcome[outcome] = s.labels(keyOutcome.String(string(outcome)))
	}
	return s
}

func (s *Subscription) labels(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(slices.Concat(s.own, more)...))
}

// Consumed counts a delivery.
func (s *Subscription) Consumed(ctx context.Context) {
	if s.consumed.Enabled(ctx) {
		s.consumed.Add(ctx, 1, s.processingSet)
	}
}

// Resume returns ctx in the trace of a letter's attempts, with the message's baggage.
func (s *Subscription) Resume(ctx context.Context, letter *deadletter.Letter) context.Context {
	ctx, parent := parentOf(ctx, letter)
	if parent.IsValid() {
		return trace.ContextWithRemoteSpanContext(ctx, parent)
	}
	return ctx
}

// parentOf finds no parent for a replay that nobody has begun a trace for.
func parentOf(ctx context.Context, letter *deadletter.Letter) (context.Context, trace.SpanContext) {
	ctx, created := extract(ctx, &letter.Message)
	if letter.Traceparent != "" || letter.Replays > 0 {
		return ctx, parseTraceparent(letter.Traceparent)
	}
	return ctx, created
}

// Attempt is a run of a handler.
type Attempt struct {
	ctx          context.Context //nolint:containedctx // It lives as long as the attempt.
	subscription *Subscription
	letter       *deadletter.Letter
	span         trace.Span
	// began is zero if nobody collects durations.
	began time.Time
}

// BeginAttempt starts the span of a letter's next attempt, as a child of the
// publish. If there was none, the letter keeps this span's trace for its retries.
func (s *Subscription) BeginAttempt(ctx context.Context, letter *deadletter.Letter) (context.Context, Attempt) {
	ctx, parent := parentOf(ctx, letter)
	options := s.start
	if parent.IsValid() {
		ctx, options = trace.ContextWithRemoteSpanContext(ctx, parent), append(slices.Clip(options), linkTo(parent))
	} else if letter.Replays > 0 {
		options = append(slices.Clip(options), linkTo(replayedFrom(letter)))
	}
	ctx, span := s.tracer.start(ctx, s.spanName, options...)
	if !parent.IsValid() {
		adopt(letter, trace.SpanContextFromContext(ctx))
	} else if letter.TraceID == "" { // The message carries its trace in another format.
		letter.TraceID = parent.TraceID().String()
	}
	if span.IsRecording() {
		span.SetAttributes(keyAttempt.Int(int(letter.Attempts) + 1))
		s.describeMessage(span, &letter.Message, s.topic, letter.Message.Properties.Exchange, s.queue)
	}
	var began time.Time
	if s.duration.Enabled(ctx) {
		began = time.Now()
	}
	if !letter.RetryAt.IsZero() && s.lateness.Enabled(ctx) {
		s.lateness.Record(ctx, max(0, time.Since(letter.RetryAt).Seconds()), s.labels())
	}
	return ctx, Attempt{ctx, s, letter, span, began}
}

// IsRecording reports whether anyone will see the span.
func (a Attempt) IsRecording() bool { return a.span.IsRecording() }

// End ends the attempt. If it failed, the letter has its error, and errorText gives the text to show.
func (a Attempt) End(outcome Outcome, wait time.Duration, errorText fmt.Stringer) {
	s, failure := a.subscription, &a.letter.Error
	failed := outcome == Retried || outcome == Parked
	if a.span.IsRecording() {
		describeLetter(a.span, a.letter)
		a.span.SetAttributes(keyOutcome.String(string(outcome)))
		if failed {
			a.span.SetAttributes(semconv.ErrorTypeKey.String(failure.Type), keyClass.String(string(failure.Class)), keyRule.String(failure.Rule))
			a.span.SetStatus(codes.Error, errorText.String())
		}
		if outcome == Retried {
			a.span.SetAttributes(keyWait.Float64(wait.Seconds()))
		}
	}
	a.span.End()

	if s.attempts.Enabled(a.ctx) {
		s.attempts.Add(a.ctx, 1, s.byOutcome[outcome])
	}
	if !a.began.IsZero() {
		labels := s.processingSet
		if failed {
			labels = metric.WithAttributes(append(slices.Clip(s.processing), semconv.ErrorTypeKey.String(failure.Type))...)
		}
		s.duration.Record(a.ctx, time.Since(a.began).Seconds(), labels)
	}
}

// Park traces store, and counts the letter if that succeeds.
func (s *Subscription) Park(ctx context.Context, letter *deadletter.Letter, store func() error) error {
	reason := keyReason.String(string(letter.Reason))
	parent := trace.SpanContextFromContext(ctx)
	ctx, span := s.tracer.start(ctx, s.parkName, s.parkStart...)
	if !parent.IsValid() {
		adopt(letter, trace.SpanContextFromContext(ctx))
	}
	if span.IsRecording() {
		span.SetAttributes(reason, keyLetterID.String(letter.ID), keyAttempt.Int(int(letter.Attempts)),
			semconv.MessagingDestinationSubscriptionName(s.queue))
		s.describeMessage(span, &deadletter.Envelope{ID: letter.MessageID}, s.parkingQueue, "", s.parkingQueue)
		describeLetter(span, letter)
	}
	err := store()
	Span{span}.End(err)
	if err == nil && s.parked.Enabled(ctx) {
		s.parked.Add(ctx, 1, s.labels(reason))
	}
	return err
}
