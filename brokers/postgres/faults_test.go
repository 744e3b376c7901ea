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
	slow, quick := rig.Open(t, url+"&application_name=slow"), rig.Open(t, url)
	rig.Must(t, slow.Declare(t.Context(), orders))
	release := holdUp(t, url, "slow", "AFTER INSERT ON tailrace_journal")
	journal := func(broker *brokers.Broker) driver.Journal { return broker.Driver().(driver.Journal) }

	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	records := make(chan string, 2)
	running.Go(func() { _ = journal(quick).Tail(ctx, orders, func(record []byte) { records <- string(record) }) })
	running.Go(func() { _ = journal(slow).Append(ctx, orders, []byte("slow")) })
	awaitHeldUp(t, url, 1)
	running.Go(func() { _ = journal(quick).Append(ctx, orders, []byte("quick")) })
	awaitHeldUp(t, url, 2)
	release()
	for _, want := range []string{"slow", "quick"} {
		rig.Equal(t, "record", rig.Receive(t, want, records), want)
	}
}

// A statement knows only the leases that existed when it began, and must not take a newer one for a dead one.
func TestASlowClaimTakesNothingFromANewConsumer(t *testing.T) {
	t.Parallel()
	parked := brokers.Subscription{Queue: "orders.dlq"}
	firstOf := func(ctx context.Context, broker *brokers.Broker) (string, error) {
		stream, err := broker.Driver().Consume(ctx, parked, 1)
		if err != nil {
			return "", err
		}
		delivery, err := stream.Next(ctx)
		return delivery.Message.ID, err
	}
	for name, take := range map[string]func(context.Context, *brokers.Broker) (string, error){
		"consumer": firstOf,
		"scan": func(ctx context.Context, broker *brokers.Broker) (first string, _ error) {
			enough := errors.New("enough")
			err := broker.Driver().Scan(ctx, parked.Queue, driver.Take, func(page []deadletter.Envelope) ([]int, error) {
				first = page[0].ID
				return nil, enough
			})
			if errors.Is(err, enough) {
				err = nil
			}
			return first, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := postgrestest.URL(t)
			slow, quick := rig.Open(t, url+"&application_name=slow"), rig.Open(t, url)
			rig.Park(t, quick, "orders", deadletter.Envelope{ID: "first"}, deadletter.Envelope{ID: "second"})
			release := holdUp(t, url, "slow", "BEFORE UPDATE ON tailrace_messages")
			taken := make(chan string, 1)
			go func() {
				id, err := take(t.Context(), slow)
				taken <- fmt.Sprint(id, " ", err)
			}()
			awaitHeldUp(t, url, 1)
			id, err := firstOf(t.Context(), quick)
			rig.Must(t, err)
			rig.Equal(t, "the new consumer's", id, "first")
			release()
			rig.Equal(t, "the slow one's", rig.Receive(t, "the slow one", taken), "second <nil>")
		})
	}
}

// holdUp stops an application's statements at a trigger's event, until release.
func holdUp(t *testing.T, url, application, event string) (release func()) {
	t.Helper()
	postgrestest.Exec(t, url, `CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
		CREATE TRIGGER hold_up `+event+` WHEN (current_setting('application_name') = '`+application+`') EXECUTE FUNCTION hold_up()`)
	tx, err := postgrestest.DB(t, url).BeginTx(t.Context(), nil)
	rig.Must(t, err)
	_, err = tx.ExecContext(t.Context(), `SELECT pg_advisory_xact_lock(1)`)
	rig.Must(t, err)
	return func() { rig.Must(t, tx.Rollback()) }
}

// awaitHeldUp waits until so many statements wait for a lock.
func awaitHeldUp(t *testing.T, url string, statements int) {
	t.Helper()
	rig.Poll(t, "statements to be held up", func() bool {
		return ask[int](t, url, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) >= statements
	})
}

func TestRemovedMessagesAreVacuumed(t *testing.T) {
	t.Parallel()
	const letters = 50_000
	url := postgrestest.URL(t)
	broker := rig.Open(t, url)
	rig.Must(t, broker.Declare(t.Context(), orders))
	// The broker's vacuum gives way to an autovacuum that is running.
	postgrestest.Exec(t, url, fmt.Sprintf(`ALTER TABLE tailrace_messages SET (autovacuum_enabled = off);
		WITH m AS (INSERT INTO tailrace_messages (queue, due_at, size) SELECT 'orders.dlq', 0, 2 FROM generate_series(1, %d) RETURNING id)
		INSERT INTO tailrace_bodies SELECT id, '{}' FROM m`, letters))
	rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, sqlqueuetest.TakeAll))
	rig.Equal(t, "bodies", ask[int](t, url, `SELECT count(*) FROM tailrace_bodies`), 0)
	rig.Poll(t, "a vacuum", func() bool {
		return ask[bool](t, url, `SELECT vacuum_count > 0 FROM pg_stat_user_tables WHERE relname = 'tailrace_messages'`)
	})
}
