// Package sqlite is the adapter for an embedded broker in a SQLite file, opened
// with the URL sqlite:PATH. It is pure Go.
//
// Every commit is flushed to disk. Processes on one machine can share the file,
// so the tailrace command works while the service runs; a network file system
// cannot hold it. What a killed process held is delivered again within twelve
// seconds. The file is created by the first subscription, not by Open.
// docs/embedded.md has the schema and the limits.
package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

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

var errNoFile = errors.New("the sqlite broker needs a file; the URL memory: gives a broker in memory")

// Open returns the broker in the file at path.
func Open(ctx context.Context, path string) (*brokers.Broker, error) {
	switch path {
	case "":
		return nil, errors.New("the sqlite URL has no path; try sqlite:tailrace.db")
	case ":memory:":
		return nil, errNoFile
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
	return open(ctx, name, path, nil)
}

// New returns a broker in the caller's database, which must use the driver
// modernc.org/sqlite and stays the caller's to close. The broker keeps one of
// the pool's connections, opens one of its own to count on, and puts the database in WAL mode.
func New(ctx context.Context, db *sql.DB) (*brokers.Broker, error) {
	if db.Stats().MaxOpenConnections == 1 {
		return nil, errors.New("sqlite: the pool allows one connection, and the broker would keep it; raise SetMaxOpenConns")
	}
	var path string
	if err := db.QueryRowContext(ctx, `PRAGMA database_list`).Scan(new(int), new(string), &path); err != nil {
		return nil, fmt.Errorf("sqlite: %w", err)
	}
	if path == "" {
		return nil, errNoFile
	}
	return open(ctx, "sqlite:"+path, path, connector(db, path))
}

func connector(db *sql.DB, path string) sqlqueue.Connector {
	return func(ctx context.Context, create bool) (sqlqueue.Conn, error) {
		if _, err := os.Stat(path); !create && errors.Is(err, fs.ErrNotExist) {
			return nil, sqlqueue.ErrNoDatabase
		}
		return connect(ctx, db, create)
	}
}

// open writes through callers, if that is set.
func open(ctx context.Context, name, path string, callers sqlqueue.Connector) (*brokers.Broker, error) {
	own, err := sql.Open("sqlite", "file:"+(&url.URL{Path: filepath.ToSlash(path)}).EscapedPath())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	database := dialect
	database.Name, database.Close, database.WriteLock = name, own.Close, sqlqueue.WriteLockOf(path)
	if database.Connect, database.ConnectToCount = callers, connector(own, path); callers == nil {
		database.Connect = database.ConnectToCount
	}
	d, err := sqlqueue.Open(ctx, database)
	if err != nil {
		return nil, err
	}
	return brokers.New(d), nil
}

// InTx returns a publisher whose messages are delivered if tx commits, and
// otherwise never. tx must be on the broker's file. The broker cannot write
// until tx ends, so do not wait for the broker's own Publish meanwhile.
// A publish that has begun is not cancelled, since SQLite would roll back all of tx.
func InTx(broker *brokers.Broker, tx *sql.Tx) brokers.TxPublisher {
	return sqlqueue.InTx(broker, "sqlite", sqlqueue.Tx{Tx: tx})
}
