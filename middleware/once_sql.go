package middleware

import (
	"context"
	"database/sql"
	_ "embed" // for the schema
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

//go:embed once_v1.sql
var onceSchema string

// SQLiteOnceStore returns a store in a SQLite database, and creates its table if that is missing.
func SQLiteOnceStore(ctx context.Context, db *sql.DB) (OnceStore, error) {
	s := newSQLStore(db, `CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)`, "")
	err := whileBusy(ctx, func() error {
		return db.QueryRowContext(ctx, `PRAGMA database_list`).Scan(new(int), new(string), &s.file)
	})
	if err == nil {
		s.line = sqlqueue.WriteLockOf(s.file)
		_, err = s.exec(ctx, onceSchema)
	}
	return s.ready(err)
}

// PostgresOnceStore returns a store in a PostgreSQL database, and creates its table if that is missing.
func PostgresOnceStore(ctx context.Context, db *sql.DB) (OnceStore, error) {
	s := newSQLStore(db, `(extract(epoch FROM statement_timestamp()) * 1000)::bigint`, " FOR UPDATE SKIP LOCKED")
	var exists bool
	err := db.QueryRowContext(ctx, `SELECT to_regclass('tailrace_once_v1') IS NOT NULL`).Scan(&exists)
	if err == nil && !exists { // Statements that are sent together are one transaction.
		_, err = s.exec(ctx, `SELECT pg_advisory_xact_lock(hashtext('tailrace_once_v1'));`+onceSchema)
	}
	return s.ready(err)
}

const (
	sweepEvery = time.Minute
	sweepRows  = 1000
)

type sqlStore struct {
	db *sql.DB
	// file and line are SQLite's. The line is shared with a broker on the same file.
	file string
	line *sqlqueue.WriteLock

	claimSQL, markSQL, sweepSQL string
	// sweptAt is in Unix nanoseconds.
	sweptAt atomic.Int64
}

func newSQLStore(db *sql.DB, now, skipLocked string) *sqlStore {
	upsert := `INSERT INTO tailrace_once_v1 AS old (subscription, id, holder, expires) VALUES ($1, $2, $3, ` + now + ` + $4)
		ON CONFLICT (subscription, id) DO UPDATE SET holder = excluded.holder, expires = excluded.expires`
	return &sqlStore{
		db: db, markSQL: upsert,
		claimSQL: upsert + ` WHERE old.expires <= ` + now + ` OR old.holder = excluded.holder AND old.holder <> ''`,
		sweepSQL: `DELETE FROM tailrace_once_v1 WHERE (subscription, id) IN
			(SELECT subscription, id FROM tailrace_once_v1 WHERE expires <= ` + now + ` LIMIT $1` + skipLocked + `)`,
	}
}

func (s *sqlStore) ready(err error) (OnceStore, error) {
	if err != nil {
		return nil, fmt.Errorf("cannot prepare the table tailrace_once_v1: %w", err)
	}
	return s, nil
}

// whileBusy waits for SQLite's write lock, whatever the busy timeout of the caller's pool.
func whileBusy(ctx context.Context, try func() error) error {
	for {
		err := try()
		if err == nil || !strings.Contains(err.Error(), "database is locked") || !intake.Sleep(ctx, 2*time.Millisecond) {
			return err
		}
	}
}

func (s *sqlStore) write(ctx context.Context, statements func() error) error {
	release, err := s.line.Take(ctx)
	if err != nil {
		return err
	}
	defer release()
	return whileBusy(ctx, statements)
}

func (s *sqlStore) exec(ctx context.Context, query string, args ...any) (rows int64, err error) {
	err = s.write(ctx, func() error {
		result, err := s.db.ExecContext(ctx, query, args...)
		if err == nil && len(args) > 0 {
			rows, err = result.RowsAffected()
		}
		return err
	})
	return rows, err
}

// querier is a pool or a transaction.
type querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// claimOn with an empty holder makes a mark, which a transaction keeps from others until it commits.
func (s *sqlStore) claimOn(ctx context.Context, q querier, key onceKey, holder string, lasts time.Duration) (claimed, handled bool, err error) {
	result, err := q.ExecContext(ctx, s.claimSQL, key.subscription, key.id, holder, lasts.Milliseconds())
	if err != nil {
		return false, false, err
	}
	if rows, err := result.RowsAffected(); rows > 0 || err != nil {
		return err == nil, false, err
	}
	err = q.QueryRowContext(ctx, `SELECT holder = '' FROM tailrace_once_v1 WHERE subscription = $1 AND id = $2`, key.subscription, key.id).Scan(&handled)
	if errors.Is(err, sql.ErrNoRows) { // It was released just now, and the next look gets it.
		err = nil
	}
	return false, handled, err
}

func (s *sqlStore) Claim(ctx context.Context, subscription, id, holder string, lease time.Duration) (claimed, handled bool, err error) {
	if err := s.sweep(ctx); err != nil {
		return false, false, err
	}
	err = s.write(ctx, func() error {
		claimed, handled, err = s.claimOn(ctx, s.db, onceKey{subscription, id}, holder, lease)
		return err
	})
	return claimed, handled, err
}

func (s *sqlStore) Mark(ctx context.Context, subscription, id string, retention time.Duration) error {
	_, err := s.exec(ctx, s.markSQL, subscription, id, "", retention.Milliseconds())
	return err
}

func (s *sqlStore) Release(ctx context.Context, subscription, id, holder string) error {
	_, err := s.exec(ctx, `DELETE FROM tailrace_once_v1 WHERE subscription = $1 AND id = $2 AND holder = $3`, subscription, id, holder)
	return err
}

// sweep has one message in a while delete expired rows, and the next too while there are more.
func (s *sqlStore) sweep(ctx context.Context) error {
	last, now := s.sweptAt.Load(), time.Now().UnixNano()
	if time.Duration(now-last) < sweepEvery || !s.sweptAt.CompareAndSwap(last, now) {
		return nil
	}
	rows, err := s.exec(ctx, s.sweepSQL, sweepRows)
	if rows == sweepRows {
		s.sweptAt.Store(0)
	}
	return err
}

// begin returns a transaction that outlives ctx, which ends before the outputs are published.
func (s *sqlStore) begin(ctx context.Context) (_ *sql.Tx, release func(), err error) {
	leave, err := s.line.Take(ctx)
	if err != nil {
		return nil, nil, err
	}
	conn, err := s.db.Conn(ctx)
	if err != nil {
		leave()
		return nil, nil, err
	}
	tx, err := conn.BeginTx(context.WithoutCancel(ctx), nil)
	release = func() {
		_ = conn.Close()
		leave()
	}
	if err != nil {
		release()
	}
	return tx, release, err
}

// transact begins a run's transaction, with the mark already in it.
func (c *OnceConfig) transact(ctx context.Context, run *onceRun) (handled bool, err error) {
	s := c.Store.(*sqlStore)
	if err := s.sweep(ctx); err != nil {
		return false, err
	}
	var release func()
	err = whileBusy(ctx, func() (err error) {
		if run.tx, release, err = s.begin(ctx); err != nil || run.key.id == "" {
			return err
		}
		var claimed bool
		if claimed, handled, err = s.claimOn(ctx, run.tx, run.key, "", c.Retention); claimed {
			return nil
		}
		_ = run.tx.Rollback()
		if release(); err == nil && !handled {
			return errClaimed
		}
		return err
	})
	run.conclude = func(commit bool) error {
		if !commit {
			go func() { // It waits for any statement of a handler that was abandoned.
				defer release()
				_ = run.tx.Rollback()
			}()
			return nil
		}
		defer release()
		switch err := run.tx.Commit(); {
		case errors.Is(err, sql.ErrTxDone):
			return Permanent(errors.New("the handler ended the transaction of TxFrom, which is for Once to do"))
		case err != nil:
			return fmt.Errorf("cannot commit the handler's transaction: %w", err)
		}
		return nil
	}
	return handled, err
}

// txPublisher chooses where a transaction's outputs go.
func (c *OnceConfig) txPublisher(tx *sql.Tx, usual message.Publisher) message.Publisher {
	if c.TxOutputs != nil {
		return c.TxOutputs(tx)
	}
	// A broker in the same SQLite file could not write until the commit, which waits for it.
	if broker, ok := usual.(*brokers.Broker); ok {
		path, isSQLite := strings.CutPrefix(broker.String(), "sqlite:")
		if isSQLite && sameFile(path, c.Store.(*sqlStore).file) {
			return sqlqueue.InTx(broker, "sqlite", sqlqueue.Tx{Tx: tx})
		}
	}
	return usual
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
