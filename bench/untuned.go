package main

import (
	"fmt"
	"log"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// shape is what the untuned cases vary beside the flags.
var shape struct {
	headers, keys int
	traced        bool
}

// set returns what changes a setting for a while.
func set[T any](setting *T, value T) func() (restore func()) {
	return func() func() {
		old := *setting
		*setting = value
		return func() { *setting = old }
	}
}

func tracing() (restore func()) {
	shape.traced = true
	otel.SetTracerProvider(sdktrace.NewTracerProvider())
	return func() {
		shape.traced = false
		otel.SetTracerProvider(noop.NewTracerProvider())
	}
}

// runUntuned changes one thing at a time from the usual contests on RabbitMQ.
func runUntuned() {
	usual := []workload{clean.atMost(30_000), poison.atMost(8000)}
	vary := func(name string, change func() (restore func()), loads ...workload) {
		defer change()()
		for _, w := range loads {
			subscribers := *workers
			if w.name == clean.name { // With nothing to wait for, fewer do better.
				subscribers = min(subscribers, 4)
			}
			entrants := append(enterIf("Tailrace", venue(onRabbit).tailrace().drains, w), enterIf("tuned", tuned(subscribers), w)...)
			runAll("RabbitMQ", []contest{{w.name + ", " + name, "messages/s", entrants}})
		}
	}
	if *rabbitURL != "" {
		vary("128 B", set(payloadSize, 128), usual...)
		vary("1 MiB", set(payloadSize, 1<<20), clean.atMost(200), poison.atMost(100))
		vary("50 headers", set(&shape.headers, 50), clean.atMost(10_000), poison.atMost(4000))
		vary("1 handler", set(workers, 1), clean.atMost(15_000))
		vary("512 handlers", set(workers, 512), waits)
		vary("1,000 keys", set(&shape.keys, 1000), usual[0], waits.atMost(20_000))
		vary("tracing on", tracing, usual[0])
		vary("classic queues", set(classic, true), usual...)
		runManyRoutes(clean.atMost(15_000))
	}
	if *rabbit3URL != "" {
		vary("3.10", set(rabbitURL, *rabbit3URL), usual...)
	}
	if *rabbitURL+*rabbit3URL == "" {
		log.Print("bench: -untuned needs -rabbitmq or -rabbitmq3")
	}
}

// traceStock is the least that gives a stock handler a span in its message's trace.
func traceStock(h message.HandlerFunc) message.HandlerFunc {
	tracer := otel.Tracer("bench")
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := propagation.TraceContext{}.Extract(msg.Context(), propagation.MapCarrier(msg.Metadata))
		ctx, span := tracer.Start(ctx, "process", trace.WithSpanKind(trace.SpanKindConsumer))
		defer span.End()
		msg.SetContext(ctx)
		return h(msg)
	}
}

// runManyRoutes publishes while the routes run. From a backlog, the first to start
// would have finished before the last began.
func runManyRoutes(w workload) {
	const routes = 200
	var a *arena
	topics := make([]string, routes)
	// The entrants share the queues, which take long to create, and are left to go with the node.
	prepare := sync.OnceFunc(func() {
		a = newArena(0)
		for i := range topics {
			topics[i] = fmt.Sprintf("%s-%d", a.queue, i)
		}
	})
	publish := func(t *trial) float64 {
		out, closeOut := a.confirming()
		defer closeOut()
		confirms := make([]*amqp.DeferredConfirmation, t.messages)
		for i := range confirms {
			confirms[i] = get(out.PublishWithDeferredConfirm(topics[i%routes], "", true, false, publishing(i, noise(i, *payloadSize))))
		}
		t.patient = true
		defer awaitConfirm(confirms[len(confirms)-1])
		return t.rate()
	}
	start := func(t *trial) (stop func()) {
		prepare()
		r := get(router.New(a.broker, router.Config{Logger: noLog}))
		for _, topic := range topics {
			must(r.Handle(router.Route{Topic: topic, Retry: middleware.RetryPolicy{NoJitter: true}}, t.handleMessage))
		}
		return runRouter(r)
	}
	declare := sync.OnceFunc(func() { start(nil)() })
	runAll("RabbitMQ", []contest{{w.name + ", 200 routes", "messages/s", []entrant{
		{"Tailrace", func() float64 {
			declare()
			t := newTrial(w)
			defer start(t)()
			return publish(t)
		}},
		{"tuned", func() float64 {
			declare()
			t, subscriber := newTrial(w), watermillSubscriber(128)
			r := t.stockRouter(a.broker, a.dlq)
			for _, topic := range topics {
				r.AddConsumerHandler(topic, topic, subscriber, t.handleMessage)
			}
			defer runStock(r)()
			<-r.Running()
			return publish(t)
		}},
	}}})
}
