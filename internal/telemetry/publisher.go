package telemetry

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/tailrace-go/tailrace/deadletter"
)

// maxTopics bounds the metrics' labels, as a service may make topics up as it goes.
const maxTopics = 256

// Publisher is the telemetry of what is sent to one broker.
type Publisher struct {
	source
	sent     metric.Int64Counter
	duration metric.Float64Histogram

	mu     sync.Mutex
	topics map[string]*topic
}

type topic struct {
	spanName string
	start    []trace.SpanStartOption
	labels   []attribute.KeyValue
}

// ForPublisher takes a driver's name.
func ForPublisher(brokerName string) *Publisher {
	s := newSource(brokerName)
	return &Publisher{
		source: s,
		sent: instrument(s.meter.Int64Counter("messaging.client.sent.messages", metric.WithUnit("{message}"),
			metric.WithDescription("Messages that the producer attempted to send."))),
		duration: instrument(s.meter.Float64Histogram("messaging.client.operation.duration", metric.WithUnit("s"), durationBuckets,
			metric.WithDescription("Time from a publish to its confirm."))),
		topics: map[string]*topic{},
	}
}

func (p *Publisher) topic(name string) *topic {
	p.mu.Lock()
	defer p.mu.Unlock()
	if known := p.topics[name]; known != nil {
		return known
	}
	attributes := p.operation("send", semconv.MessagingOperationTypeSend, name)
	t := &topic{"send " + name, []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attributes...)}, attributes}
	if len(p.topics) < maxTopics {
		p.topics[name] = t
	} else {
		t.spanName, t.labels = "send", p.operation("send", semconv.MessagingOperationTypeSend, "_OTHER")
	}
	return t
}

// Sending is a publish that waits for its confirms.
type Sending struct {
	publisher *Publisher
	topic     *topic
	began     time.Time
	spans     []Span
}

// Begin starts a span for each message, and writes its context into the message.
func (p *Publisher) Begin(topicName string, messages []deadletter.Envelope, contextOf func(int) context.Context) Sending {
	sending := Sending{p, p.topic(topicName), time.Now(), make([]Span, len(messages))}
	for i := range messages {
		ctx, message, options := contextOf(i), &messages[i], sending.topic.start
		// A context that the caller put there stays. One from the current trace was only copied from a handler's input.
		_, created := extract(ctx, message)
		keep := created.IsValid() && created.TraceID() != trace.SpanContextFromContext(ctx).TraceID()
		if keep {
			options = append(slices.Clip(options), trace.WithSpanKind(trace.SpanKindClient), linkTo(created))
		}
		ctx, span := p.tracer.start(ctx, sending.topic.spanName, options...)
		if !keep {
			inject(ctx, message)
		}
		if span.IsRecording() {
			p.describeMessage(span, message, topicName, topicName, "")
		}
		sending.spans[i] = Span{span}
	}
	return sending
}

// End takes the result of the driver's Send.
func (s Sending) End(ctx context.Context, errs []error) {
	failed := 0
	for i, span := range s.spans {
		var err error
		if errs != nil && errs[i] != nil {
			err = errs[i]
			failed++
		}
		span.End(err)
	}
	p := s.publisher
	if !p.sent.Enabled(ctx) && !p.duration.Enabled(ctx) {
		return
	}
	labels := metric.WithAttributes(s.topic.labels...)
	if failed < len(s.spans) {
		p.sent.Add(ctx, int64(len(s.spans)-failed), labels)
	}
	if failed > 0 {
		labels = metric.WithAttributes(append(slices.Clip(s.topic.labels), brokerErrorType(cmp.Or(errs...)))...)
		p.sent.Add(ctx, int64(failed), labels)
	}
	p.duration.Record(ctx, time.Since(s.began).Seconds(), labels)
}

// BeginReplay starts the trace of a letter that has just been Replayed, linked to its last one.
func (p *Publisher) BeginReplay(ctx context.Context, letter *deadletter.Letter) Span {
	queue := letter.Origin.Queue
	ctx, span := p.tracer.start(WithoutSpan(ctx), "replay "+queue, trace.WithSpanKind(trace.SpanKindProducer), linkTo(replayedFrom(letter)),
		trace.WithAttributes(p.operation("replay", semconv.MessagingOperationTypeSend, queue)...))
	adopt(letter, trace.SpanContextFromContext(ctx))
	if span.IsRecording() {
		p.describeMessage(span, &deadletter.Envelope{ID: letter.MessageID}, queue, "", queue)
		describeLetter(span, letter)
	}
	return Span{span}
}
