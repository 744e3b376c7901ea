package middleware_test

import (
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/postgres"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func ExampleOnce() {
	once, err := middleware.Once(middleware.OnceConfig{Store: middleware.MemoryOnceStore(0), Group: "billing"})
	if err != nil {
		panic(err)
	}
	charge := once(func(msg *message.Message) ([]*message.Message, error) {
		fmt.Println("charging", msg.UUID)
		return nil, nil
	})
	for _, id := range []string{"order-1", "order-2", "order-1"} {
		if _, err := charge(message.NewMessage(id, nil)); err != nil {
			panic(err)
		}
	}
	// Output:
	// charging order-1
	// charging order-2
}

func TestOnceCommitsWritesOutputsAndMarkTogether(t *testing.T) {
	t.Parallel()
	eachDatabase(t, func(t *testing.T, url string) {
		e := openEnv(t, storeSpec{url, true})
		_, err := e.db.ExecContext(t.Context(), `CREATE TABLE charges (id TEXT)`)
		rig.Must(t, err)
		broker, err := brokers.Open(t.Context(), url)
		rig.Must(t, err)
		t.Cleanup(func() { rig.Must(t, broker.Close()) })
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "receipts"}))
		var config middleware.OnceConfig
		if !strings.HasPrefix(url, "sqlite:") {
			config.TxOutputs = func(tx *sql.Tx) message.Publisher { return postgres.InSQLTx(broker, tx) }
		}

		s := rig.Start(t, broker, e.route(t, config), func(msg *message.Message) error {
			ctx := msg.Context()
			_, err := middleware.TxFrom(ctx).ExecContext(ctx, `INSERT INTO charges VALUES ($1)`, msg.UUID)
			err = errors.Join(err, middleware.Emit(ctx, "receipts", message.NewMessage(msg.UUID, nil)))
			if msg.UUID == "bad" || middleware.AttemptFrom(ctx).Number == 1 { // It fails after its first output is published.
				err = errors.Join(err, middleware.Emit(ctx, "nowhere", message.NewMessage(msg.UUID, nil)))
			}
			return err
		})
		ids := rig.IDs("m", 20)
		rig.Publish(t, broker, "orders", slices.Concat(ids, []string{"bad"}, ids)...)
		s.AwaitParked(1)
		rig.Poll(t, "every charge", func() bool { return e.count(t, "charges") >= len(ids) })
		s.Await("every copy to arrive", func(r rig.Record) bool { return len(r.Calls) >= 2*len(ids)+1+len(r.Retried) })
		rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Parked: 1})
		s.Stop()
		rig.Equal(t, "charges and marks", [2]int{e.count(t, "charges"), e.count(t, "tailrace_once_v1")}, [2]int{20, 20})
		rig.AwaitStats(t, broker, "receipts", rig.Quick, brokers.Stats{Ready: 20})
	})
}

func TestOnceReportsATransactionThatDoesNotCommit(t *testing.T) {
	t.Parallel()
	e := openEnv(t, storeSpec{sqliteURL(t), true})
	rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), func(msg *message.Message) error {
		return middleware.TxFrom(msg.Context()).Rollback()
	})
	e.deliver(t, "m")
	rig.ErrorHas(t, errors.New(rig.OnlyLetter(t, e.broker, "orders.dlq").Error.Message), "the handler ended the transaction")
	rig.Equal(t, "marks", e.count(t, "tailrace_once_v1"), 0)
}

func TestOnceCommitsThoughAnInnerMessageWasRetried(t *testing.T) {
	t.Parallel()
	e := openEnv(t, storeSpec{sqliteURL(t), true})
	retry, err := middleware.Retry(middleware.RetryConfig{Policy: rig.Quick, Logger: rig.NoLog})
	rig.Must(t, err)
	part := retry(func(msg *message.Message) ([]*message.Message, error) {
		if middleware.AttemptFrom(msg.Context()).Number == 1 {
			return nil, errUnavailable
		}
		return nil, nil
	})
	rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), func(msg *message.Message) error {
		_, err := part(message.NewMessageWithContext(msg.Context(), "part", nil))
		return err
	})
	e.deliver(t, "m")
	rig.Equal(t, "marks", e.count(t, "tailrace_once_v1"), 1)
}

func TestOnceRunsNothingWhileItsStoreIsDown(t *testing.T) {
	t.Parallel()
	e := openEnv(t, storeSpec{URL: sqliteURL(t)})
	var calls atomic.Int32
	rig.Start(t, e.broker, e.route(t, middleware.OnceConfig{}), counting(&calls))
	rig.Must(t, e.db.Close())
	e.deliver(t, "m")
	rig.Equal(t, "calls", calls.Load(), 0)
	rig.Equal(t, "reason", rig.OnlyLetter(t, e.broker, "orders.dlq").Reason, deadletter.Exhausted)
}

