package sqlite

import (
	_ "embed"
	"errors"
	"strings"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

//go:embed schema_v1.sql
var schemaV1 string

var dialect = sqlqueue.Dialect{
	Busy: isBusy,
	// A file is never out of reach. The wait is for other writers, who will finish.
	CloseTimeout: 30 * time.Second,
	Migrations:   []string{schemaV1},
	SchemaExists: `SELECT count(*) > 0 FROM sqlite_schema WHERE name = 'tailrace_schema'`,
	Begin:        []sqlqueue.Statement{{SQL: `BEGIN IMMEDIATE`}},
	Macros: strings.NewReplacer(
		"{now}", `CAST(round(unixepoch('subsec') * 1000) AS INTEGER)`,
		"{in $1}", `IN (SELECT value FROM json_each($1))`,
		"{skip locked}", ""),
	Insert:  insert,
	Claim:   claim,
	Changes: `PRAGMA data_version`,
	Checks: []sqlqueue.Check{{
		Query: `SELECT 'journal_mode' FROM pragma_journal_mode WHERE journal_mode <> 'wal'`,
		Finding: driver.Finding{
			Check: "journal-mode", Severity: driver.SeverityWarning,
			Problem: "the file is not in WAL mode, so any reader holds up every commit, and a power cut can undo the last one",
			Fix:     "Run PRAGMA journal_mode = WAL on the file, and set no other mode where it is opened.",
		},
	}},
}

func isBusy(err error) bool {
	const primaryCode = 0xff
	failure, ok := errors.AsType[*sqlite.Error](err)
	return ok && failure.Code()&primaryCode == sqlite3.SQLITE_BUSY
}

func insert(targets, name string, bodies []sqlqueue.Body, stored func(sqlqueue.Row) error) []sqlqueue.Statement {
	query := `INSERT INTO tailrace_sends (due, size, envelope, payload) VALUES (
		(SELECT json_group_object(name, CASE WHEN kind = 'parking' AND $2 = 0 THEN 0 ELSE {now} + $2 END) FROM (` + targets + `)), $3, $4, $5)`
	statements := make([]sqlqueue.Statement, 0, len(bodies)+1)
	for _, b := range bodies {
		var payload any // A nil slice would be stored as an empty one.
		if b.Payload != nil {
			payload = b.Payload
		}
		statements = append(statements, sqlqueue.Statement{SQL: query, Args: []any{name, b.Delay, b.Size(), string(b.Envelope), payload}})
	}
	// This comes last, since a caller's transaction that reads first cannot wait for the write lock.
	return append(statements, sqlqueue.Statement{SQL: `SELECT name FROM (` + targets + `)`, Args: []any{name}, Read: stored})
}

var selectDue = `SELECT m.id, m.deliveries, b.envelope, b.payload, b.payload IS NULL, m.size
	FROM tailrace_messages m CROSS JOIN tailrace_bodies b ON b.id = m.id
	WHERE m.queue = $1 AND m.due_at <= {now} + $2 AND ` + sqlqueue.Free("$1") + ` AND EXISTS (SELECT 1 FROM tailrace_leases WHERE id = $3)
	ORDER BY m.due_at, m.id LIMIT $4`

func claim(c sqlqueue.Claim, read func(sqlqueue.Row) error) []sqlqueue.Statement {
	page := &claimedPage{}
	return []sqlqueue.Statement{
		{SQL: selectDue, Args: []any{c.Queue, c.Ahead, c.Lease, c.Limit}, Read: func(row sqlqueue.Row) error {
			page.row = row
			return read(page)
		}},
		{SQL: `UPDATE tailrace_messages SET owner = $2, deliveries = deliveries + 1 WHERE id {in $1}`, Args: []any{&page.ids, c.Lease}},
	}
}

// claimedPage notes the rows that are read through it, and ends their query when they fill a page.
type claimedPage struct {
	row         sqlqueue.Row
	ids         []int64
	size, bytes int
}

func (p *claimedPage) Scan(destinations ...any) error {
	if p.bytes >= sqlqueue.PageBytes {
		return errEnough
	}
	if err := p.row.Scan(append(destinations, &p.size)...); err != nil {
		return err
	}
	p.ids, p.bytes = append(p.ids, *destinations[0].(*int64)), p.bytes+p.size //nolint:forcetypeassert // The id comes first.
	return nil
}
