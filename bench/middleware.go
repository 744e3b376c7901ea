package main

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/tailrace-go/tailrace/middleware"
)

// middlewareContests time a message that succeeds, with no broker.
func middlewareContests() []contest {
	publisher := gochannel.NewGoChannel(gochannel.Config{}, nil)
	succeed := func(*message.Message) ([]*message.Message, error) { return nil, nil }
	nanoseconds := func(handler message.HandlerFunc) float64 {
		payload := make([]byte, *payloadSize)
		return float64(testing.Benchmark(func(b *testing.B) {
			for b.Loop() {
				get(handler(message.NewMessage("1", payload)))
			}
		}).NsPerOp())
	}
	stack := func() float64 {
		return nanoseconds(get(middleware.Stack(middleware.Config{Publisher: publisher}))(succeed))
	}
	return []contest{{"middleware's success path", "ns", []entrant{
		{"Tailrace", stack},
		{"Tailrace with a tracer provider", func() float64 {
			otel.SetTracerProvider(sdktrace.NewTracerProvider())
			defer otel.SetTracerProvider(noop.NewTracerProvider())
			return stack()
		}},
		{"Watermill's PoisonQueue, Retry and Recoverer", func() float64 {
			return nanoseconds(get(stock.PoisonQueue(publisher, "dlq"))(stock.Retry{MaxRetries: 4}.Middleware(stock.Recoverer(succeed))))
		}},
	}}}
}
