// Package sqlqueuetest has the cases that hold for every SQL broker, beyond those of brokertest.
package sqlqueuetest

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"os"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

// Database is a new, empty database.
type Database struct {
	URL  string
	DB   *sql.DB
	InTx func(*brokers.Broker, *sql.Tx) brokers.TxPublisher
}

func (d Database) exec(t *testing.T, script string) {
	t.Helper()
	_, err := d.DB.ExecContext(t.Context(), script)
	rig.Must(t, err)
}

func (d Database) count(t *testing.T, rows string) (n int) {
	t.Helper()
	rig.Must(t, d.DB.QueryRowContext(t.Context(), `SELECT count(*) FROM `+rows).Scan(&n))
	return n
}

func (d Database) begin(t *testing.T) *sql.Tx {
	t.Helper()
	tx, err := d.DB.BeginTx(t.Context(), nil)
	rig.Must(t, err)
	return tx
}

// Orders is the subscription that the cases use.
var Orders = brokers.Subscription{Topic: "orders", Queue: "orders", DeadLetterQueue: "orders.dlq"}

// Run runs every case on a database of its own.
func Run(t *testing.T, create func(*testing.T) Database) {
	t.Helper()
	for name, run := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			database := create(t)
			run(t, database, rig.Open(t, database.URL))
		})
	}
}

