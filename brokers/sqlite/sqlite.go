// Package sqlite is the embedded broker: a SQLite file, in pure Go, opened with
// the URL sqlite:PATH.
//
// Every commit is flushed to disk. Processes on one machine can share the file,
// so the tailrace command works while the service runs; a network file system
// cannot hold it. What a killed process held is delivered again within twelve
// seconds. The file is created by the first subscription, not by Open.
package sqlite

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

func init() {
	brokers.Register("sqlite", func(ctx context.Context, url string) (*brokers.Broker, error) {
		path := strings.TrimPrefix(strings.TrimPrefix(url, "sqlite:"), "//")
		if strings.Contains(path, "?") {
			return nil, errors.New("a sqlite URL takes no options, only a path, as in sqlite:tailrace.db")
		}
		return Open(ctx, path)
	})
}

//go:embed schema_v1.sql
var schemaV1 string

// Open returns the broker in the file at path.
func Open(ctx context.Context, path string) (*brokers.Broker, error) {
	switch path {
	case "":
		return nil, errors.New("the sqlite URL has no path; try sqlite:tailrace.db")
	case ":memory:":
		return nil, errors.New("the sqlite broker needs a file; the URL memory: gives a broker in memory")
	}
	name := "sqlite:" + path
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		return nil, fmt.Errorf("%s: its folder is not usable: %w", name, err)
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a folder, not a database file", name)
	}
	db, err := sql.Open("sqlite", "file:"+(&url.URL{Path: filepath.ToSlash(path)}).EscapedPath())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return open(ctx, name, db.Close, func(ctx context.Context, create bool) (*sql.Conn, error) {
		if _, err := os.Stat(path); !create && errors.Is(err, fs.ErrNotExist) {
			return nil, sqlqueue.ErrNoDatabase
		}
		return connect(ctx, db, create)
	})
}

// New returns a broker in the caller's database, which must use the driver
// modernc.org/sqlite and stays the caller's to close. The broker keeps one of
// the pool's connections, and puts the database in WAL mode.
func New(ctx context.Context, db *sql.DB) (*brokers.Broker, error) {
	if db.Stats().MaxOpenConnections == 1 {
		return nil, errors.New("sqlite: the pool allows one connection, and the broker would keep it; raise SetMaxOpenConns")
	}
	return open(ctx, "sqlite:", func() error { return nil }, func(ctx context.Context, create bool) (*sql.Conn, error) {
		return connect(ctx, db, create)
	})
}

func open(
	ctx context.Context, name string, release func() error, connect func(context.Context, bool) (*sql.Conn, error),
) (*brokers.Broker, error) {
	d, err := sqlqueue.Open(ctx, sqlqueue.Dialect{
		Name:         name,
		Connect:      connect,
		Close:        release,
		Busy:         isBusy,
		Migrations:   []string{schemaV1},
		SchemaExists: `SELECT count(*) > 0 FROM sqlite_schema WHERE name = 'tailrace_schema'`,
		Begin:        `BEGIN IMMEDIATE`,
		Now:          `SELECT CAST(round(unixepoch('subsec') * 1000) AS INTEGER)`,
		Changes:      `PRAGMA data_version`,
		IDs:          `SELECT value FROM json_each($1)`,
	})
	if err != nil {
		return nil, err
	}
	return brokers.New(d), nil
}

func connect(ctx context.Context, db *sql.DB, create bool) (*sql.Conn, error) {
	conn, err := db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	// The wait for a lock is short because the driver tries again itself. SQLite's
	// own backoff grows until a busy writer starves every other process.
	settings := `PRAGMA busy_timeout = 1; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;
		PRAGMA journal_size_limit = 67108864;`
	if create {
		settings += `PRAGMA journal_mode = WAL;`
	}
	if _, err := conn.ExecContext(ctx, settings); err != nil {
		sqlqueue.Discard(conn)
		return nil, err
	}
	return conn, nil
}

func isBusy(err error) bool {
	const primaryCode = 0xff
	failure, ok := errors.AsType[*sqlite.Error](err)
	return ok && failure.Code()&primaryCode == sqlite3.SQLITE_BUSY
}
