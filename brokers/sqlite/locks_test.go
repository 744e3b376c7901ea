package sqlite_test

import (
	"context"
	sqldriver "database/sql/driver"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	modernc "modernc.org/sqlite"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue/sqlqueuetest"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// lock takes the write lock as another program would.
func lock(t *testing.T, path string) (release func()) {
	t.Helper()
	tx, err := openSQL(t, path).BeginTx(t.Context(), nil)
	rig.Must(t, err)
	_, err = tx.ExecContext(t.Context(), `UPDATE tailrace_schema SET version = version`)
	rig.Must(t, err)
	return func() { _ = tx.Rollback() }
}

func holdLock(t *testing.T, path string, duration time.Duration) (released <-chan struct{}) {
	t.Helper()
	release, done := lock(t, path), make(chan struct{})
	time.AfterFunc(duration, func() {
		release()
		close(done)
	})
	return done
}

func TestInterruptedScanWaitsForTheLockToRemove(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	broker := open(t, path)
	rig.Park(t, broker, "orders", deadletter.Envelope{ID: "taken"}, deadletter.Envelope{ID: "left"})
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	err := broker.Driver().Scan(ctx, "orders.dlq", driver.Take, func([]deadletter.Envelope) ([]int, error) {
		holdLock(t, path, 5*time.Second)
		interrupt()
		return []int{0}, ctx.Err()
	})
	rig.Equal(t, "error", err.Error(), context.Canceled.Error())
	rig.Equal(t, "letter", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "left")
}

// While one program has the lock nobody can renew a lease, so that time must not count against any.
func TestLongLockCostsNoLease(t *testing.T) {
	t.Parallel()
	path, sub := tempPath(t), brokers.Subscription{Topic: "orders", Queue: "orders"}
	const consumers = 3
	for range consumers {
		broker := open(t, path)
		rig.Must(t, broker.Declare(t.Context(), sub))
		rig.Publish(t, broker, "orders", "m")
		stream, err := broker.Driver().Consume(t.Context(), sub, 1)
		rig.Must(t, err)
		_, err = stream.Next(t.Context())
		rig.Must(t, err)
	}
	rig.Receive(t, "the lock", holdLock(t, path, 11*time.Second))
	db := openSQL(t, path)
	rig.Poll(t, "the leases to be renewed or taken", func() bool {
		var expired int
		rig.Must(t, db.QueryRowContext(t.Context(), `SELECT count(*) FROM tailrace_leases WHERE expires_at < $1`, time.Now().UnixMilli()).Scan(&expired))
		return expired == 0
	})
	var leases int
	rig.Must(t, db.QueryRowContext(t.Context(), `SELECT count(*) FROM tailrace_leases`).Scan(&leases))
	rig.Equal(t, "leases", leases, consumers)
}

// The line of transactions is far longer than a lease, though each is short.
func TestQueuedTransactionsDelayNoRenewal(t *testing.T) {
	t.Parallel()
	const handlers, each = 64, 250 * time.Millisecond
	path := tempPath(t)
	broker, db := open(t, path), openSQL(t, path)
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	store, err := middleware.SQLiteOnceStore(t.Context(), db)
	rig.Must(t, err)
	once, err := middleware.Once(middleware.OnceConfig{Store: store, InTx: true})
	rig.Must(t, err)
	rig.Publish(t, broker, "orders", rig.IDs("m", handlers)...)

	var firstExpiry, handled, handledAtRenewal atomic.Int64
	route := router.Route{Topic: "orders", Concurrency: handlers, Middleware: []message.HandlerMiddleware{once}}
	s := rig.Start(t, broker, route, func(msg *message.Message) error {
		var expiry int64
		err := middleware.TxFrom(msg.Context()).QueryRowContext(msg.Context(), `SELECT expires_at FROM tailrace_leases`).Scan(&expiry)
		firstExpiry.CompareAndSwap(0, expiry)
		if handled.Add(1); expiry == firstExpiry.Load() {
			handledAtRenewal.Store(handled.Load())
			time.Sleep(each)
		}
		return err
	})
	s.AwaitHandled(handlers)
	if n := handledAtRenewal.Load(); n > handlers/2 {
		t.Errorf("the lease was not renewed during %d transactions of %v", n, each)
	}
}

func TestANewcomerLetsALateHolderRenew(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		broker := open(t, path)
		rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
		execute(t, path, `INSERT INTO tailrace_leases (queue, expires_at) VALUES ('orders', 0)`)
		soon, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err := broker.Driver().Consume(soon, sqlqueuetest.Orders, 1)
		rig.ErrorHas(t, err, context.DeadlineExceeded.Error())
		rig.Equal(t, "late leases", count(t, path, "tailrace_leases WHERE expires_at = 0"), 1)
	})
}

// Counting a deep queue takes long, so it and the writing must not wait for each other.
func TestCountingHasItsOwnConnection(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	broker := open(t, path)
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	rig.Publish(t, broker, "orders", "lent", "ready")
	stream, err := broker.Driver().Consume(t.Context(), sqlqueuetest.Orders, 1)
	rig.Must(t, err)
	delivery, err := stream.Next(t.Context())
	rig.Must(t, err)
	defer lock(t, path)()
	stream.Ack(delivery.Tag)
	stats, err := broker.Stats(t.Context(), sqlqueuetest.Orders)
	rig.Must(t, err)
	rig.Equal(t, "stats", stats, brokers.Stats{Ready: 1})
}

func init() {
	modernc.MustRegisterScalarFunction("dawdle", 0, func(*modernc.FunctionContext, []sqldriver.Value) (sqldriver.Value, error) {
		time.Sleep(3 * time.Second)
		return true, nil
	})
}

// A lease runs out during a publish, and the claim at the end of that commit notes whether it is still there.
func TestOwnSlowCommitCostsOthersNoLease(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	broker := open(t, path)
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	execute(t, path, `CREATE TABLE survivors (id);
		CREATE TRIGGER slow AFTER INSERT ON tailrace_bodies BEGIN
			INSERT INTO tailrace_leases (queue, expires_at) VALUES ('other', unixepoch('subsec') * 1000 + 2000);
			SELECT dawdle();
		END;
		CREATE TRIGGER note AFTER UPDATE ON tailrace_messages BEGIN INSERT INTO survivors SELECT id FROM tailrace_leases WHERE queue = 'other'; END`)
	_, err := broker.Driver().Consume(t.Context(), sqlqueuetest.Orders, 1)
	rig.Must(t, err)
	rig.Publish(t, broker, "orders", "m")
	rig.Equal(t, "survivors", count(t, path, "survivors"), 1)
}
