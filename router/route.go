package router

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/flow"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/middleware"
)

// Route says what a handler consumes, and what happens when it fails.
// Only Topic is required; zero values mean the defaults.
type Route struct {
	Topic string
	// Group separates the subscriptions of one topic. Each group gets every
	// message, and the replicas within a group share them.
	Group string
	// Name is the route's name on letters, in Health and for Pause. It defaults to the queue's.
	Name string

	// Concurrency bounds running handlers. The default is 16.
	Concurrency int
	// Key gives the key of a message that has none of its own, or "". A message with a
	// key is never overtaken by a later one with that key, so it retries in place.
	// The function must be quick, and must not modify the message.
	Key func(*message.Message) string
	// IgnoreKeys waives key order, so that every retry waits in the broker.
	IgnoreKeys bool
	// Ordered takes one message at a time, as if all had the same key.
	Ordered bool
	// Window bounds unsettled deliveries: prefetched, running, or waiting for a confirm.
	Window Window
	// RateLimit bounds attempts per second, in this process. Zero means no limit.
	RateLimit float64
	// Guard slows the route while a dependency is down. It is on by default.
	Guard OutageGuard
	// Timeout bounds each attempt. The default is 5 min.
	Timeout time.Duration
	Retry   middleware.RetryPolicy
	// Rules classify errors, after marks and before the built-in rules.
	Rules []middleware.Rule
	// BusinessID names a message in the service's own terms, such as an order
	// number, for spans, log lines and its letter. It must not modify the message.
	BusinessID func(*message.Message) string
	// Middleware runs inside each attempt, after the router's, outermost first.
	Middleware []message.HandlerMiddleware

	// Queue defaults to <Topic>, or <Topic>.<Group>. Name an existing queue to adopt it.
	Queue string
	// RetryQueue starts the names of the queues where retries wait. It defaults to <Queue>.retry.
	RetryQueue string
	// DeadLetterQueue defaults to <Queue>.dlq. Routes may share one.
	DeadLetterQueue string
	// Limits apply when the queue is created, on brokers that can enforce them.
	Limits brokers.Limits

	// Broker is the broker to consume from, if not the router's.
	Broker *brokers.Broker
	// Outputs publishes the handler's outputs. It defaults to the route's broker.
	Outputs message.Publisher
}

// Window bounds a route's unsettled deliveries.
type Window struct {
	// Messages defaults to 8 per worker, and at least 64.
	Messages int
	// Bytes defaults to 64 MiB. It is kept by the mean size of recent payloads.
	Bytes int
}

// OutageGuard keeps an outage from using up every message's attempts. When many
// messages fail transiently and none succeeds, the route slows to a trickle of
// probes, and after one succeeds it speeds up gradually.
type OutageGuard struct {
	Disabled bool
	// After is how long there must have been no success. The default is 30 s.
	After time.Duration
	// Messages is how many different ones must have failed meanwhile. The default is 10.
	Messages int
	// ProbeInterval is the time between probes. The default is 5 s.
	ProbeInterval time.Duration
}

func (g OutageGuard) resolve() (flow.GuardConfig, error) {
	config := flow.GuardConfig{
		Disabled: g.Disabled, After: cmp.Or(g.After, 30*time.Second), Messages: cmp.Or(g.Messages, 10),
		ProbeInterval: cmp.Or(g.ProbeInterval, 5*time.Second),
	}
	switch {
	case config.After < minGuardAfter || config.After > maxGuardAfter:
		return config, fmt.Errorf("Guard.After is %v; it must be from %v to %v", g.After, minGuardAfter, maxGuardAfter)
	case g.Messages < 0:
		return config, fmt.Errorf("Guard.Messages is %d; it must not be negative", g.Messages)
	case g.ProbeInterval < 0:
		return config, fmt.Errorf("Guard.ProbeInterval is %v; it must not be negative", g.ProbeInterval)
	}
	return config, nil
}

