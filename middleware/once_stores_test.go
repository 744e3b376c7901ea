package middleware_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/brokers/redis"
	_ "github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/internal/child"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

var errUnavailable = errors.New("the dependency is down")

// storeSpec is where a store is, for this process or another.
type storeSpec struct {
	URL  string
	InTx bool
}

func sqliteURL(t *testing.T) string {
	t.Helper()
	return "sqlite:" + filepath.Join(t.TempDir(), "shop.db")
}

// connect also returns the database of a SQL store. SQLite's has no busy timeout, as is the driver's default.
func (s storeSpec) connect() (store middleware.OnceStore, db *sql.DB, closeIt func() error, err error) {
	ctx := context.Background()
	switch scheme, path, _ := strings.Cut(s.URL, ":"); scheme {
	case "memory":
		return middleware.MemoryOnceStore(0), nil, func() error { return nil }, nil
	case "redis":
		broker, err := brokers.Open(ctx, s.URL)
		if err != nil {
			return nil, nil, nil, err
		}
		store, err = redis.OnceStore(broker)
		return store, nil, broker.Close, err
	case "sqlite":
		db, _ = sql.Open("sqlite", path)
		store, err = middleware.SQLiteOnceStore(ctx, db)
	default:
		db, _ = sql.Open("pgx", s.URL)
		db.SetMaxOpenConns(4)
		store, err = middleware.PostgresOnceStore(ctx, db)
	}
	return store, db, db.Close, err
}

// onceEnv is one case's store, with routes on a broker in memory.
type onceEnv struct {
	storeSpec
	store  middleware.OnceStore
	db     *sql.DB
	broker *brokers.Broker
}

func openEnv(t *testing.T, spec storeSpec) *onceEnv {
	t.Helper()
	store, db, closeIt, err := spec.connect()
	rig.Must(t, err)
	e := &onceEnv{spec, store, db, memory.New()}
	t.Cleanup(func() { rig.Must(t, errors.Join(e.broker.Close(), closeIt())) })
	return e
}

func (e *onceEnv) route(t *testing.T, config middleware.OnceConfig) router.Route {
	t.Helper()
	config.Store, config.InTx = e.store, e.InTx
	once, err := middleware.Once(config)
	rig.Must(t, err)
	return router.Route{Topic: "orders", Retry: rig.Quick, Middleware: []message.HandlerMiddleware{once}}
}

// deliver publishes, and waits until every message is handled, skipped or parked.
func (e *onceEnv) deliver(t *testing.T, ids ...string) {
	t.Helper()
	rig.Publish(t, e.broker, "orders", ids...)
	e.settle(t)
}

func (e *onceEnv) settle(t *testing.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	rig.Must(t, memory.WaitIdle(ctx, e.broker))
}

func counting(calls *atomic.Int32) func(*message.Message) error {
	return func(*message.Message) error {
		calls.Add(1)
		return nil
	}
}

