package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
	"github.com/tailrace-go/tailrace/internal/sqlqueue/sqlqueuetest"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var orders = sqlqueuetest.Orders

func TestRetriesIgnoreTheTimeZone(t *testing.T) {
	t.Parallel()
	const wait = time.Second
	url := postgrestest.URL(t)
	for _, zones := range [][2]string{{"Asia/Bangkok", "America/Phoenix"}, {"America/Phoenix", "Asia/Bangkok"}} {
		route := router.Route{Topic: rig.Topic(), Retry: middleware.RetryPolicy{MaxAttempts: 2, Waits: []time.Duration{wait}, NoJitter: true}}
		s := rig.Start(t, rig.Open(t, url+"&timezone="+zones[0]), route, rig.Fail(errors.New("down")))
		rig.Publish(t, rig.Open(t, url+"&timezone="+zones[1]), route.Topic, "m")
		calls := s.AwaitParked(1).Calls
		if waited := calls[1].At.Sub(calls[0].At); waited < wait {
			t.Errorf("the retry came after %v", waited)
		}
	}
}

// The server's defaults are the application's business, and must change nothing for the queues.
func TestSessionDefaultsChangeNothing(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	broker := rig.Open(t, url+"&synchronous_commit=off&default_transaction_isolation=serializable")
	rig.Must(t, broker.Declare(t.Context(), orders))
	postgrestest.Exec(t, url, `ALTER TABLE tailrace_bodies
		ADD settings text DEFAULT current_setting('synchronous_commit') || ', ' || current_setting('transaction_isolation')`)
	rig.Publish(t, broker, "orders", "m")
	rig.Equal(t, "settings", ask[string](t, url, `SELECT settings FROM tailrace_bodies`), "on, read committed")
}

func TestPublishingNotifies(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	s, publisher := rig.Start(t, rig.Open(t, url), router.Route{Topic: "orders"}, rig.Succeed), rig.Open(t, url)
	// Polling alone would take two seconds for each, and outlast the patience.
	deadline := time.Now().Add(rig.Patience)
	for i, id := range rig.IDs("m", 100) {
		rig.Publish(t, publisher, "orders", id)
		s.AwaitFor(time.Until(deadline), id, func(r rig.Record) bool { return len(r.Handled) > i })
	}
}

func TestPollingFindsWhatNobodyAnnounced(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	s := rig.Start(t, rig.Open(t, url), router.Route{Topic: "orders"}, rig.Succeed)
	for i := range 2 { // The first may be found by the look that a start-up takes.
		postgrestest.Exec(t, url, `WITH m AS (INSERT INTO tailrace_messages (queue, due_at, size) VALUES ('orders', 1, 2) RETURNING id)
			INSERT INTO tailrace_bodies SELECT id, '{}' FROM m`)
		s.AwaitHandled(i + 1)
	}
}

func TestHalfOpenConnections(t *testing.T) {
	t.Parallel()
	proxy, url := postgrestest.Proxy(t, postgrestest.URL(t))
	broker := rig.Open(t, url)
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	rig.Publish(t, broker, "orders", "before")
	s.AwaitHandled(1)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})

	proxy.Stall()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := broker.Stats(ctx, orders)
	for _, err := range []error{err, broker.Send(ctx, "orders", deadletter.Envelope{ID: "given up"})} {
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the deadline", err)
		}
	}
	rig.Poll(t, "publishing to recover", func() bool { return broker.Publish("orders", message.NewMessage("after", nil)) == nil })
	s.Await("consuming to recover", func(r rig.Record) bool { return r.Attempts("after") != nil })
}

// Servers, poolers and firewalls all end idle connections.
func TestAConnectionThatEndedWhileIdleFailsNoCall(t *testing.T) {
	t.Parallel()
	proxy, url := postgrestest.Proxy(t, postgrestest.URL(t))
	broker := rig.Open(t, url)
	rig.Must(t, broker.Declare(t.Context(), orders))
	rig.Publish(t, broker, "orders", "before")
	proxy.Cut()
	time.Sleep(sqlqueue.TrustedIdle + time.Second)
	rig.Publish(t, broker, "orders", "after")
	stats, err := broker.Stats(t.Context(), orders)
	rig.Must(t, err)
	rig.Equal(t, "stats", stats, brokers.Stats{Ready: 2})
}

func TestScanRemovesAcrossALostConnection(t *testing.T) {
	t.Parallel()
	proxy, url := postgrestest.Proxy(t, postgrestest.URL(t))
	broker := rig.Open(t, url)
	rig.Park(t, broker, "orders", deadletter.Envelope{ID: "taken"}, deadletter.Envelope{ID: "left"})
	err := broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func([]deadletter.Envelope) ([]int, error) {
		proxy.Cut()
		return []int{0}, nil
	})
	t.Log("it may say that it lost its hold:", err)
	rig.Equal(t, "letter", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "left")
}

func TestJournalHasOneOrderWhenACommitIsSlow(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	slow, quick := rig.Open(t, url), rig.Open(t, url)
	rig.Must(t, slow.Declare(t.Context(), orders))
	postgrestest.Exec(t, url, `CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3); RETURN NULL; END';
		CREATE TRIGGER dawdle AFTER INSERT ON tailrace_journal FOR EACH ROW WHEN (NEW.record = 'slow') EXECUTE FUNCTION dawdle()`)
	journal := func(broker *brokers.Broker) driver.Journal { return broker.Driver().(driver.Journal) }

	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	records := make(chan string, 2)
	running.Go(func() { _ = journal(quick).Tail(ctx, orders, func(record []byte) { records <- string(record) }) })
	running.Go(func() { _ = journal(slow).Append(ctx, orders, []byte("slow")) })
	rig.Poll(t, "the slow record to have its id", func() bool { return ask[bool](t, url, `SELECT is_called FROM tailrace_journal_id_seq`) })
	rig.Must(t, journal(quick).Append(ctx, orders, []byte("quick")))
	for _, want := range []string{"slow", "quick"} {
		rig.Equal(t, "record", rig.Receive(t, want, records), want)
	}
}

func TestRemovedMessagesAreVacuumed(t *testing.T) {
	t.Parallel()
	const letters = 50_000
	url := postgrestest.URL(t)
	broker := rig.Open(t, url)
	rig.Must(t, broker.Declare(t.Context(), orders))
	postgrestest.Exec(t, url, fmt.Sprintf(`
		WITH m AS (INSERT INTO tailrace_messages (queue, due_at, size) SELECT 'orders.dlq', 0, 2 FROM generate_series(1, %d) RETURNING id)
		INSERT INTO tailrace_bodies SELECT id, '{}' FROM m`, letters))
	rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, sqlqueuetest.TakeAll))
	rig.Equal(t, "bodies", ask[int](t, url, `SELECT count(*) FROM tailrace_bodies`), 0)
	rig.Poll(t, "a vacuum", func() bool {
		return ask[bool](t, url, `SELECT vacuum_count > 0 FROM pg_stat_user_tables WHERE relname = 'tailrace_messages'`)
	})
}
