// Command tracing follows a failing delivery through two services, as one trace,
// and then its replay, as a second one that links to it.
//
// It exports by OTLP over HTTP if OTEL_EXPORTER_OTLP_ENDPOINT or
// OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is set, and otherwise prints the traces.
// It runs on the broker in TAILRACE_BROKER, or else in memory.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func main() {
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "tracing:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) (err error) {
	var exporter sdktrace.SpanExporter = &treePrinter{}
	if cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT"), os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")) != "" {
		if exporter, err = otlptracehttp.New(ctx); err != nil {
			return err
		}
	}
	service, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", "tailrace-example")), resource.WithFromEnv())
	if err != nil {
		return err
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(service))
	otel.SetTracerProvider(provider) // This is all that Tailrace needs.

	broker, err := brokers.Open(ctx, cmp.Or(os.Getenv("TAILRACE_BROKER"), "memory:"))
	if err != nil {
		return err
	}
	defer broker.Close()
	return errors.Join(tell(ctx, broker), provider.ForceFlush(ctx), provider.Shutdown(ctx))
}

func orderNumber(msg *message.Message) string { return string(msg.Payload) }

// bill is the first service. It passes each order on to the second.
func bill(order *message.Message) error {
	return middleware.Emit(order.Context(), "shipments", message.NewMessage(watermill.NewUUID(), order.Payload))
}

// ship is the second, whose carrier is down until an operator steps in.
func ship(shipment *message.Message) error {
	if middleware.AttemptFrom(shipment.Context()).Replays == 0 {
		return errors.New("the carrier is unavailable")
	}
	return nil
}

func tell(ctx context.Context, broker *brokers.Broker) error {
	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	parked, shipped := make(chan deadletter.Letter, 1), make(chan struct{}, 1)
	r, err := router.New(broker, router.Config{
		OnPark: func(_ context.Context, letter deadletter.Letter, _ error) { parked <- letter },
		Logger: slog.New(slog.NewTextHandler(os.Stderr, nil)),
	})
	if err != nil {
		return err
	}
	shipping := router.Route{
		Topic: "shipments", BusinessID: orderNumber,
		Retry: middleware.RetryPolicy{MaxAttempts: 3, Initial: 100 * time.Millisecond, Multiplier: 2},
	}
	err = errors.Join(
		r.Handle(router.Route{Topic: "purchases", BusinessID: orderNumber}, bill),
		r.Handle(shipping, func(shipment *message.Message) error {
			err := ship(shipment)
			if err == nil {
				shipped <- struct{}{}
			}
			return err
		}),
	)
	if err != nil {
		return err
	}
	stopped := make(chan error, 1)
	go func() { stopped <- r.Run(ctx) }()

	for running := r.Running(); ; {
		select {
		case <-running:
			running, err = nil, checkout(ctx, broker)
		case letter := <-parked:
			_, err = triage.Replay(ctx, broker, "shipments.dlq", triage.ReplayOptions{Filter: triage.Filter{IDs: []string{letter.ID}}})
		case <-shipped:
			stop()
			return <-stopped
		case err := <-stopped:
			return cmp.Or(err, ctx.Err())
		}
		if err != nil {
			return err
		}
	}
}

func checkout(ctx context.Context, broker *brokers.Broker) error {
	ctx, span := otel.Tracer("shop").Start(ctx, "POST /checkout")
	defer span.End()
	return broker.Publish("purchases", message.NewMessageWithContext(ctx, watermill.NewUUID(), []byte("A-1042")))
}