const (
	// Retries are put off by about Guard.After, so it must be a wait that a broker can give.
	minGuardAfter, maxGuardAfter = 200 * time.Millisecond, 24 * time.Hour

	defaultConcurrency = 16
	maxConcurrency     = 8000
	maxWindow          = 65535 // the largest prefetch that AMQP can express
)

// route is a validated Route with its handler.
type route struct {
	name    string
	broker  *brokers.Broker
	sub     brokers.Subscription
	options intake.Options
	handler message.HandlerFunc
	// outputTopic is where the messages that the handler returns go.
	outputTopic string
	// keyOf returns "" for a delivery that keeps no order.
	keyOf  func(*intake.Delivery, *message.Message) string
	log    *slog.Logger
	valve  *flow.Valve
	pauses pauses

	// consumer is nil until the route has started.
	consumer atomic.Pointer[intake.Consumer]
	stopped  atomic.Bool
}

func (r *Router) newRoute(spec Route, handler message.HandlerFunc) (*route, error) {
	broker := cmp.Or(spec.Broker, r.broker)
	outputs := spec.Outputs
	if outputs == nil {
		outputs = broker
	}
	stack, err := middleware.Stack(middleware.Config{
		Publisher: broker, Outputs: outputs, Retry: spec.Retry, Rules: spec.Rules, Timeout: spec.Timeout,
		BusinessID: spec.BusinessID, OnRetry: r.config.OnRetry, OnPark: r.config.OnPark, Logger: r.config.Logger,
	})
	if err != nil {
		return nil, err
	}
	sub, err := brokers.Subscription{
		Topic: spec.Topic, Group: spec.Group, Queue: spec.Queue, RetryQueue: spec.RetryQueue,
		DeadLetterQueue: spec.DeadLetterQueue, Limits: spec.Limits, RetryWaits: spec.Retry.Ranges(),
	}.Resolve(broker.Driver())
	if err != nil {
		return nil, err
	}
	keyOf, err := spec.keyFunction()
	if err != nil {
		return nil, err
	}
	if spec.Ordered {
		spec.Concurrency = 1
	}
	options := intake.Options{
		Concurrency:    cmp.Or(spec.Concurrency, defaultConcurrency),
		WindowMessages: spec.Window.Messages,
		WindowBytes:    spec.Window.Bytes,
		Logger:         r.config.Logger,
	}
	guard, err := spec.Guard.resolve()
	if err := cmp.Or(err, validateBounds(options, spec.RateLimit)); err != nil {
		return nil, err
	}
	if perMinute := spec.RateLimit * 60; perMinute > 0 && perMinute < float64(options.Window()) && spec.Window.Messages == 0 {
		// A slow route leaves its backlog to other replicas, and holds nothing past a broker's consumer timeout.
		options.WindowMessages = max(options.Concurrency, int(perMinute))
	}
	for _, wrap := range slices.Backward(slices.Concat(r.config.Middleware, spec.Middleware)) {
		if wrap == nil {
			return nil, errors.New("Middleware holds nil")
		}
		handler = wrap(handler)
	}
	log := r.config.Logger.With("subscription", sub.Queue)
	return &route{
		name: spec.Name, broker: broker, sub: sub, options: options, handler: stack(handler),
		keyOf: keyOf, log: log, valve: flow.New(spec.RateLimit, guard, log),
	}, nil
}

func validateBounds(options intake.Options, rateLimit float64) error {
	switch {
	case !(rateLimit >= 0):
		return fmt.Errorf("RateLimit is %v; it must not be negative", rateLimit)
	case options.Concurrency < 1 || options.Concurrency > maxConcurrency:
		return fmt.Errorf("Concurrency is %d; it must be from 1 to %d", options.Concurrency, maxConcurrency)
	case options.WindowMessages != 0 && (options.WindowMessages < options.Concurrency || options.WindowMessages > maxWindow):
		return fmt.Errorf("Window.Messages is %d; it must be from Concurrency (%d) to %d",
			options.WindowMessages, options.Concurrency, maxWindow)
	case options.WindowBytes < 0:
		return fmt.Errorf("Window.Bytes is %d; it must not be negative", options.WindowBytes)
	}
	return nil
}
