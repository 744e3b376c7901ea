package triage_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/everybroker"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

// parkCause parks n letters whose error, and the start of whose ids, is the cause.
func parkCause(t *testing.T, broker *brokers.Broker, cause string, reason deadletter.Reason, n int) {
	t.Helper()
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	parked := make([]deadletter.Envelope, n)
	for i, id := range rig.IDs(cause, n) {
		letter := failedWith(cause)
		letter.Reason, letter.Message.ID, letter.LastFailedAt = reason, id, time.Now()
		parked[i], _ = letter.Encode(1000)
	}
	rig.Park(t, broker, "orders", parked...)
}

// spied is a memory driver that counts scans, and can claim a length limit.
type spied struct {
	driver.Driver
	driver.Inspector
	limit          int
	limitUnknown   bool
	blind          bool
	scans, deepest atomic.Int64
}

func (s *spied) Queue(ctx context.Context, name string) (driver.Queue, error) {
	if s.blind {
		return driver.Queue{}, context.DeadlineExceeded
	}
	queue, err := s.Inspector.Queue(ctx, name)
	queue.Limit, queue.LimitUnknown = s.limit, s.limitUnknown
	return queue, err
}

func (s *spied) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	errs := s.Driver.Send(ctx, to, messages)
	queue, _ := s.Queue(ctx, "orders")
	s.deepest.Store(max(s.deepest.Load(), int64(queue.Depth)))
	return errs
}

func (s *spied) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	s.scans.Add(1)
	return s.Driver.Scan(ctx, queue, mode, visit)
}

func onFakeClock(t *testing.T, test func(t *testing.T, broker *brokers.Broker, spy *spied)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		d := memory.New().Driver()
		spy := &spied{Driver: d, Inspector: d.(driver.Inspector)}
		broker := brokers.New(spy)
		t.Cleanup(func() { rig.Must(t, broker.Close()) })
		test(t, broker, spy)
	})
}

func failing(prefix string) func(*message.Message) error {
	return func(msg *message.Message) error {
		if strings.HasPrefix(msg.UUID, prefix) {
			return middleware.BadPayload(brokers.ErrClosed)
		}
		return nil
	}
}

func verdicts(report triage.Report) (all []string) {
	for _, c := range report.Canaries {
		all = append(all, fmt.Sprintf("%s after %d of %d", c.Verdict, c.Sent, c.Letters))
	}
	return all
}

// The memory broker has no journal, so its routes give no receipts.
func TestCanaryWithoutReceipts(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
		parkCause(t, broker, "broken", deadletter.Exhausted, 500)
		parkCause(t, broker, "healed", deadletter.Exhausted, 500)
		rig.Start(t, broker, router.Route{Topic: "orders"}, failing("broken"))
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"failed after 4 of 500", "not_seen_again after 500 of 500"})
		rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 500)
	})
}

func TestManyBrokenCausesShareTwoPercent(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
		for i := range 500 {
			parkCause(t, broker, fmt.Sprintf("broken%c%c", 'a'+i/26, 'a'+i%26), deadletter.Exhausted, 10)
		}
		rig.Start(t, broker, router.Route{Topic: "orders"}, failing("broken"))
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
		rig.Must(t, err)
		rig.Equal(t, "replayed, left and the last verdict", []any{report.Replayed, report.Left, report.Canaries[499].Verdict}, []any{100, 4900, triage.Untried})
	})
}

func TestCanaryForATopicLooksInEveryGroupsParkingQueue(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
		parkCause(t, broker, "m", deadletter.Exhausted, 1000)
		rig.Start(t, broker, router.Route{Topic: "events", Group: "billing"}, failing("m"))
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{ToTopic: "events"})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"failed after 4 of 1000"})
	})
}

func TestAFailedLookDoesNotLiftThePace(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, spy *spied) {
		parkCause(t, broker, "m", deadletter.Exhausted, 200)
		spy.blind = true
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
		rig.ErrorHas(t, err, "cannot see the backlog")
		rig.Equal(t, "replayed", report.Replayed, 0)
	})
}

func TestABusyServiceIsNotSilent(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
		parkCause(t, broker, "m", deadletter.Exhausted, 200)
		rig.Publish(t, broker, "orders", rig.IDs("backlog", 100)...)
		rig.Start(t, broker, router.Route{Topic: "orders", Concurrency: 1, Window: router.Window{Messages: 1}}, func(*message.Message) error {
			time.Sleep(time.Second / 2)
			rig.Publish(t, broker, "orders", "live") // The backlog never drains.
			time.Sleep(time.Second / 2)
			return nil
		})
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"not_seen_again after 200 of 200"})
	})
}

func TestUntouchedDuplicatesHaveNotComeBack(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
		parkCause(t, broker, "m", deadletter.Exhausted, 150)
		parkCause(t, broker, "m", deadletter.Exhausted, 150)
		rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Filter: triage.Filter{Limit: 150}})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"not_seen_again after 150 of 150"})
	})
}

