package router

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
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
	// Name is the handler's name on letters. It defaults to the queue's.
	Name string

	// Concurrency bounds running handlers. The default is 16.
	Concurrency int
	// Window bounds unsettled deliveries: prefetched, running, or waiting for a confirm.
	Window Window
	// Timeout bounds each attempt. The default is 5 min.
	Timeout time.Duration
	Retry   middleware.RetryPolicy
	// Rules classify errors, after marks and before the built-in rules.
	Rules []middleware.Rule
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

const (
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
}

func (r *Router) newRoute(spec Route, handler message.HandlerFunc) (*route, error) {
	broker := cmp.Or(spec.Broker, r.broker)
	outputs := spec.Outputs
	if outputs == nil {
		outputs = broker
	}
	stack, err := middleware.Stack(middleware.Config{
		Publisher: broker, Outputs: outputs, Retry: spec.Retry, Rules: spec.Rules, Timeout: spec.Timeout,
		OnRetry: r.config.OnRetry, OnPark: r.config.OnPark, Logger: r.config.Logger,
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
	options := intake.Options{
		Concurrency:    cmp.Or(spec.Concurrency, defaultConcurrency),
		WindowMessages: spec.Window.Messages,
		WindowBytes:    spec.Window.Bytes,
		Logger:         r.config.Logger,
	}
	if err := validateBounds(options); err != nil {
		return nil, err
	}
	for _, wrap := range slices.Backward(slices.Concat(r.config.Middleware, spec.Middleware)) {
		if wrap == nil {
			return nil, errors.New("Middleware holds nil")
		}
		handler = wrap(handler)
	}
	return &route{name: spec.Name, broker: broker, sub: sub, options: options, handler: stack(handler)}, nil
}

func validateBounds(options intake.Options) error {
	switch {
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

// collision explains why two routes on one broker cannot both exist.
func collision(a, b *brokers.Subscription) error {
	switch {
	case a.Queue == b.Queue:
		return fmt.Errorf("its queue %q is also that of the route for topic %q; give one of them another Group or Queue",
			a.Queue, b.Topic)
	case a.RetryQueue == b.RetryQueue:
		return fmt.Errorf("its RetryQueue %q is also that of subscription %q", a.RetryQueue, b.Queue)
	}
	for _, pair := range [][2]*brokers.Subscription{{a, b}, {b, a}} {
		queue, owner := pair[0].Queue, pair[1]
		if queue == owner.DeadLetterQueue || queue == owner.RetryQueue || strings.HasPrefix(queue, owner.RetryQueue+".") {
			return fmt.Errorf("the queue name %q collides with the parking or retry queues of subscription %q", queue, owner.Queue)
		}
	}
	return nil
}
