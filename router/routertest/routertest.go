// Package routertest delivers one message to a handler, through a real router,
// and reports its fate. It needs no broker, and retries take no real time.
package routertest

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/router"
)

// Fate is how a delivery ended.
type Fate string

// The fates.
const (
	Handled Fate = "handled"
	Parked  Fate = "parked"
)

// Result is the story of one message.
type Result struct {
	Fate     Fate
	Attempts int
	// Errors has the error of each failed attempt, and Waits the wait before each retry.
	Errors []error
	Waits  []time.Duration
	// Outputs holds what was published, by topic.
	Outputs map[string][]*message.Message
	// Letter is set if the message was parked.
	Letter *deadletter.Letter
}

// Deliver runs a handler, as [router.Router.Handle] would, until msg is handled
// or parked. The route's Topic is optional; its Broker, Outputs and Limits are ignored.
//
// It runs in a testing/synctest bubble of its own, so the handler sees a fake
// clock, and goroutines that it starts must end. Call it from outside any bubble.
func Deliver(t *testing.T, route router.Route, handler func(*message.Message) error, msg *message.Message) Result {
	t.Helper()
	return deliver(t, route, msg, func(r *router.Router, route router.Route) error { return r.Handle(route, handler) })
}

// DeliverPiped is Deliver for a handler of [router.Router.Pipe].
func DeliverPiped(t *testing.T, route router.Route, outputTopic string, handler message.HandlerFunc, msg *message.Message) Result {
	t.Helper()
	return deliver(t, route, msg, func(r *router.Router, route router.Route) error { return r.Pipe(route, outputTopic, handler) })
}

func deliver(t *testing.T, route router.Route, msg *message.Message, add func(*router.Router, router.Route) error) Result {
	t.Helper()
	record := &recorder{result: Result{Fate: Handled, Outputs: map[string][]*message.Message{}}}
	if route.Topic == "" {
		route.Topic = "test"
	}
	route.Broker, route.Outputs, route.Limits = nil, record, brokers.Limits{}

	synctest.Test(t, func(t *testing.T) {
		must := func(err error) {
			if err != nil {
				t.Fatalf("routertest: %v", err)
			}
		}
		broker := memory.New()
		defer broker.Close()
		r, err := router.New(broker, router.Config{OnRetry: record.retried, OnPark: record.parked, Logger: slog.New(slog.DiscardHandler)})
		must(err)
		must(add(r, route))

		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		stopped := make(chan error, 1)
		go func() { stopped <- r.Run(ctx) }()
		select {
		case <-r.Running():
		case err := <-stopped:
			must(err)
		}
		must(broker.Publish(route.Topic, msg.Copy()))
		must(memory.WaitIdle(ctx, broker))
		stop()
		must(<-stopped)
	})

	result := record.result
	if result.Attempts = len(result.Errors); result.Fate == Handled {
		result.Attempts++
	}
	return result
}

type recorder struct {
	mu     sync.Mutex
	result Result
}

func (r *recorder) retried(_ context.Context, letter deadletter.Letter, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.result.Errors = append(r.result.Errors, err)
	r.result.Waits = append(r.result.Waits, letter.RetryAt.Sub(letter.LastFailedAt))
}

func (r *recorder) parked(_ context.Context, letter deadletter.Letter, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.result.Errors = append(r.result.Errors, err)
	r.result.Fate, r.result.Letter = Parked, &letter
}

func (r *recorder) Publish(topic string, messages ...*message.Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, msg := range messages {
		// The message's channels and context belong to the bubble, and cannot be used outside it.
		r.result.Outputs[topic] = append(r.result.Outputs[topic], &message.Message{UUID: msg.UUID, Metadata: msg.Metadata, Payload: msg.Payload})
	}
	return nil
}

func (*recorder) Close() error { return nil }
