package brokertest

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var waitingBlocksNobody = []testCase{
	{"WaitingBlocksNobody/LongWaitsDelayNothing", func(t *testing.T, e *env) {
		// More wait than the window holds, and for longer than the test does.
		route := e.route()
		route.Concurrency, route.Window = 1, router.Window{Messages: 8}
		route.Guard.Disabled = true // On a slow machine, so many failures in a row look like an outage.
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			switch {
			case msg.UUID[0] == 'l':
				return middleware.RetryAfter(errDown, time.Hour)
			case msg.UUID == "short" && middleware.AttemptFrom(msg.Context()).Number == 1:
				return middleware.RetryAfter(errDown, 100*time.Millisecond)
			}
			return nil
		})
		e.publish(t, append(rig.IDs("long", 50), "short", "healthy")...)
		rig.Equal(t, "handled", s.AwaitHandled(2).HandledIDs(), []string{"healthy", "short"})
		e.awaitStats(t, brokers.Stats{Waiting: 50})
	}},

	{"WaitingBlocksNobody/BurstIsSpreadAndNeverEarly", func(t *testing.T, e *env) {
		const burst, wait = 1000, 5 * time.Second
		route := e.route()
		route.Retry = middleware.RetryPolicy{MaxAttempts: 2, Initial: wait}
		route.Guard.Disabled = true // As above.
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			if middleware.AttemptFrom(msg.Context()).IsLast() {
				return nil
			}
			return errDown
		})
		e.publish(t, rig.IDs("m", burst)...)
		s.AwaitRetried(burst)
		record := s.AwaitHandled(burst)

		due, share := map[string]time.Time{}, map[time.Duration]int{}
		for _, retry := range record.Retried {
			due[retry.MessageID] = retry.RetryAt
			drawn := retry.RetryAt.Sub(retry.LastFailedAt)
			if drawn < wait*3/4 || drawn > wait*5/4 {
				t.Fatalf("a wait of %v is outside the jitter window", drawn)
			}
			share[drawn.Round(200*time.Millisecond)]++
		}
		for drawn, count := range share {
			if count > burst*3/10 {
				t.Errorf("%d of %d retries wait about %v", count, burst, drawn)
			}
		}
		for _, call := range record.Calls {
			if call.Attempt.Number == 2 && call.At.Before(due[call.ID]) {
				t.Fatalf("%s came back %v early", call.ID, due[call.ID].Sub(call.At))
			}
		}
	}},

	{"WaitingBlocksNobody/OutageSpendsFewAttempts", func(t *testing.T, e *env) {
		route := e.route()
		route.Retry = middleware.RetryPolicy{MaxAttempts: 1000, Waits: []time.Duration{100 * time.Millisecond}, NoJitter: true}
		route.Guard = router.OutageGuard{After: 400 * time.Millisecond, ProbeInterval: 50 * time.Millisecond}
		var recovered atomic.Bool
		s := rig.Start(t, e.broker, route, func(*message.Message) error {
			if recovered.Load() {
				return nil
			}
			return errDown
		})
		e.publish(t, rig.IDs("early", 10)...)
		s.AwaitLog("slowing to probes", 1)
		e.publish(t, rig.IDs("late", 5)...)
		// They get their turn, though ten retries keep coming back ahead of them.
		s.Await("the last message to be a probe", func(r rig.Record) bool { return len(r.Attempts("late-000004")) > 0 })
		rig.Equal(t, "guard", s.Router.Health().Routes[0].Guard, router.GuardProbing)
		recovered.Store(true)
		rig.Equal(t, "handled", s.AwaitHandled(15).HandledIDs(), append(rig.IDs("early", 10), rig.IDs("late", 5)...))
	}},

	{"WaitingBlocksNobody/WindowHoldsWithMixedSizes", func(t *testing.T, e *env) {
		const backlog, handled, window = 1200, 400, 128
		e.declare(t)
		messages := make([]deadletter.Envelope, backlog)
		for i := 39; i < backlog; i += 40 {
			messages[i].Payload = make([]byte, 200<<10)
		}
		rig.Must(t, e.broker.Send(t.Context(), e.topic, messages...))
		route, testOver := e.route(), t.Context().Done()
		route.Window.Bytes = 1 << 20
		var calls atomic.Int32
		rig.Start(t, e.broker, route, func(*message.Message) error {
			if calls.Add(1) > handled {
				<-testOver
			}
			return nil
		}).AwaitCalls(handled + 16)
		stats, err := e.broker.Stats(t.Context(), brokers.Subscription{Topic: e.topic, RetryWaits: rig.Quick.Ranges()})
		rig.Must(t, err)
		if unsettled := backlog - handled - stats.Ready; unsettled > window {
			t.Errorf("%d deliveries are unsettled", unsettled)
		}
	}},

	{"WaitingBlocksNobody/ConcurrencyIsReachedAndBounded", func(t *testing.T, e *env) {
		const workers = 12
		var running, most atomic.Int32
		full := make(chan struct{})
		route := e.route()
		route.Concurrency = workers
		s := rig.Start(t, e.broker, route, func(*message.Message) error {
			defer running.Add(-1)
			now := running.Add(1)
			for seen := most.Load(); now > seen; seen = most.Load() {
				if most.CompareAndSwap(seen, now) && now == workers {
					close(full)
				}
			}
			<-full
			return nil
		})
		e.publish(t, rig.IDs("m", 400)...)
		s.AwaitHandled(400)
		rig.Equal(t, "most handlers at once", most.Load(), workers)
	}},
}
