package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/internal/connect"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

const (
	// silenceLimit is how long the server may take to answer before its connection counts as half open.
	silenceLimit = 20 * time.Second
	// slowestTransfer, in bytes a second, adds to that for what is sent.
	slowestTransfer = 1 << 20
	closeLimit      = time.Second
)

var errSilent = errors.New("the server did not answer in time")

// server makes the connections that a pool would.
type server struct{ config *pgxpool.Config }

func (s *server) dial(ctx context.Context, adjust func(*pgx.ConnConfig)) (*pgx.Conn, error) {
	config := s.config.ConnConfig.Copy()
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connect.Timeout) // pgx gives it to each address in turn.
	const lookupAndHooks = 2
	ctx, cancel := connect.Within(ctx, time.Duration(1+len(config.Fallbacks)+lookupAndHooks)*config.ConnectTimeout)
	defer cancel()
	if s.config.BeforeConnect != nil {
		if err := s.config.BeforeConnect(ctx, config); err != nil {
			return nil, err
		}
	}
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "tailrace"
	}
	if adjust != nil {
		adjust(config)
	}
	c, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, connectError{err}
	}
	if s.config.AfterConnect != nil {
		if err := s.config.AfterConnect(ctx, c); err != nil {
			hangUp(c)
			return nil, err
		}
	}
	return c, nil
}

// connectError puts pgx's line for each address and TLS mode into one.
type connectError struct{ error }

func (e connectError) Unwrap() error { return e.error }

func (e connectError) Error() string {
	lines := slices.Compact(strings.Split(e.error.Error(), "\n\t"))
	return strings.ReplaceAll(strings.Join(lines, "; "), ":; ", ": ")
}

// hangUp closes the socket too, since pgx otherwise lingers over a connection that has failed.
func hangUp(c *pgx.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), closeLimit)
	defer cancel()
	_, _ = c.Close(ctx), c.PgConn().Conn().Close() // The server rolls back either way.
}

func (s *server) connect(ctx context.Context, _ bool) (sqlqueue.Conn, error) {
	c, err := s.dial(ctx, nil)
	if err != nil {
		return nil, err
	}
	return &conn{c}, nil
}

type conn struct{ *pgx.Conn }

func (c *conn) Close() { hangUp(c.Conn) }

func (c *conn) Run(ctx context.Context, statements []sqlqueue.Statement) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(silenceLimit+time.Duration(bytesIn(statements)/slowestTransfer)*time.Second, func() { cancel(errSilent) })
	defer watchdog.Stop()
	var err error
	if statements[0].Script {
		_, err = c.Exec(ctx, statements[0].SQL)
	} else {
		err = batcher{c}.run(ctx, statements, func() { watchdog.Reset(silenceLimit) })
	}
	if err != nil && errors.Is(context.Cause(ctx), errSilent) {
		return errSilent
	}
	return err
}

func bytesIn(statements []sqlqueue.Statement) (total int) {
	for _, statement := range statements {
		for _, arg := range statement.Args {
			value, _ := arg.([]byte)
			total += len(value)
		}
	}
	return total
}

// batcher sends statements in one round trip.
type batcher struct {
	to interface {
		SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults
	}
}

func (b batcher) Run(ctx context.Context, statements []sqlqueue.Statement) error {
	return b.run(ctx, statements, func() {})
}

func (b batcher) run(ctx context.Context, statements []sqlqueue.Statement, heard func()) error {
	var batch pgx.Batch
	for _, statement := range statements {
		queued := batch.Queue(statement.SQL, statement.Args...)
		if statement.Read == nil {
			continue
		}
		queued.Query(func(rows pgx.Rows) error {
			for rows.Next() {
				heard()
				if err := statement.Read(rows); err != nil {
					return err
				}
			}
			return rows.Err()
		})
	}
	return b.to.SendBatch(ctx, &batch).Close()
}

// listen passes on notifications until ctx ends. Polling covers the gaps, so its failures are nobody's.
func (s *server) listen(ctx context.Context, filled func(queue string)) {
	for schedule := intake.NewBackOff(); ; {
		_ = s.listenOnce(ctx, func(queue string) {
			schedule.Reset()
			filled(queue)
		})
		if !intake.Sleep(ctx, schedule.NextBackOff()) {
			return
		}
	}
}

func (s *server) listenOnce(ctx context.Context, filled func(queue string)) error {
	c, err := s.dial(ctx, func(config *pgx.ConnConfig) {
		config.OnNotification = func(_ *pgconn.PgConn, n *pgconn.Notification) { filled(n.Payload) }
	})
	if err != nil {
		return err
	}
	defer hangUp(c)
	// Asking again after each wait shows that the connection still works.
	for first := true; ; first = false {
		if err := (&conn{c}).Run(ctx, []sqlqueue.Statement{{SQL: `LISTEN ` + channel, Script: true}}); err != nil {
			return fmt.Errorf("listen: %w", err)
		}
		if first {
			filled("")
		}
		waiting, cancel := context.WithTimeout(ctx, silenceLimit)
		for c.PgConn().WaitForNotification(waiting) == nil { //nolint:revive // The hook above has each.
		}
		cancel()
	}
}
