package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// The providers are global, so these tests do not run in parallel.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errDown = errors.New("the bank is down")

func exportSpans(t *testing.T) *tracetest.InMemoryExporter {
	t.Helper()
	exporter := tracetest.NewInMemoryExporter()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter)))
	t.Cleanup(func() { otel.SetTracerProvider(tracenoop.NewTracerProvider()) })
	return exporter
}

// outline gives each span as "name (kind) < parent ~ link", where spans are numbered in the order of their start.
func outline(exporter *tracetest.InMemoryExporter) (lines []string, spans tracetest.SpanStubs) {
	spans = exporter.GetSpans()
	slices.SortFunc(spans, func(a, b tracetest.SpanStub) int { return a.StartTime.Compare(b.StartTime) })
	number := func(of trace.SpanContext) int {
		return slices.IndexFunc(spans, func(s tracetest.SpanStub) bool {
			return s.SpanContext.SpanID() == of.SpanID() && s.SpanContext.TraceID() == of.TraceID()
		})
	}
	for i, span := range spans {
		line := fmt.Sprintf("%d %s (%s)", i, span.Name, span.SpanKind)
		if span.Parent.IsValid() {
			line += fmt.Sprint(" < ", number(span.Parent))
		}
		for _, link := range span.Links {
			line += fmt.Sprint(" ~ ", number(link.SpanContext))
		}
		lines = append(lines, line)
	}
	return lines, spans
}

func attributesOf(attributes []attribute.KeyValue) map[string]string {
	all := map[string]string{}
	for _, a := range attributes {
		all[string(a.Key)] = a.Value.String()
	}
	return all
}

func with(base map[string]string, pairs ...string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, base)
	for pair := range slices.Chunk(pairs, 2) {
		all[pair[0]] = pair[1]
	}
	return all
}

func TestTraceOverRabbitMQ(t *testing.T) {
	dir := rabbittest.Require(t)
	for _, node := range []string{"rabbitmq", "rabbitmq3"} {
		t.Run(node, func(t *testing.T) { testTrace(t, rabbittest.NewHost(t, dir, node)) })
	}
}