func TestReceipts(t *testing.T) {
	t.Run("one group fails a topic's wave while its retries still wait", func(t *testing.T) {
		broker := rig.Open(t, everybroker.SQLite(t))
		parkCause(t, broker, "m", deadletter.Exhausted, 200)
		rig.Start(t, broker, router.Route{Topic: "events"}, rig.Succeed)
		rig.Start(t, broker, router.Route{Topic: "events", Group: "billing"}, rig.Fail(middleware.RetryAfter(brokers.ErrClosed, time.Hour)))
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{ToTopic: "events", Settle: rig.Patience})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"failed after 4 of 200"})
	})
	t.Run("a handler that hangs is silent, though its backlog drains", func(t *testing.T) {
		broker, release := rig.Open(t, everybroker.SQLite(t)), make(chan struct{})
		defer close(release)
		parkCause(t, broker, "m", deadletter.Exhausted, 200)
		rig.Start(t, broker, router.Route{Topic: "orders"}, func(*message.Message) error { <-release; return nil })
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Patience: time.Second, Settle: rig.Patience})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"silent after 4 of 200"})
	})
	t.Run("a handler that breaks later is stopped then", func(t *testing.T) {
		broker := rig.Open(t, everybroker.SQLite(t))
		parkCause(t, broker, "m", deadletter.Exhausted, 1000)
		rig.Start(t, broker, router.Route{Topic: "orders"}, func(msg *message.Message) error {
			if msg.UUID >= "m-000028" {
				return middleware.Permanent(brokers.ErrClosed)
			}
			return nil
		})
		report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Settle: rig.Patience})
		rig.Must(t, err)
		rig.Equal(t, "verdicts", verdicts(report), []string{"failed after 60 of 1000"})
	})
}

func TestReplayStaysBelowTheTargetsLimit(t *testing.T) {
	for name, c := range map[string]struct {
		limit        int
		limitUnknown bool
		reason       deadletter.Reason
		deepest      int64
	}{
		"none":                       {0, false, deadletter.Exhausted, 300},
		"known":                      {10, false, deadletter.MaxLen, 8},
		"unknown":                    {0, true, deadletter.Exhausted, 1},
		"unknown, but it overflowed": {0, true, deadletter.MaxLen, 1},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(t *testing.T, broker *brokers.Broker, spy *spied) {
				spy.limit, spy.limitUnknown = c.limit, c.limitUnknown
				parkCause(t, broker, "m", c.reason, 300)
				s := rig.Start(t, broker, router.Route{Topic: "orders", Concurrency: 1, Window: router.Window{Messages: 1}}, func(*message.Message) error {
					time.Sleep(time.Second)
					return nil
				})
				plan, err := triage.PlanReplay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
				rig.Must(t, err)
				rig.Equal(t, "the plan warns", len(plan.Warnings) > 0, c.limitUnknown)
				rig.Replay(t, broker, "orders.dlq", c.reason, 300)
				if deepest := spy.deepest.Load(); deepest > c.deepest || deepest < c.deepest-1 {
					t.Errorf("the backlog reached %d, want %d", deepest, c.deepest)
				}
				rig.Equal(t, "handled", s.AwaitFor(time.Hour, "all", func(r rig.Record) bool { return len(r.Handled) == 300 }).Handled, rig.IDs("m", 300))
			})
		})
	}
}

func TestRate(t *testing.T) {
	for perSecond, want := range map[float64]time.Duration{0.1: 990 * time.Second, 10: 10 * time.Second} {
		onFakeClock(t, func(t *testing.T, broker *brokers.Broker, _ *spied) {
			parkCause(t, broker, "m", deadletter.Exhausted, 100)
			began := time.Now()
			report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Rate: perSecond})
			rig.Must(t, err)
			rig.Equal(t, "replayed and seconds", []any{report.Replayed, time.Since(began).Round(time.Second)}, []any{100, want})
		})
	}
}

func TestWatcherScansOnlyWhenTheOldestMayHaveChanged(t *testing.T) {
	onFakeClock(t, func(t *testing.T, broker *brokers.Broker, spy *spied) {
		watcher := triage.NewWatcher(broker)
		expect := func(depth int, oldest time.Time, scans int64) {
			t.Helper()
			spy.scans.Store(0)
			var reading triage.Reading
			for range 20 {
				var err error
				reading, err = watcher.Read(t.Context(), "orders.dlq")
				rig.Must(t, err)
				time.Sleep(15 * time.Second)
			}
			rig.Equal(t, "depth, oldest and scans", []any{reading.Depth, reading.Oldest, spy.scans.Load()}, []any{depth, oldest.UTC(), scans})
		}
		first := time.Now()
		parkCause(t, broker, "old", deadletter.Exhausted, 2)
		expect(2, first, 1)
		second := time.Now()
		parkCause(t, broker, "new", deadletter.Permanent, 1)
		expect(3, first, 0)
		rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 2)
		expect(1, second, 1)
	})
}
