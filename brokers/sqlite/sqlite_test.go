package sqlite_test

import (
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue/sqlqueuetest"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func tempPath(t *testing.T) string {
	t.Helper()
	return filepath.Join(t.TempDir(), "tailrace.db")
}

func open(t *testing.T, path string) *brokers.Broker {
	t.Helper()
	broker, err := sqlite.Open(t.Context(), path)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

func openSQL(t *testing.T, path string) *sql.DB {
	t.Helper()
	db, err := sql.Open("sqlite", path+"?_pragma=busy_timeout(60000)&_pragma=foreign_keys(1)")
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, db.Close()) })
	return db
}

func execute(t *testing.T, path, script string, args ...any) {
	t.Helper()
	_, err := openSQL(t, path).ExecContext(t.Context(), script, args...)
	rig.Must(t, err)
}

func harness(t *testing.T) brokertest.Harness {
	t.Helper()
	path := tempPath(t)
	return brokertest.Harness{URL: "sqlite:" + path, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		execute(t, path, `DELETE FROM tailrace_messages WHERE queue = $1; DELETE FROM tailrace_queues WHERE name = $1`, queue)
	}}
}

func TestPromises(t *testing.T) { brokertest.Run(t, harness(t)) }

func TestSQL(t *testing.T) {
	t.Parallel()
	sqlqueuetest.Run(t, func(t *testing.T) sqlqueuetest.Database {
		t.Helper()
		path := tempPath(t)
		return sqlqueuetest.Database{URL: "sqlite:" + path, DB: openSQL(t, path), InTx: sqlite.InTx}
	})
}

func TestWatermill(t *testing.T) {
	h := harness(t)
	// The race detector slows SQLite, which is translated C, about twentyfold.
	build, _ := debug.ReadBuildInfo()
	h.Short = slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	brokertest.RunWatermill(t, h)
}

func TestLookingCreatesNothing(t *testing.T) {
	missing, foreign := tempPath(t), tempPath(t)
	execute(t, foreign, `CREATE TABLE customers (name TEXT)`)
	before, err := os.ReadFile(foreign)
	rig.Must(t, err)
	for _, path := range []string{missing, foreign} {
		broker := open(t, path)
		if _, err := triage.List(t.Context(), broker, "orders.dlq", triage.Filter{}); !errors.Is(err, brokers.ErrQueueNotFound) {
			t.Errorf("got %v, want ErrQueueNotFound", err)
		}
		if err := broker.Publish("orders", message.NewMessage("m", nil)); !errors.Is(err, brokers.ErrNoSubscription) {
			t.Errorf("got %v, want ErrNoSubscription", err)
		}
		rig.Must(t, broker.Close())
	}
	files, err := os.ReadDir(filepath.Dir(missing))
	rig.Must(t, err)
	rig.Equal(t, "files", len(files), 0)
	after, err := os.ReadFile(foreign)
	rig.Must(t, err)
	rig.Equal(t, "someone else's database", after, before)
}

func TestBadURLs(t *testing.T) {
	text := tempPath(t)
	rig.Must(t, os.WriteFile(text, []byte("this is a shopping list, and long enough to have a header"), 0o600))
	for url, cause := range map[string]string{
		"sqlite:":                           "no path",
		"sqlite::memory:":                   "memory:",
		"sqlite:a.db?mode=ro":               "no options",
		"sqlite:" + t.TempDir():             "is a folder",
		"sqlite:" + t.TempDir() + "/x/y.db": "no such file or directory",
		"sqlite:" + text:                    "not a database",
	} {
		_, err := brokers.Open(t.Context(), url)
		rig.ErrorHas(t, err, cause)
	}
}

func TestPathsAreTakenLiterally(t *testing.T) {
	path := filepath.Join(t.TempDir(), "my 100% #1 é.db")
	broker, err := brokers.Open(t.Context(), "sqlite://"+path)
	rig.Must(t, err)
	defer broker.Close()
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: `it's; DROP TABLE "x"`}))
	rig.Publish(t, broker, `it's; DROP TABLE "x"`, "m")
	rig.AwaitStats(t, broker, `it's; DROP TABLE "x"`, rig.Quick, brokers.Stats{Ready: 1})
	_, err = os.Stat(path)
	rig.Must(t, err)
}

func TestCallersPool(t *testing.T) {
	db := openSQL(t, tempPath(t))
	broker, err := sqlite.New(t.Context(), db)
	rig.Must(t, err)
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	rig.Publish(t, broker, "orders", "m")
	s.AwaitHandled(1)
	s.Stop()
	rig.Must(t, broker.Close())

	var busyTimeout int
	rig.Must(t, db.QueryRowContext(t.Context(), `PRAGMA busy_timeout`).Scan(&busyTimeout))
	rig.Equal(t, "the pool's own setting", busyTimeout, 60000)

	db.SetMaxOpenConns(1)
	_, err = sqlite.New(t.Context(), db)
	rig.ErrorHas(t, err, "SetMaxOpenConns")
}

func TestJournalModeIsExamined(t *testing.T) {
	path := tempPath(t)
	first := open(t, path)
	rig.Must(t, first.Declare(t.Context(), sqlqueuetest.Orders))
	rig.Must(t, first.Close())
	execute(t, path, `PRAGMA journal_mode = DELETE`)
	rig.Equal(t, "findings", sqlqueuetest.Findings(t, open(t, path)), []string{"journal-mode journal_mode"})
}

func TestAPoolInMemoryIsRefused(t *testing.T) {
	t.Parallel()
	db, err := sql.Open("sqlite", ":memory:")
	rig.Must(t, err)
	defer db.Close()
	_, err = sqlite.New(t.Context(), db)
	rig.ErrorHas(t, err, "needs a file")
}