func testTrace(t *testing.T, host *rabbittest.Host) {
	t.Helper()
	exporter := exportSpans(t)
	shop, billing := host.Open(t), host.Open(t)
	rig.Must(t, billing.Declare(t.Context(), brokers.Subscription{Topic: "invoices"}))
	route := router.Route{Topic: "orders", Group: "billing", Retry: rig.Quick, BusinessID: func(msg *message.Message) string { return string(msg.Payload) }}
	s := rig.Start(t, billing, route, func(msg *message.Message) error {
		ctx := msg.Context()
		rig.Equal(t, "baggage", baggage.FromContext(ctx).Member("tenant").Value(), "acme")
		if middleware.AttemptFrom(ctx).Replays == 0 {
			return errDown
		}
		return middleware.Emit(ctx, "invoices", message.NewMessage("invoice", nil))
	})

	bag, err := baggage.Parse("tenant=acme")
	rig.Must(t, err)
	ctx, checkout := otel.Tracer("shop").Start(baggage.ContextWithBaggage(t.Context(), bag), "checkout")
	order := message.NewMessageWithContext(ctx, "m", []byte("A-17"))
	rig.Must(t, shop.Publish("orders", order))
	checkout.End()
	rig.Equal(t, "the caller's metadata", order.Metadata, message.Metadata{})
	s.AwaitParked(1)
	letter := rig.OnlyLetter(t, shop, "orders.billing.dlq")
	rig.Replay(t, shop, "orders.billing.dlq", deadletter.Exhausted, 1)
	s.AwaitHandled(1)
	log := s.Stop().Log

	lines, spans := outline(exporter)
	rig.Equal(t, "spans", lines, []string{
		"0 checkout (internal)",
		"1 send orders (producer) < 0",
		"2 process orders (consumer) < 1 ~ 1",
		"3 process orders (consumer) < 1 ~ 1",
		"4 process orders (consumer) < 1 ~ 1",
		"5 park orders.billing.dlq (client) < 4",
		"6 replay orders.billing (producer) ~ 1",
		"7 process orders (consumer) < 6 ~ 6",
		"8 send invoices (producer) < 7",
	})
	if t.Failed() {
		return
	}
	traceID := checkout.SpanContext().TraceID().String()
	rig.Equal(t, "the letter's ids", [2]string{letter.TraceID, letter.BusinessID}, [2]string{traceID, "A-17"})
	rig.Equal(t, "log lines with both", strings.Count(log, "business_id=A-17 trace_id="+traceID), 3)
	rig.Equal(t, "the output's baggage", host.Dial(t).Take("invoices").Headers["baggage"], any("tenant=acme"))

	common := map[string]string{
		"messaging.system": "rabbitmq", "server.address": "127.0.0.1", "server.port": host.File(t, "port"), "messaging.message.id": "m",
	}
	send := func(operation, destination string) map[string]string {
		return with(common, "messaging.operation.name", operation, "messaging.operation.type", "send",
			"messaging.destination.name", destination, "messaging.destination.template", destination)
	}
	process := with(common, "messaging.operation.name", "process", "messaging.operation.type", "process",
		"messaging.destination.name", "orders:orders.billing", "messaging.destination.template", "orders",
		"messaging.destination.subscription.name", "orders.billing", "messaging.consumer.group.name", "billing", "tailrace.business_id", "A-17")
	failed := with(process, "error.type", "*errors.errorString", "tailrace.error.class", "transient", "tailrace.error.rule", "default")
	for i, want := range map[int]map[string]string{
		1: send("send", "orders"),
		2: with(failed, "tailrace.attempt", "1", "tailrace.outcome", "retried", "tailrace.retry.wait", "0.02"),
		3: with(failed, "tailrace.attempt", "2", "tailrace.outcome", "retried", "tailrace.retry.wait", "0.02"),
		4: with(failed, "tailrace.attempt", "3", "tailrace.outcome", "parked"),
		5: with(send("park", "orders.billing.dlq"), "tailrace.reason", "exhausted", "tailrace.letter.id", letter.ID, "tailrace.attempt", "3",
			"tailrace.business_id", "A-17", "messaging.destination.subscription.name", "orders.billing"),
		6: with(send("replay", "orders.billing"), "tailrace.replays", "1", "tailrace.business_id", "A-17"),
		7: with(process, "tailrace.attempt", "1", "tailrace.outcome", "handled", "tailrace.replays", "1"),
		8: with(send("send", "invoices"), "messaging.message.id", "invoice"),
	} {
		rig.Equal(t, lines[i], attributesOf(spans[i].Attributes), want)
		var status sdktrace.Status
		if want["error.type"] != "" {
			status = sdktrace.Status{Code: codes.Error, Description: errDown.Error()}
		}
		rig.Equal(t, lines[i]+": status", spans[i].Status, status)
	}
}

func TestProducerAndOperatorThatDoNotTrace(t *testing.T) {
	exporter, server := exportSpans(t), new(memory.Server)
	traced := server.Connect()
	defer traced.Close()
	route := router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 2, Initial: time.Millisecond}}
	s := rig.Start(t, traced, route, rig.Fail(errDown))
	otel.SetTracerProvider(tracenoop.NewTracerProvider())
	untraced := server.Connect()
	defer untraced.Close()

	rig.Publish(t, untraced, "orders", "m")
	s.AwaitParked(1)
	first := rig.OnlyLetter(t, untraced, "orders.dlq")
	rig.Replay(t, untraced, "orders.dlq", deadletter.Exhausted, 1)
	s.AwaitParked(2)
	s.Stop() // which waits for the spans to end
	second := rig.OnlyLetter(t, untraced, "orders.dlq")

	lines, spans := outline(exporter)
	rig.Equal(t, "spans", lines, []string{
		"0 process orders (consumer)", "1 process orders (consumer) < 0 ~ 0", "2 park orders.dlq (client) < 1",
		"3 process orders (consumer) ~ 0", "4 process orders (consumer) < 3 ~ 3", "5 park orders.dlq (client) < 4",
	})
	rig.Equal(t, "the letters' traces", [2]string{first.TraceID, second.TraceID},
		[2]string{spans[0].SpanContext.TraceID().String(), spans[3].SpanContext.TraceID().String()})
	rig.Equal(t, "headers on the message", len(second.Message.Headers), 0)
}