func TestOnceRenewsTheClaimOfASlowHandler(t *testing.T) {
	for _, ordered := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			e := openEnv(t, storeSpec{URL: "memory:"})
			var calls atomic.Int32
			route := e.route(t, middleware.OnceConfig{ID: func(*message.Message) string { return "order-1" }})
			if route.Retry.MaxAttempts = 1; ordered { // Each has its own key, so the second waits in place.
				route.Key = func(msg *message.Message) string { return msg.UUID }
			}
			s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
				time.Sleep(time.Minute)
				return counting(&calls)(msg)
			})
			e.deliver(t, "first", "second")
			record := s.Stop()
			rig.Equal(t, "calls, retries and letters", [3]int{int(calls.Load()), len(record.Retried), len(record.Parked)}, [3]int{1, 0, 0})
		})
	}
}

func TestTheMemoryStoreForgetsItsOldestMarks(t *testing.T) {
	store := middleware.MemoryOnceStore(2)
	for _, id := range []string{"a", "b", "c"} {
		rig.Must(t, store.Mark(t.Context(), "orders", id, time.Hour))
	}
	for id, want := range map[string]bool{"a": false, "b": true, "c": true} {
		_, handled, err := store.Claim(t.Context(), "orders", id, "holder", time.Hour)
		rig.Must(t, err)
		rig.Equal(t, id+" is marked", handled, want)
	}
}

func stockOnce(t *testing.T) message.HandlerMiddleware {
	t.Helper()
	once, err := middleware.Once(middleware.OnceConfig{Store: middleware.MemoryOnceStore(0), Group: "billing"})
	rig.Must(t, err)
	return once
}

func TestOnceWaitsForAStockRouterToPublish(t *testing.T) {
	stack, err := middleware.Stack(middleware.Config{Publisher: &sink{}, Logger: rig.NoLog})
	rig.Must(t, err)
	for _, outer := range []message.HandlerMiddleware{stock.Recoverer, stack} {
		synctest.Test(t, func(t *testing.T) {
			calls := 0
			h := outer(stockOnce(t)(func(*message.Message) ([]*message.Message, error) {
				calls++
				return []*message.Message{message.NewMessage("out", nil)}, nil
			}))
			for _, settle := range []func(*message.Message) bool{(*message.Message).Nack, (*message.Message).Ack, (*message.Message).Ack} {
				msg := message.NewMessage("m", nil)
				_, err := h(msg)
				rig.Must(t, err)
				settle(msg)
			}
			rig.Equal(t, "calls", calls, 2)
		})
	}
}

func TestOnceOutsideParkingMarksNoFailure(t *testing.T) {
	ours, err := middleware.Stack(middleware.Config{Publisher: &sink{}, DeadLetterTopic: "dlq", Logger: rig.NoLog})
	rig.Must(t, err)
	theirs, err := stock.PoisonQueue(&sink{}, "dlq")
	rig.Must(t, err)
	for _, park := range []message.HandlerMiddleware{ours, theirs} {
		calls := 0
		h := stockOnce(t)(park(func(*message.Message) ([]*message.Message, error) {
			calls++
			return nil, middleware.Permanent(errUnavailable)
		}))
		for range 2 {
			_, err := h(message.NewMessage("m", nil))
			rig.Must(t, err)
		}
		rig.Equal(t, "calls", calls, 2)
	}
}

func TestOnceRefusesWhatCouldLoseOrHang(t *testing.T) {
	store := middleware.MemoryOnceStore(0)
	for cause, config := range map[string]middleware.OnceConfig{
		"Store":     {},
		"Retention": {Store: store, Retention: -time.Hour},
		"InTx":      {Store: store, InTx: true},
		"TxOutputs": {Store: store, TxOutputs: func(*sql.Tx) message.Publisher { return nil }},
	} {
		_, err := middleware.Once(config)
		rig.ErrorHas(t, err, cause)
	}

	succeed := func(*message.Message) ([]*message.Message, error) { return nil, nil }
	nameless, err := middleware.Once(middleware.OnceConfig{Store: store})
	rig.Must(t, err)
	inTx, err := middleware.Once(middleware.OnceConfig{Store: openEnv(t, storeSpec{URL: sqliteURL(t)}).store, InTx: true, Group: "billing"})
	rig.Must(t, err)
	for cause, h := range map[string]message.HandlerFunc{
		"Group is required": nameless(succeed),
		"with InTx":         inTx(succeed),
		"after Stack":       middleware.Outputs(&sink{})(stockOnce(t)(succeed)),
	} {
		_, err := h(message.NewMessage("m", nil))
		rig.ErrorHas(t, err, cause)
	}

	e := openEnv(t, storeSpec{URL: "memory:"})
	rig.Start(t, e.broker, router.Route{Topic: "orders", Middleware: []message.HandlerMiddleware{nameless, nameless}}, rig.Succeed)
	e.deliver(t, "m")
	rig.ErrorHas(t, errors.New(rig.OnlyLetter(t, e.broker, "orders.dlq").Error.Message), "applied twice")
}