var onceCases = map[string]func(*testing.T, *onceEnv){
	"EachSubscriptionHandlesAnIDOnce": func(t *testing.T, e *onceEnv) {
		var billing, shipping atomic.Int32
		route := e.route(t, middleware.OnceConfig{})
		for group, calls := range map[string]*atomic.Int32{"billing": &billing, "shipping": &shipping} {
			route.Group = group
			rig.Start(t, e.broker, route, counting(calls))
		}
		long := strings.Repeat("x", 100_000)
		ids := []string{"a", "A", "a ", "nul\x00", "nul\x00\x00", "\xff", "\xfe", "'; --", long, long + "y"}
		e.deliver(t, ids...)
		e.deliver(t, ids...)
		rig.Equal(t, "calls", [2]int32{billing.Load(), shipping.Load()}, [2]int32{10, 10})
	},

	"MessagesWithoutAnIDAreAllHandled": func(t *testing.T, e *onceEnv) {
		var calls atomic.Int32
		rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), func(msg *message.Message) error {
			rig.Equal(t, "there is a transaction", middleware.TxFrom(msg.Context()) != nil, e.InTx)
			return counting(&calls)(msg)
		})
		e.deliver(t, "", "", "")
		rig.Equal(t, "calls", calls.Load(), 3)
	},

	"OnlyASuccessMarks": func(t *testing.T, e *onceEnv) {
		testOver := t.Context().Done()
		failures := map[string]func(*message.Message) error{
			"error":     rig.Fail(errUnavailable),
			"permanent": rig.Fail(middleware.Permanent(errUnavailable)),
			"panic":     func(*message.Message) error { panic("boom") },
			"outer":     rig.Succeed,
			"nack": func(msg *message.Message) error {
				msg.Nack()
				return nil
			},
			"output": func(msg *message.Message) error {
				return middleware.Emit(msg.Context(), "nowhere", message.NewMessage("out", nil))
			},
			"timeout": func(msg *message.Message) error {
				<-msg.Context().Done()
				return msg.Context().Err()
			},
			"abandoned": func(*message.Message) error {
				<-testOver
				return nil
			},
		}
		failing := e.route(t, middleware.OnceConfig{})
		failing.Retry.MaxAttempts, failing.Timeout = 1, 2*time.Second
		failing.Middleware = append([]message.HandlerMiddleware{func(h message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				outputs, err := h(msg)
				if msg.UUID == "outer" {
					err = errUnavailable
				}
				return outputs, err
			}
		}}, failing.Middleware...)
		s := rig.Start(t, e.broker, failing, func(msg *message.Message) error { return failures[msg.UUID](msg) })
		for id := range failures {
			e.deliver(t, id)
		}
		rig.Equal(t, "parked", len(s.Stop().Parked), len(failures))

		var calls atomic.Int32
		rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), counting(&calls))
		_, err := triage.Replay(t.Context(), e.broker, "orders.dlq", triage.ReplayOptions{Filter: triage.Filter{IDs: slices.Collect(maps.Keys(failures))}})
		rig.Must(t, err)
		e.settle(t)
		rig.Equal(t, "calls after the replay", int(calls.Load()), len(failures))
	},

	"ConcurrentDeliveriesTakeTurnsAndSpendNoAttempt": func(t *testing.T, e *onceEnv) {
		const copies = 3
		var calls, running atomic.Int32
		proceed, route := make(chan struct{}), e.route(t, middleware.OnceConfig{})
		route.Retry.MaxAttempts = 1
		s := rig.Start(t, e.broker, route, func(*message.Message) error {
			defer running.Add(-1)
			rig.Equal(t, "handlers at once", running.Add(1), 1)
			if <-proceed; calls.Add(1) == 1 {
				return errUnavailable
			}
			return nil
		})
		rig.Publish(t, e.broker, "orders", "m", "m", "m")
		s.AwaitCalls(copies)
		close(proceed)
		e.settle(t)
		rig.Equal(t, "calls: a failure and a success", calls.Load(), 2)
		rig.Equal(t, "the letter's error", rig.OnlyLetter(t, e.broker, "orders.dlq").Error.Message, errUnavailable.Error())
	},

	"MarksExpire": func(t *testing.T, e *onceEnv) {
		var calls atomic.Int32
		rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{Retention: 200 * time.Millisecond}), counting(&calls))
		rig.Poll(t, "a second call", func() bool {
			e.deliver(t, "m")
			return calls.Load() == 2
		})
	},

	"ClaimsHaveOneHolder": func(t *testing.T, e *onceEnv) {
		ctx := t.Context()
		claim := func(holder string, lease time.Duration) string {
			claimed, handled, err := e.store.Claim(ctx, "a:b", "c", holder, lease)
			rig.Must(t, err)
			return map[[2]bool]string{{true, false}: "claimed", {false, true}: "handled", {false, false}: "taken"}[[2]bool{claimed, handled}]
		}
		rig.Must(t, e.store.Mark(ctx, "a", "b:c", time.Hour))
		rig.Equal(t, "the first", claim("one", time.Hour), "claimed")
		rig.Must(t, e.store.Release(ctx, "a:b", "c", "two"))
		rig.Equal(t, "another holder", claim("two", time.Hour), "taken")
		rig.Equal(t, "a renewal", claim("one", time.Millisecond), "claimed")
		rig.Poll(t, "the claim to expire", func() bool { return claim("two", time.Hour) == "claimed" })
		rig.Must(t, e.store.Release(ctx, "a:b", "c", "two"))
		rig.Equal(t, "after a release", claim("three", time.Hour), "claimed")
		rig.Must(t, e.store.Mark(ctx, "a:b", "c", time.Hour))
		rig.Must(t, e.store.Release(ctx, "a:b", "c", "three"))
		rig.Equal(t, "after a mark", claim("three", time.Hour), "handled")
	},

	"AKilledHolderBlocksNothingForGood": func(t *testing.T, e *onceEnv) {
		if e.URL == "memory:" {
			t.Skip("the store ends with its process")
		}
		handling := make(chan string, 1)
		victim := child.Start(t, e.storeSpec, func(line string) { handling <- line })
		rig.Receive(t, "the victim's call", handling)
		var killed atomic.Bool
		var calls atomic.Int32
		route := e.route(t, middleware.OnceConfig{})
		route.Retry.MaxAttempts = 1
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			rig.Equal(t, "the holder is dead", killed.Load(), true)
			return counting(&calls)(msg)
		})
		rig.Publish(t, e.broker, "orders", "m")
		if s.AwaitCalls(1); !e.InTx {
			s.AwaitCalls(2) // It was put off.
		}
		killed.Store(true)
		victim.Kill()
		e.settle(t)
		rig.Equal(t, "calls and letters", [2]int{int(calls.Load()), len(s.Stop().Parked)}, [2]int{1, 0})
	},
}