func TestCallersOwnContextIsKept(t *testing.T) {
	const own = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	exporter, broker := exportSpans(t), memory.New()
	defer broker.Close()
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	msg := message.NewMessage("m", nil)
	msg.Metadata.Set("traceparent", own)
	rig.Must(t, broker.Publish("orders", msg))
	s.AwaitHandled(1)
	rig.Equal(t, "header", s.Stop().Calls[0].Metadata["traceparent"], own)
	lines, _ := outline(exporter)
	rig.Equal(t, "spans", lines, []string{"0 send orders (client) ~ -1", "1 process orders (consumer) < -1 ~ -1"})
}

func TestContextPassesThroughWithoutAProvider(t *testing.T) {
	const own = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	broker := memory.New()
	defer broker.Close()
	downstream := rig.Start(t, broker, router.Route{Topic: "invoices"}, rig.Succeed)
	route := router.Route{Topic: "orders", BusinessID: func(*message.Message) string { panic("nobody would see it") }}
	rig.Start(t, broker, route, func(msg *message.Message) error {
		return middleware.Emit(msg.Context(), "invoices", message.NewMessage("invoice", nil))
	})
	rig.Must(t, broker.Send(t.Context(), "orders", deadletter.Envelope{Headers: deadletter.Headers{{Name: "traceparent", Value: own}}}))
	rig.Equal(t, "metadata", downstream.AwaitHandled(1).Calls[0].Metadata, message.Metadata{"traceparent": own})
}

// collect sums each metric's points, by the values of its labels other than those that name the route.
func collect(t *testing.T, reader sdkmetric.Reader) (totals map[string]int64, series int) {
	t.Helper()
	var data metricdata.ResourceMetrics
	rig.Must(t, reader.Collect(context.Background(), &data))
	totals = map[string]int64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		add := func(labels attribute.Set, value int64) {
			series++
			name := m.Name
			for _, label := range labels.ToSlice() {
				if !strings.HasPrefix(string(label.Key), "messaging.") {
					name += " " + label.Value.String()
				}
			}
			if value != 0 {
				totals[name] += value
			}
		}
		var points []metricdata.DataPoint[int64]
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			points = data.DataPoints
		case metricdata.Gauge[int64]:
			points = data.DataPoints
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints {
				add(point.Attributes, int64(point.Count)) //nolint:gosec // It is small.
			}
		}
		for _, point := range points {
			add(point.Attributes, point.Value)
		}
	}
	return totals, series
}

func TestMetrics(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	defer otel.SetMeterProvider(metricnoop.NewMeterProvider())
	broker := memory.New()
	defer broker.Close()
	s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, func(msg *message.Message) error {
		err := fmt.Errorf("%s: %w", msg.UUID, errDown)
		return map[byte]error{'e': err, 'p': middleware.Permanent(err), 'w': middleware.RetryAfter(err, time.Hour)}[msg.UUID[0]]
	})
	rig.Publish(t, broker, "orders", slices.Concat(rig.IDs("good", 7), rig.IDs("exhausted", 2), rig.IDs("permanent", 3), rig.IDs("waiting", 4))...)
	rig.ErrorHas(t, broker.Publish("nowhere", message.NewMessage("m", nil)))
	s.AwaitParked(5)
	s.AwaitRetried(8)
	want := map[string]int64{
		"messaging.client.sent.messages": 16, "messaging.client.sent.messages no_subscription": 1,
		"messaging.client.operation.duration": 1, "messaging.client.operation.duration no_subscription": 1,
		"messaging.client.consumed.messages": 20,
		"messaging.process.duration":         7, "messaging.process.duration *errors.errorString": 13,
		"tailrace.attempts handled": 7, "tailrace.attempts retried": 8, "tailrace.attempts parked": 5,
		"tailrace.parked exhausted": 2, "tailrace.parked permanent": 3,
		"tailrace.retry.lateness":      4,
		"tailrace.queue.depth waiting": 4, "tailrace.queue.depth parked": 5,
		"tailrace.route.state consuming": 1, "tailrace.guard.state watching": 1,
	}
	var totals map[string]int64
	var before int
	defer func() { rig.Equal(t, "metrics", totals, want) }()
	rig.Poll(t, "the last attempt to be counted", func() bool {
		totals, before = collect(t, reader)
		return maps.Equal(totals, want)
	})

	for i := range 1500 {
		rig.ErrorHas(t, broker.Publish("topic-"+strconv.Itoa(i), message.NewMessage("m", nil)))
	}
	if _, after := collect(t, reader); after-before > 2*256 {
		t.Errorf("1,500 topics made %d series", after-before)
	}
}