func is(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// fuse is a context that ends once it has been looked at so many times.
type fuse struct {
	context.Context //nolint:containedctx // It is one.
	cancel          context.CancelFunc
	looksLeft       atomic.Int64
}

func cancelAfter(t *testing.T, looks int64) *fuse {
	t.Helper()
	f := &fuse{}
	f.Context, f.cancel = context.WithTimeout(t.Context(), rig.Patience)
	t.Cleanup(f.cancel)
	f.looksLeft.Store(looks)
	return f
}

func (f *fuse) Done() <-chan struct{} {
	if f.looksLeft.Add(-1) < 0 {
		f.cancel()
	}
	return f.Context.Done()
}

// TakeAll is a visitor that removes everything.
func TakeAll(page []deadletter.Envelope) (all []int, _ error) {
	for i := range page {
		all = append(all, i)
	}
	return all, nil
}

var cases = map[string]func(*testing.T, Database, *brokers.Broker){
	// The adapter's testdata/v1.sql is a database in schema version 1. It must never change.
	"Version1Opens": func(t *testing.T, d Database, broker *brokers.Broker) {
		dump, err := os.ReadFile("testdata/v1.sql")
		rig.Must(t, err)
		d.exec(t, string(dump))
		letter := rig.OnlyLetter(t, broker, "orders.dlq")
		rig.Equal(t, "reason", letter.Reason, deadletter.Permanent)
		rig.Equal(t, "message", letter.Message, deadletter.Envelope{
			ID: "parked", Key: []byte("k"), Payload: []byte{0xff}, Headers: deadletter.Headers{{Name: "n", Value: int32(7)}},
			Properties: deadletter.Properties{ContentType: "image/png"},
		})
		record := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed).AwaitHandled(3)
		rig.Equal(t, "handled", record.HandledIDs(), []string{"lent", "ready", "waiting"})
		rig.Equal(t, "the retry's attempt", record.Attempts("waiting"), []int{2})
	},

	"NewerSchemaIsRefused": func(t *testing.T, d Database, _ *brokers.Broker) {
		d.exec(t, `CREATE TABLE tailrace_schema (version INTEGER); INSERT INTO tailrace_schema VALUES (99)`)
		rig.Refused(t, d.URL, "upgrade Tailrace")
	},

	"ReplicasCreateTheSchemaAtOnce": func(t *testing.T, d Database, _ *brokers.Broker) {
		var replicas sync.WaitGroup
		start := make(chan struct{})
		for range 8 {
			broker := rig.Open(t, d.URL)
			replicas.Go(func() {
				<-start
				is(t, broker.Declare(t.Context(), Orders), nil)
			})
		}
		close(start)
		replicas.Wait()
	},

	"PublishingFollowsTheTransaction": func(t *testing.T, d Database, broker *brokers.Broker) {
		d.exec(t, `CREATE TABLE sales (id TEXT)`)
		tx := d.begin(t)
		is(t, d.InTx(broker, tx).Publish("orders", message.NewMessage("before the schema", nil)), brokers.ErrNoSubscription)
		rig.Must(t, tx.Commit())
		billing := rig.Start(t, rig.Open(t, d.URL), router.Route{Topic: "orders", Group: "billing"}, rig.Succeed)
		mail := rig.Start(t, broker, router.Route{Topic: "orders", Group: "mail"}, rig.Succeed)

		tx = d.begin(t)
		rig.Publish(t, d.InTx(broker, tx), "orders", "rolled back")
		rig.Must(t, tx.Rollback())

		tx = d.begin(t)
		publisher := d.InTx(broker, tx)
		span := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, TraceFlags: trace.FlagsSampled})
		traced := message.NewMessageWithContext(trace.ContextWithSpanContext(t.Context(), span), "a", nil)
		rig.Must(t, publisher.Publish("orders", traced, message.NewMessage("b", []byte{})))
		is(t, publisher.Publish("nobody", message.NewMessage("unrouted", nil)), brokers.ErrNoSubscription)
		rig.Must(t, publisher.Send(t.Context(), "orders", deadletter.Envelope{ID: "c", Key: []byte("k"), Payload: []byte("x")}))
		_, err := tx.ExecContext(t.Context(), `INSERT INTO sales VALUES ('a')`)
		rig.Must(t, err)
		rig.Must(t, tx.Commit())
		is(t, publisher.Publish("orders", message.NewMessage("too late", nil)), sql.ErrTxDone)
		traced.UUID = "d" // The message is the caller's again, and has no tie to the transaction.
		rig.Must(t, broker.Publish("orders", traced))

		for _, s := range []*rig.Service{billing, mail} {
			s.AwaitHandled(4)
			record := s.Stop()
			rig.Equal(t, "handled", record.HandledIDs(), []string{"a", "b", "c", "d"})
			calls := map[string]rig.Call{}
			for _, call := range record.Calls {
				calls[call.ID] = call
			}
			rig.Equal(t, "trace", calls["a"].Metadata["traceparent"], calls["d"].Metadata["traceparent"])
			rig.Equal(t, "has a trace", calls["a"].Metadata["traceparent"] != "", true)
			rig.Equal(t, "payloads", [][]byte{calls["a"].Envelope.Payload, calls["b"].Envelope.Payload, calls["c"].Envelope.Payload}, [][]byte{nil, {}, {'x'}})
		}
		other := memory.New()
		defer other.Close()
		is(t, d.InTx(other, tx).Publish("orders", traced), errors.ErrUnsupported)
	},

	"ACancelledPublishIsWholeOrAbsent": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), Orders))
		d.exec(t, `CREATE TABLE sales (id TEXT)`)
		sales, published := 0, 0
		for looks, outlasted := int64(0), false; !outlasted; looks++ {
			tx, ctx := d.begin(t), cancelAfter(t, looks)
			_, err := tx.ExecContext(t.Context(), `INSERT INTO sales VALUES ('a')`)
			rig.Must(t, err)
			err = d.InTx(broker, tx).Send(ctx, "orders", make([]deadletter.Envelope, 3)...)
			outlasted = ctx.looksLeft.Load() >= 0
			if tx.Commit() == nil { // PostgreSQL's client ends the connection of a statement that it interrupts.
				// Its error may also come after the statement is done.
				if sales++; err == nil || d.count(t, "tailrace_messages") > published {
					published += 3
				}
			}
			rig.Equal(t, "sales, messages and bodies",
				[]int{d.count(t, "sales"), d.count(t, "tailrace_messages"), d.count(t, "tailrace_bodies")}, []int{sales, published, published})
		}
		rig.Equal(t, "some were published", published > 0, true)
	},

	"AnyBytesAreStored": func(t *testing.T, _ Database, broker *brokers.Broker) {
		const odd = "a\x00b\xff'\\u0000"
		sent := deadletter.Envelope{ID: odd, Key: []byte(odd), Payload: []byte(odd), Headers: deadletter.Headers{{Name: "h", Value: odd}}}
		rig.Park(t, broker, "orders", sent)
		rig.Equal(t, "message", rig.OnlyLetter(t, broker, "orders.dlq").Message, sent)
		_, err := triage.List(t.Context(), broker, odd, triage.Filter{})
		is(t, err, brokers.ErrQueueNotFound)
		is(t, intake.Send(t.Context(), broker.Driver(), driver.Destination{Kind: driver.ToQueue, Subscription: brokers.Subscription{Queue: odd}}, sent),
			brokers.ErrQueueNotFound)
	},

	"ABatchKeepsEachBodyApart": func(t *testing.T, _ Database, broker *brokers.Broker) {
		var sent, got []deadletter.Envelope
		for i, size := range []int{-1, 0, 1, 600 << 10, 600 << 10, -1, 1 << 20, 0, 3, -1} {
			sent = append(sent, deadletter.Envelope{ID: strings.Repeat("é", i)})
			if size >= 0 {
				sent[i].Payload = bytes.Repeat([]byte{byte(i)}, size)
			}
		}
		rig.Park(t, broker, "orders", sent...)
		rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
			got = append(got, page...)
			return nil, nil
		}))
		rig.Equal(t, "they are as they were sent", reflect.DeepEqual(got, sent), true)
	},

	"LargeMessagesComeInSmallPages": func(t *testing.T, _ Database, broker *brokers.Broker) {
		large := deadletter.Envelope{Payload: bytes.Repeat([]byte{7}, sqlqueue.PageBytes/2)}
		rig.Must(t, broker.Declare(t.Context(), Orders))
		rig.Park(t, broker, "orders", large, large, large)
		var pages []int
		rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
			pages = append(pages, len(page))
			return nil, nil
		}))
		rig.Equal(t, "pages", pages, []int{2, 1})
		stream, err := broker.Driver().Consume(t.Context(), brokers.Subscription{Queue: "orders.dlq"}, 10)
		rig.Must(t, err)
		for range 3 {
			delivery, err := stream.Next(t.Context())
			rig.Must(t, err)
			rig.Equal(t, "whole", bytes.Equal(delivery.Message.Payload, large.Payload), true)
		}
	},

	"WorkQueueTakesNoLetters": func(t *testing.T, _ Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), Orders))
		to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: "orders"}}
		rig.ErrorHas(t, intake.Send(t.Context(), broker.Driver(), to, deadletter.Envelope{ID: "m"}), "work queue")
		queue, err := broker.Driver().(driver.Inspector).Queue(t.Context(), "orders") //nolint:forcetypeassert // It is one.
		rig.Must(t, err)
		rig.Equal(t, "queue", queue, driver.Queue{Name: "orders", ParksIn: "orders.dlq"})
	},

	"QueueServesOneTopic": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Group: "paid"}))
		other := brokers.Subscription{Topic: "orders.paid"}
		rig.ErrorHas(t, broker.Declare(t.Context(), other), "already", `"orders"`)
		is(t, broker.Publish(other.Topic, message.NewMessage("m", nil)), brokers.ErrNoSubscription)
		d.exec(t, `DELETE FROM tailrace_bindings`)
		rig.Must(t, broker.Declare(t.Context(), other))
	},

	// The first scan's visitor outlasts a lease, since the second waits that long.
	"ScanSaysThatAnotherHoldsLetters": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Park(t, broker, "orders", deadletter.Envelope{ID: "m"})
		rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func(page []deadletter.Envelope) ([]int, error) {
			is(t, rig.Open(t, d.URL).Driver().Scan(t.Context(), "orders.dlq", driver.Take, TakeAll), driver.ErrIncomplete)
			rig.OnlyLetter(t, broker, "orders.dlq")
			return TakeAll(page)
		}))
		rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 0)
	},

	"ScanWaitsOutAKilledOperator": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Park(t, broker, "orders", deadletter.Envelope{ID: "held"})
		// This lease outlives the scan's first look, and not its second.
		d.exec(t, `INSERT INTO tailrace_leases (queue, expires_at) VALUES ('orders.dlq', 9000000000000);
			UPDATE tailrace_messages SET owner = (SELECT id FROM tailrace_leases)`)
		rig.Park(t, broker, "orders", deadletter.Envelope{ID: "free"})
		var seen []string
		rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func(page []deadletter.Envelope) ([]int, error) {
			d.exec(t, `UPDATE tailrace_leases SET expires_at = 0 WHERE expires_at = 9000000000000`)
			seen = append(seen, page[0].ID)
			return TakeAll(page)
		}))
		rig.Equal(t, "seen", seen, []string{"free", "held"})
	},

	"LapsedLeaseIsNoticed": func(t *testing.T, d Database, broker *brokers.Broker) {
		s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
		d.exec(t, `DELETE FROM tailrace_leases`)
		s.AwaitLog("reconnected", 1)
		rig.Publish(t, broker, "orders", "m")
		s.AwaitHandled(1)
		s.Stop()
		rig.Equal(t, "rows left behind", d.count(t, "tailrace_messages")+d.count(t, "tailrace_bodies")+d.count(t, "tailrace_leases"), 0)
	},

	// Finding them would mean reading the whole queue, in the commit that renews the living leases.
	"ADeadLeaseFreesItsMessagesUntouched": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), Orders))
		rig.Publish(t, broker, "orders", "first", "second", "third")
		d.exec(t, `INSERT INTO tailrace_leases (queue, expires_at) VALUES ('orders', 0);
			UPDATE tailrace_messages SET owner = (SELECT id FROM tailrace_leases), deliveries = 1`)
		rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
		stream, err := broker.Driver().Consume(t.Context(), Orders, 1)
		rig.Must(t, err)
		delivery, err := stream.Next(t.Context())
		rig.Must(t, err)
		rig.Equal(t, "delivered", delivery.Message.ID, "first")
		rig.Equal(t, "redelivered", delivery.Redelivered, true)
		rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Ready: 2})
		rig.Must(t, stream.Close())
		rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Ready: 3})
		rig.Equal(t, "rows that were rewritten", d.count(t, `tailrace_messages WHERE owner = 0`), 0)
	},

	"OrderHoldsAcrossAnOutage": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), Orders))
		rig.Publish(t, broker, "orders", "first", "second")
		begin := func() driver.Stream {
			stream, err := broker.Driver().Consume(t.Context(), Orders, 1)
			rig.Must(t, err)
			delivery, err := stream.Next(t.Context())
			rig.Must(t, err)
			rig.Equal(t, "delivered", delivery.Message.ID, "first")
			return stream
		}
		stream := begin()
		d.exec(t, `ALTER TABLE tailrace_leases RENAME TO out_of_reach`)
		rig.ErrorHas(t, stream.Close(), "tailrace_leases")
		d.exec(t, `ALTER TABLE out_of_reach RENAME TO tailrace_leases`)
		begin()
	},

	"DamagedRowBlocksNothing": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Must(t, broker.Declare(t.Context(), Orders))
		rig.Publish(t, broker, "orders", "m")
		d.exec(t, `UPDATE tailrace_bodies SET envelope = '{"id":'`)
		got := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed).AwaitHandled(1).Calls[0].Envelope
		rig.Equal(t, "message", got, deadletter.Envelope{Payload: []byte("m"), Headers: deadletter.Headers{{Name: "damaged-envelope", Value: `{"id":`}}})
	},

	"OrphansAreFound": func(t *testing.T, d Database, broker *brokers.Broker) {
		rig.Equal(t, "findings without a schema", Findings(t, broker), nil)
		rig.Park(t, broker, "orders", deadletter.Envelope{ID: "m"})
		rig.Equal(t, "findings", Findings(t, broker), nil)
		d.exec(t, `DELETE FROM tailrace_queues`)
		rig.Equal(t, "findings", Findings(t, broker), []string{"orphaned-messages orders.dlq"})
	},
}

// Findings returns the check and the subject of each.
func Findings(t *testing.T, broker *brokers.Broker) (found []string) {
	t.Helper()
	findings, err := broker.Driver().(driver.Examiner).Examine(t.Context()) //nolint:forcetypeassert // It is one.
	rig.Must(t, err)
	for _, finding := range findings {
		found = append(found, finding.Check+" "+finding.Subject)
	}
	return found
}
