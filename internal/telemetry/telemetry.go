// Package telemetry makes Tailrace's spans and metrics, by OpenTelemetry's
// messaging conventions, on the global providers.
package telemetry

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const scope = "github.com/tailrace-go/tailrace"

// The conventions have nothing for attempts, retries or dead letters.
const (
	keyAttempt    = attribute.Key("tailrace.attempt")
	keyReplays    = attribute.Key("tailrace.replays")
	keyOutcome    = attribute.Key("tailrace.outcome")
	keyClass      = attribute.Key("tailrace.error.class")
	keyRule       = attribute.Key("tailrace.error.rule")
	keyWait       = attribute.Key("tailrace.retry.wait")
	keyReason     = attribute.Key("tailrace.reason")
	keyLetterID   = attribute.Key("tailrace.letter.id")
	keyBusinessID = attribute.Key("tailrace.business_id")
	keyState      = attribute.Key("tailrace.state")
)

const maxIDBytes = 255

var durationBuckets = metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

// source is what all of one broker's telemetry shares.
type source struct {
	tracer *tracer
	meter  metric.Meter
	// server has the system, and its address if it has one.
	server   []attribute.KeyValue
	rabbitMQ bool
}

// newSource takes a driver's name, which is a URL.
func newSource(brokerName string) source {
	system, _, _ := strings.Cut(brokerName, ":")
	s := source{
		tracer:   &tracer{Tracer: otel.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL))},
		meter:    otel.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)),
		rabbitMQ: strings.HasPrefix(system, "amqp"),
	}
	if s.rabbitMQ {
		system = "rabbitmq"
	}
	s.server = []attribute.KeyValue{semconv.MessagingSystemKey.String(system)}
	if address, err := url.Parse(brokerName); err == nil && address.Port() != "" {
		port, _ := strconv.Atoi(address.Port())
		s.server = append(s.server, semconv.ServerAddress(address.Hostname()), semconv.ServerPort(port))
	}
	return s
}

func (s source) operation(name string, kind attribute.KeyValue, destination string) []attribute.KeyValue {
	return slices.Concat(s.server,
		[]attribute.KeyValue{semconv.MessagingOperationName(name), kind, semconv.MessagingDestinationName(destination)})
}

// describeMessage adds what only a span can afford. On RabbitMQ the conventions
// name a destination by its exchange, routing key and queue.
func (s source) describeMessage(span trace.Span, message *deadletter.Envelope, topic, exchange, queue string) {
	if id := message.MessageID(); id != "" {
		span.SetAttributes(semconv.MessagingMessageID(safetext.Fit(id, maxIDBytes)))
	}
	if id := message.Properties.CorrelationID; id != "" {
		span.SetAttributes(semconv.MessagingMessageConversationID(safetext.Fit(id, maxIDBytes)))
	}
	if !s.rabbitMQ {
		return
	}
	key := safetext.Fit(message.Properties.RoutingKey, maxIDBytes)
	if key != "" {
		span.SetAttributes(semconv.MessagingRabbitMQDestinationRoutingKey(key))
	}
	if queue == key {
		queue = ""
	}
	parts := slices.DeleteFunc([]string{safetext.Fit(exchange, maxIDBytes), key, queue}, func(part string) bool { return part == "" })
	span.SetAttributes(semconv.MessagingDestinationName(strings.Join(parts, ":")), semconv.MessagingDestinationTemplate(topic))
}

func describeLetter(span trace.Span, letter *deadletter.Letter) {
	if letter.BusinessID != "" {
		span.SetAttributes(keyBusinessID.String(safetext.Fit(letter.BusinessID, maxIDBytes)))
	}
	if letter.Replays > 0 {
		span.SetAttributes(keyReplays.Int(letter.Replays))
	}
}

// Span is an operation on the broker.
type Span struct{ span trace.Span }

// End ends it, with the broker's error or nil.
func (s Span) End(err error) {
	if err != nil && s.span.IsRecording() {
		s.span.SetAttributes(brokerErrorType(err))
		s.span.SetStatus(codes.Error, safetext.WithoutPasswords(err.Error()))
	}
	s.span.End()
}

func brokerErrorType(err error) attribute.KeyValue {
	switch {
	case errors.Is(err, driver.ErrNoSubscription):
		return semconv.ErrorTypeKey.String("no_subscription")
	case errors.Is(err, driver.ErrClosed):
		return semconv.ErrorTypeKey.String("closed")
	case errors.Is(err, context.DeadlineExceeded):
		return semconv.ErrorTypeKey.String("timeout")
	case errors.Is(err, context.Canceled):
		return semconv.ErrorTypeKey.String("canceled")
	default:
		return semconv.ErrorTypeOther
	}
}

// instrument passes on an instrument, which the API makes usable even when it reports an error.
func instrument[T any](made T, err error) T {
	if err != nil {
		otel.Handle(err)
	}
	return made
}

// LogIDs returns the ids by which a log line about a message can be found.
func LogIDs(letter *deadletter.Letter) []slog.Attr {
	ids := []slog.Attr{slog.String("message_id", safetext.Fit(letter.MessageID, maxIDBytes))}
	if letter.BusinessID != "" {
		ids = append(ids, slog.String("business_id", letter.BusinessID))
	}
	if letter.TraceID != "" {
		ids = append(ids, slog.String("trace_id", letter.TraceID))
	}
	return ids
}
