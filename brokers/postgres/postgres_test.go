package postgres_test

import (
	"context"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/brokers/postgres"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue/sqlqueuetest"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func harness(t *testing.T) brokertest.Harness {
	t.Helper()
	url := postgrestest.URL(t)
	return brokertest.Harness{URL: url, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		postgrestest.Exec(t, url, `WITH gone AS (DELETE FROM tailrace_messages WHERE queue = $1) DELETE FROM tailrace_queues WHERE name = $1`, queue)
	}}
}

func TestPromises(t *testing.T) {
	t.Parallel()
	brokertest.Run(t, harness(t))
}

func TestWatermill(t *testing.T) { brokertest.RunWatermill(t, harness(t)) }

func TestSQL(t *testing.T) {
	t.Parallel()
	sqlqueuetest.Run(t, func(t *testing.T) sqlqueuetest.Database {
		t.Helper()
		url := postgrestest.URL(t)
		return sqlqueuetest.Database{URL: url, DB: postgrestest.DB(t, url), InTx: postgres.InSQLTx}
	})
}

func ask[T any](t *testing.T, url, query string) (answer T) {
	t.Helper()
	db := postgrestest.DB(t, url)
	defer db.Close()
	rig.Must(t, db.QueryRowContext(t.Context(), query).Scan(&answer))
	return answer
}

func TestLookingCreatesNothing(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	broker := rig.Open(t, strings.Replace(url, "postgres:", "postgresql:", 1))
	if _, err := triage.List(t.Context(), broker, "orders.dlq", triage.Filter{}); !errors.Is(err, brokers.ErrQueueNotFound) {
		t.Errorf("got %v, want ErrQueueNotFound", err)
	}
	if err := broker.Publish("orders", message.NewMessage("m", nil)); !errors.Is(err, brokers.ErrNoSubscription) {
		t.Errorf("got %v, want ErrNoSubscription", err)
	}
	rig.Equal(t, "tables", ask[int](t, url, `SELECT count(*) FROM pg_tables WHERE schemaname = 'public'`), 0)
}

func TestBadURLs(t *testing.T) {
	t.Parallel()
	good, err := url.Parse(postgrestest.URL(t))
	rig.Must(t, err)
	mute := rig.Listen(t)
	at := "@" + good.Host + good.Path
	for url, cause := range map[string]string{
		"postgres:hunter2":                                                             "starts with postgres://",
		"postgres://tailrace:hunter2" + at:                                             "password authentication failed",
		"postgres://tailrace" + at + "?password=hunter2":                               "password authentication failed",
		"postgres://tailrace:hunter2/hunter3" + at:                                     "percent-encode",
		"postgres://tailrace:12/hunter3=" + at:                                         "percent-encode",
		"postgres://tailrace:hunter2?hunter3" + at:                                     "percent-encode",
		"postgres://tailrace:hunter2@hunter3" + at + "?a=b":                            "percent-encode",
		"postgres://tailrace:hunter2%zz" + at:                                          "percent-encode",
		"postgres://tailrace:hunter2" + at + "?sslmode=please":                         "sslmode",
		"postgres://" + good.User.String() + at + "_missing":                           "does not exist",
		"postgres://tailrace:hunter2@" + mute.Addr().String() + "/x?connect_timeout=1": "timeout",
	} {
		rig.Refused(t, url, cause)
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	verified := rig.ReadLine(t, filepath.Join(rig.Brokers(t, "PostgreSQL"), "postgres", "tls-url"))
	rig.Open(t, verified)
	untrusted, _, _ := strings.Cut(verified, "&sslrootcert")
	rig.Refused(t, untrusted, "certificate")
}

func TestCallersPoolAndTransaction(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	postgrestest.Exec(t, url, `CREATE SCHEMA "My Queues"`)
	config, err := pgxpool.ParseConfig(url + "&pool_max_conns=1")
	rig.Must(t, err)
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, `SET search_path = "My Queues"`)
		return err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	rig.Must(t, err)
	defer pool.Close()
	broker, err := postgres.New(t.Context(), pool)
	rig.Must(t, err)
	defer broker.Close()
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)

	// The transaction that inserts first commits last, and meanwhile has the pool's only connection.
	rig.Must(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
		rig.Publish(t, postgres.InTx(broker, tx), "orders", "slow")
		rig.Publish(t, broker, "orders", "quick")
		rig.Equal(t, "handled", s.AwaitHandled(1).Handled, []string{"quick"})
		return nil
	}))
	s.AwaitHandled(2)
	rig.Equal(t, "handled", s.Stop().Handled, []string{"quick", "slow"})
	rig.Must(t, broker.Close())
	rig.Must(t, pool.Ping(t.Context()))
	rig.Equal(t, "schema", ask[string](t, url, `SELECT schemaname FROM pg_tables WHERE tablename = 'tailrace_messages'`), "My Queues")
}

func TestSettingsAreExamined(t *testing.T) {
	t.Parallel()
	url := postgrestest.URL(t)
	broker := rig.Open(t, url+"&synchronous_commit=off")
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	postgrestest.Exec(t, url, `ALTER TABLE tailrace_bodies SET UNLOGGED; ALTER TABLE tailrace_messages SET (autovacuum_enabled = off)`)
	rig.Equal(t, "findings", sqlqueuetest.Findings(t, broker),
		[]string{"durability synchronous_commit", "unlogged-table tailrace_bodies", "autovacuum tailrace_messages"})
}

// These are the modes for a connection pooler that keeps no prepared statements.
func TestUnpreparedQueries(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"exec", "simple_protocol"} {
		broker := rig.Open(t, postgrestest.URL(t)+"&default_query_exec_mode="+mode)
		s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, rig.Fail(errors.New("down")))
		payloads := map[string][]byte{"odd": []byte("\x00'\\"), "empty": {}, "null": nil}
		rig.Must(t, broker.Publish("orders", message.NewMessage("odd", payloads["odd"]), message.NewMessage("empty", payloads["empty"])))
		rig.Must(t, broker.Publish("orders", message.NewMessage("null", nil)))
		s.AwaitParked(3)
		s.Stop()
		for _, letter := range rig.Letters(t, broker, "orders.dlq") {
			rig.Equal(t, "payload", letter.Message.Payload, payloads[letter.MessageID])
		}
		rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 3)
	}
}

func TestRoleThatMayNotCreateTables(t *testing.T) {
	t.Parallel()
	role := strings.ReplaceAll(rig.Topic(), "-", "_")
	server := postgrestest.ServerIn(t, rig.Brokers(t, "PostgreSQL"))
	postgrestest.Exec(t, server, `CREATE ROLE `+role+` LOGIN PASSWORD 'secret'`)
	t.Cleanup(func() { postgrestest.Exec(t, server, `DROP ROLE `+role) })
	owner := postgrestest.URL(t)
	broker := rig.Open(t, postgrestest.Edit(t, owner, func(u *url.URL) { u.User = url.UserPassword(role, "secret") }))
	rig.ErrorHas(t, broker.Declare(t.Context(), orders), "permission denied")

	schema, err := os.ReadFile("schema_v1.sql")
	rig.Must(t, err)
	postgrestest.Exec(t, owner, string(schema)+`GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO `+role+
		`; GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO `+role)
	s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, rig.Fail(errors.New("down")))
	rig.Publish(t, broker, "orders", "m")
	s.AwaitParked(1)
	s.Stop()
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	rig.Equal(t, "findings", sqlqueuetest.Findings(t, broker), nil)
}