func hangUnderOnce(spec storeSpec) error {
	store, _, _, err := spec.connect()
	if err != nil {
		return err
	}
	once, err := middleware.Once(middleware.OnceConfig{Store: store, InTx: spec.InTx})
	retry, retryErr := middleware.Retry(middleware.RetryConfig{})
	broker := memory.New()
	messages, subscribeErr := broker.Subscribe(context.Background(), "orders")
	if err := errors.Join(err, retryErr, subscribeErr, broker.Publish("orders", message.NewMessage("m", nil))); err != nil {
		return err
	}
	_, err = retry(once(func(*message.Message) ([]*message.Message, error) {
		fmt.Println("handling")
		time.Sleep(time.Hour)
		return nil, nil
	}))(<-messages)
	return err
}

func TestOnceOnEveryStore(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		url  func(*testing.T) string
		inTx bool
	}{
		"Memory":         {url: func(*testing.T) string { return "memory:" }},
		"SQLite":         {url: sqliteURL},
		"SQLiteInTx":     {sqliteURL, true},
		"PostgreSQL":     {url: postgrestest.URL},
		"PostgreSQLInTx": {postgrestest.URL, true},
		"Redis":          {url: redistest.URL},
	} {
		for caseName, run := range onceCases {
			t.Run(name+"/"+caseName, func(t *testing.T) {
				t.Parallel()
				run(t, openEnv(t, storeSpec{c.url(t), c.inTx}))
			})
		}
	}
}

func eachDatabase(t *testing.T, run func(t *testing.T, url string)) {
	t.Helper()
	for name, url := range map[string]func(*testing.T) string{"SQLite": sqliteURL, "PostgreSQL": postgrestest.URL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, url(t))
		})
	}
}

func (e *onceEnv) count(t *testing.T, table string) (rows int) {
	t.Helper()
	rig.Must(t, e.db.QueryRowContext(t.Context(), `SELECT count(*) FROM `+table).Scan(&rows))
	return rows
}

func TestReplicasCreateTheOnceTableTogether(t *testing.T) {
	t.Parallel()
	eachDatabase(t, func(t *testing.T, url string) {
		var replicas sync.WaitGroup
		for range 6 {
			replicas.Go(func() {
				_, _, closeIt, err := storeSpec{URL: url}.connect()
				if err := errors.Join(err, closeIt()); err != nil {
					t.Error(err)
				}
			})
		}
		replicas.Wait()
	})
}

func TestOnceReadsVersion1AndDeletesExpiredRows(t *testing.T) {
	t.Parallel()
	eachDatabase(t, func(t *testing.T, url string) {
		e := openEnv(t, storeSpec{URL: url})
		_, err := e.db.ExecContext(t.Context(), `
			INSERT INTO tailrace_once_v1 (subscription, id, holder, expires) VALUES ('orders', 'old', '', 253402300799000),
				('orders', 'sha256:6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d', '', 253402300799000);
			WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2500)
			INSERT INTO tailrace_once_v1 SELECT 'gone', CAST(i AS TEXT), '', 1700000000000 FROM n`)
		rig.Must(t, err)
		var calls atomic.Int32
		rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), counting(&calls))
		for _, id := range []string{"old", "\x00", "new"} {
			e.deliver(t, id)
		}
		rig.Equal(t, "calls and rows", [2]int{int(calls.Load()), e.count(t, "tailrace_once_v1")}, [2]int{1, 3})
	})
}
