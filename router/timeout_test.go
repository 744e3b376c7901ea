package router_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func TestAHandlerThatDoesNotReturnIsLeftBehind(t *testing.T) {
	const timeout, abandonedAt = 10 * time.Second, 11 * time.Second
	sleep := func(d time.Duration) func() { return func() { time.Sleep(d) } }
	for name, c := range map[string]struct {
		stray    func()
		ordered  bool
		attempts int
		took     time.Duration
		text     string
	}{
		"deaf":                        {stray: sleep(time.Minute), attempts: 2, took: 2*abandonedAt + time.Second, text: "abandoned"},
		"deaf, in place":              {stray: sleep(time.Minute), ordered: true, attempts: 2, took: 2*abandonedAt + time.Second, text: "abandoned"},
		"back just as it is given up": {stray: sleep(abandonedAt), attempts: 2, took: 2*abandonedAt + time.Second},
		"Goexit":                      {stray: runtime.Goexit, attempts: 1, text: "Goexit"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				broker, began := newBroker(t), time.Now()
				route := router.Route{
					Topic: "t", Concurrency: 1, Ordered: c.ordered, Timeout: timeout, Retry: middleware.RetryPolicy{MaxAttempts: 2, NoJitter: true},
				}
				service := rig.Start(t, broker, route, func(msg *message.Message) error {
					if msg.UUID == "next" {
						return nil
					}
					c.stray()
					return errDown
				})
				rig.Publish(t, broker, "t", "stray", "next")
				rig.Must(t, memory.WaitIdle(t.Context(), broker))
				rig.Equal(t, "time", time.Since(began), c.took)
				time.Sleep(time.Hour) // What was left behind ends meanwhile, and must change nothing.

				record, letter := service.Stop(), rig.OnlyLetter(t, broker, "t.dlq")
				rig.Equal(t, "handled", record.Handled, []string{"next"})
				rig.Equal(t, "calls and attempts", [2]int{len(record.Attempts("stray")), int(letter.Attempts)}, [2]int{c.attempts, c.attempts})
				rig.ErrorHas(t, errors.New(letter.Error.Message), c.text)
			})
		})
	}
}

func TestAnAbandonedHandlerCannotEmit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, refusal := newBroker(t), make(chan error)
		rig.Start(t, broker, router.Route{Topic: "t", Timeout: time.Millisecond, Retry: middleware.RetryPolicy{MaxAttempts: 1}}, func(msg *message.Message) error {
			time.Sleep(2 * time.Second)
			refusal <- middleware.Emit(msg.Context(), "out", msg)
			return nil
		})
		rig.Publish(t, broker, "t", "m")
		rig.ErrorHas(t, <-refusal, "the attempt is over")
	})
}

func TestAHandlersContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, contexts := newBroker(t), make(chan context.Context, 2)
		rig.Start(t, broker, router.Route{Topic: "t", Name: "charge", Timeout: time.Second}, func(msg *message.Message) error {
			ctx := msg.Context()
			if msg.UUID == "waits" {
				began := time.Now()
				derived, cancel := context.WithCancel(ctx)
				defer cancel()
				<-derived.Done()
				deadline, _ := ctx.Deadline()
				rig.Equal(t, "deadline and end", []time.Duration{deadline.Sub(began), time.Since(began)}, []time.Duration{time.Second, time.Second})
				rig.Equal(t, "it timed out", errors.Is(context.Cause(derived), context.DeadlineExceeded), true)
			}
			contexts <- ctx
			return nil
		})
		rig.Publish(t, broker, "t", "returns", "waits")
		for _, id := range []string{"returns", "waits"} {
			ctx := <-contexts
			synctest.Wait()
			envelope, _ := brokers.EnvelopeFrom(ctx)
			rig.Equal(t, "after its attempt", []any{ctx.Err() != nil, envelope.ID, message.HandlerNameFromCtx(ctx), message.SubscribeTopicFromCtx(ctx)},
				[]any{true, id, "charge", "t"})
		}
	})
}
