package sqlite

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"slices"

	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

// conn is one connection with its prepared statements.
type conn struct {
	conn     *sql.Conn
	prepared map[string]*sql.Stmt
}

func connect(ctx context.Context, db *sql.DB, create bool) (sqlqueue.Conn, error) {
	pooled, err := db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{pooled, map[string]*sql.Stmt{}}
	// The wait for a lock is short because the driver tries again itself. SQLite's
	// own backoff grows until a busy writer starves every other process.
	settings := `PRAGMA busy_timeout = 1; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;
		PRAGMA journal_size_limit = 67108864;`
	if create {
		settings += `PRAGMA journal_mode = WAL;`
	}
	if _, err := pooled.ExecContext(ctx, settings); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// errEnough ends a query early, without failing it.
var errEnough = errors.New("enough rows")

// Run heeds ctx between statements. They are short, and making one interruptible costs a goroutine.
func (c *conn) Run(ctx context.Context, statements []sqlqueue.Statement) error {
	uninterrupted := context.WithoutCancel(ctx)
	for _, statement := range statements {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := c.run(uninterrupted, statement); err != nil && !errors.Is(err, errEnough) {
			return err
		}
	}
	return nil
}

func (c *conn) run(ctx context.Context, statement sqlqueue.Statement) (err error) {
	if statement.Script {
		_, err := c.conn.ExecContext(ctx, statement.SQL)
		return err
	}
	prepared := c.prepared[statement.SQL]
	if prepared == nil {
		if prepared, err = c.conn.PrepareContext(ctx, statement.SQL); err != nil {
			return err
		}
		c.prepared[statement.SQL] = prepared
	}
	args, err := withJSONList(statement.Args)
	if err != nil {
		return err
	}
	if statement.Read == nil {
		_, err := prepared.ExecContext(ctx, args...)
		return err
	}
	rows, err := prepared.QueryContext(ctx, args...) //nolint:rowserrcheck // ReadRows does.
	if err != nil {
		return err
	}
	return sqlqueue.ReadRows(rows, statement.Read)
}

// withJSONList encodes a list of ids, which is always the first argument.
func withJSONList(args []any) ([]any, error) {
	if len(args) == 0 {
		return args, nil
	}
	switch args[0].(type) {
	case []int64, *[]int64:
		list, err := json.Marshal(args[0])
		return slices.Concat([]any{string(list)}, args[1:]), err
	default:
		return args, nil
	}
}

// Close ends the connection for good. Back in a caller's pool, it would keep the driver's settings.
func (c *conn) Close() {
	for _, statement := range c.prepared {
		_ = statement.Close() // Nothing is pending on it.
	}
	_ = c.conn.Raw(func(any) error { return driver.ErrBadConn }) // That is the request, and also the answer.
}
