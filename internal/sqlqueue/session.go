package sqlqueue

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
)

// session is one connection with its prepared statements. Statements get no
// deadline: they are short, and interrupting one would fail its whole batch.
type session struct {
	dialect    *Dialect
	conn       *sql.Conn
	statements map[string]*sql.Stmt
	// now is the database's time at the start of the transaction.
	now int64
	// filled notes the queues that the transaction has added to.
	filled map[string]bool
}

// errNoSchema means that nothing was ever declared in this database.
var errNoSchema = errors.New("it holds no Tailrace queues")

// openSession connects, and brings an existing schema up to date.
func openSession(ctx context.Context, dialect *Dialect, create bool) (*session, error) {
	conn, err := dialect.Connect(ctx, create)
	if err != nil {
		return nil, err
	}
	s := &session{dialect: dialect, conn: conn, statements: map[string]*sql.Stmt{}, filled: map[string]bool{}}
	version, err := s.schemaVersion()
	switch {
	case err != nil:
	case version == 0 && !create:
		err = errNoSchema
	case version < len(dialect.Migrations):
		err = s.transact(s.migrate)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) schemaVersion() (version int, err error) {
	var exists bool
	if err := s.row(s.dialect.SchemaExists).into(&exists); err != nil || !exists {
		return 0, err
	}
	if err := s.row(`SELECT version FROM tailrace_schema`).into(&version); err != nil {
		return 0, err
	}
	if known := len(s.dialect.Migrations); version > known {
		return 0, fmt.Errorf("its schema is version %d, and this Tailrace knows only %d: upgrade Tailrace", version, known)
	}
	return version, nil
}

func (s *session) migrate() error {
	version, err := s.schemaVersion() // Another process may have got here first.
	if err != nil {
		return err
	}
	for _, script := range s.dialect.Migrations[version:] {
		if _, err := s.conn.ExecContext(context.Background(), script); err != nil {
			return err
		}
	}
	return s.exec(`UPDATE tailrace_schema SET version = $1`, len(s.dialect.Migrations))
}

func (s *session) transact(work func() error) error {
	if err := s.exec(s.dialect.Begin); err != nil {
		return err
	}
	clear(s.filled)
	err := s.readClock()
	if err == nil {
		err = work()
	}
	if err == nil {
		err = s.exec(`COMMIT`)
	}
	if err != nil {
		_ = s.exec(`ROLLBACK`) // Some errors have rolled back already.
	}
	return err
}

func (s *session) readClock() error { return s.row(s.dialect.Now).into(&s.now) }

func (s *session) prepare(query string) (statement *sql.Stmt, err error) {
	if statement = s.statements[query]; statement == nil {
		if statement, err = s.conn.PrepareContext(context.Background(), query); err == nil {
			s.statements[query] = statement
		}
	}
	return statement, err
}

func (s *session) exec(query string, args ...any) error {
	statement, err := s.prepare(query) //nolint:sqlclosecheck // See close.
	if err == nil {
		_, err = statement.ExecContext(context.Background(), args...)
	}
	return err
}

// errEnough ends a query early, without failing it.
var errEnough = errors.New("enough rows")

func (s *session) each(query string, args []any, read func(*sql.Rows) error) error {
	statement, err := s.prepare(query) //nolint:sqlclosecheck // See close.
	if err != nil {
		return err
	}
	rows, err := statement.QueryContext(context.Background(), args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := read(rows); errors.Is(err, errEnough) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return rows.Err()
}

type rowQuery struct {
	session *session
	query   string
	args    []any
}

func (s *session) row(query string, args ...any) rowQuery { return rowQuery{s, query, args} }

// into scans the row. Without one, it leaves the destinations as they are.
func (q rowQuery) into(destinations ...any) error {
	return q.session.each(q.query, q.args, func(rows *sql.Rows) error { return rows.Scan(destinations...) })
}

func (s *session) close() {
	for _, statement := range s.statements {
		_ = statement.Close() // Nothing is pending on it.
	}
	Discard(s.conn)
}

// Discard closes a connection for good. Back in a caller's pool, it would keep the driver's settings.
func Discard(conn *sql.Conn) {
	_ = conn.Raw(func(any) error { return driver.ErrBadConn }) // That is the request, and also the answer.
}
