package telemetry

import (
	"context"
	"reflect"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

// placeholder is the provider that OpenTelemetry has until a service sets one, or nil if that came first.
var placeholder = func() trace.TracerProvider {
	provider := otel.GetTracerProvider()
	if reflect.TypeOf(provider).String() == "*global.tracerProvider" {
		return provider
	}
	return nil
}()

// tracer starts no span while there is only the placeholder, whose spans record
// nothing and still cost three allocations each.
type tracer struct {
	trace.Tracer
	// An eBPF agent can make the placeholder record at any time, so it is tried again from askAt on.
	askAt atomic.Int64
}

var (
	epoch  = time.Now()
	noSpan = trace.Span(noop.Span{})
)

// start leaves the span's context in the returned one, which the span itself may lack.
func (t *tracer) start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	const askEvery = 10 * time.Millisecond
	if otel.GetTracerProvider() != placeholder {
		return t.Start(ctx, name, options...)
	}
	now := time.Since(epoch)
	if int64(now) < t.askAt.Load() {
		return ctx, noSpan
	}
	if traced, span := t.Start(ctx, name, options...); span.IsRecording() {
		return traced, span
	}
	t.askAt.Store(int64(now + askEvery))
	return ctx, noSpan
}
