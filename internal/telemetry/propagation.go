package telemetry

import (
	"context"
	"slices"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/tailrace-go/tailrace/deadletter"
)

// w3c always applies, because the global propagator does nothing until a service
// sets it. That one adds any other format.
var w3c = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})

type carrier struct{ headers *deadletter.Headers }

func (c carrier) Get(name string) string { return c.headers.Text(name) }

// Set leaves the old list as it was: it may be the caller's.
func (c carrier) Set(name, value string) {
	others := c.headers.Without(func(other string) bool { return other == name })
	*c.headers = append(slices.Clip(others), deadletter.Header{Name: name, Value: value})
}

func (c carrier) Keys() []string {
	names := make([]string, len(*c.headers))
	for i, header := range *c.headers {
		names[i] = header.Name
	}
	return names
}

// extract adds a message's baggage to ctx, and returns the context in which it was created.
func extract(ctx context.Context, message *deadletter.Envelope) (context.Context, trace.SpanContext) {
	if len(message.Headers) == 0 {
		return ctx, trace.SpanContext{}
	}
	from := carrier{&message.Headers}
	found := w3c.Extract(otel.GetTextMapPropagator().Extract(context.Background(), from), from)
	if carried := baggage.FromContext(found); carried.Len() > 0 {
		ctx = baggage.ContextWithBaggage(ctx, carried)
	}
	return ctx, trace.SpanContextFromContext(found)
}

func inject(ctx context.Context, message *deadletter.Envelope) {
	if trace.SpanContextFromContext(ctx).IsValid() || baggage.FromContext(ctx).Len() > 0 {
		otel.GetTextMapPropagator().Inject(ctx, carrier{&message.Headers})
		w3c.Inject(ctx, carrier{&message.Headers})
	}
}

func parseTraceparent(header string) trace.SpanContext {
	if header == "" {
		return trace.SpanContext{}
	}
	return trace.SpanContextFromContext(w3c.Extract(context.Background(), propagation.MapCarrier{"traceparent": header}))
}

// adopt makes a span the one that the letter's later attempts hang from.
func adopt(letter *deadletter.Letter, span trace.SpanContext) {
	if span.IsValid() {
		letter.TraceID = span.TraceID().String()
		letter.Traceparent = "00-" + letter.TraceID + "-" + span.SpanID().String() + "-" + span.TraceFlags().String()
	}
}

// replayedFrom returns the trace that the letter's latest replay left behind.
func replayedFrom(letter *deadletter.Letter) trace.SpanContext {
	for _, event := range letter.History {
		if event.Kind == deadletter.EventReplay {
			return parseTraceparent(event.Traceparent)
		}
	}
	return trace.SpanContext{}
}

func linkTo(span trace.SpanContext) trace.SpanStartOption {
	if !span.IsValid() {
		return trace.WithLinks()
	}
	return trace.WithLinks(trace.Link{SpanContext: span})
}

// WithoutSpan keeps the span of a service's start-up from becoming the parent of every message.
func WithoutSpan(ctx context.Context) context.Context {
	return trace.ContextWithSpanContext(ctx, trace.SpanContext{})
}
