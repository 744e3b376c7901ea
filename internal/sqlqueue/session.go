package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// session gathers statements for one connection, and sends them when their results are needed.
type session struct {
	ctx      context.Context //nolint:containedctx // It is the connection's lifetime.
	dialect  *Dialect
	conn     Runner
	expanded map[string]string
	pending  []Statement
	// inserts are the pending sends, merged by destination.
	inserts []*insert
	// filled notes the queues that the transaction has added to, and removed counts what it has removed.
	filled  map[string]bool
	removed int
	// grace is how long after its end a lease is still respected.
	grace func() time.Duration
}

func newSession(ctx context.Context, dialect *Dialect, conn Runner) *session {
	return &session{ctx: ctx, dialect: dialect, conn: conn, expanded: map[string]string{}, filled: map[string]bool{}}
}

// errNoSchema means that nothing was ever declared in this database.
var errNoSchema = errors.New("it holds no Tailrace queues")

// isEmpty reports whether an error means that nothing was ever declared.
func isEmpty(err error) bool { return errors.Is(err, ErrNoDatabase) || errors.Is(err, errNoSchema) }

// prepareSchema brings an existing schema up to date.
func (s *session) prepareSchema(create bool) error {
	version, err := s.schemaVersion()
	switch {
	case err != nil:
		return err
	case version == 0 && !create:
		return errNoSchema
	case version < len(s.dialect.Migrations):
		return s.write(s.migrate)
	}
	return nil
}

func (s *session) schemaVersion() (version int, err error) {
	var exists bool
	s.each(s.dialect.SchemaExists, nil, into(&exists))
	if err := s.sync(); err != nil || !exists {
		return 0, err
	}
	s.each(`SELECT version FROM tailrace_schema`, nil, into(&version))
	if err := s.sync(); err != nil {
		return 0, err
	}
	if known := len(s.dialect.Migrations); version > known {
		return 0, fmt.Errorf("its schema is version %d, and this Tailrace knows only %d: upgrade Tailrace", version, known)
	}
	return version, nil
}

func (s *session) migrate() error {
	s.serialize()
	version, err := s.schemaVersion() // Another process may have got here first.
	if err != nil {
		return err
	}
	for _, script := range s.dialect.Migrations[version:] {
		s.pending = append(s.pending, Statement{SQL: script, Script: true})
		if err := s.sync(); err != nil {
			return err
		}
	}
	s.exec(`UPDATE tailrace_schema SET version = $1`, len(s.dialect.Migrations))
	return nil
}

func (s *session) write(work func() error) error {
	return s.dialect.WriteLock.hold(func() error { return s.transact(s.dialect.Begin, work) })
}

func (s *session) read(work func() error) error { return s.transact(s.dialect.BeginRead, work) }

func (s *session) transact(begin []Statement, work func() error) error {
	clear(s.filled)
	s.removed = 0
	s.add(begin...)
	err := work()
	if err == nil {
		s.addInserts()
		if begin != nil {
			s.exec(`COMMIT`)
		}
		err = s.sync()
	}
	s.pending, s.inserts = nil, nil
	if err != nil && begin != nil && s.dialect.Busy(err) { // After any other error the connection is closed.
		s.exec(`ROLLBACK`)
		_ = s.sync() // It may not have begun.
	}
	return err
}

func (s *session) serialize() {
	if s.dialect.Serialize != "" {
		s.exec(s.dialect.Serialize)
	}
}

func (s *session) add(statements ...Statement) {
	for _, statement := range statements {
		expanded, known := s.expanded[statement.SQL]
		if !known {
			expanded = s.dialect.Macros.Replace(statement.SQL)
			s.expanded[statement.SQL] = expanded
		}
		statement.SQL = expanded
		s.pending = append(s.pending, statement)
	}
}

func (s *session) exec(query string, args ...any) { s.add(Statement{SQL: query, Args: args}) }

// each has read called for each row, by the next sync or the commit.
func (s *session) each(query string, args []any, read func(Row) error) {
	s.add(Statement{SQL: query, Args: args, Read: read})
}

// into reads a row. Without one, the destinations stay as they are.
func into(destinations ...any) func(Row) error {
	return func(r Row) error { return r.Scan(destinations...) }
}

// collect reads rows of one column.
func collect[T any](values *[]T) func(Row) error {
	return func(r Row) error {
		var value T
		err := r.Scan(&value)
		*values = append(*values, value)
		return err
	}
}

// sync runs what is pending.
func (s *session) sync() error {
	s.addInserts()
	pending := s.pending
	if s.pending = nil; len(pending) == 0 {
		return nil
	}
	return s.conn.Run(s.ctx, pending)
}
