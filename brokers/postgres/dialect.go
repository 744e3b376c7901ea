package postgres

import (
	_ "embed"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

//go:embed schema_v1.sql
var schemaV1 string

const channel = "tailrace"

// Settings last for one transaction, so that none leaks through a connection pooler.
const (
	// A queue's size swings too fast for statistics. A plan made for an empty
	// table would be kept, and would read all of a full one for each batch.
	settings = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('enable_sort', 'off', true),
		set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
		set_config('jit', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
		set_config('plan_cache_mode', 'force_generic_plan', true),` +
		// The locks of a client that has vanished must go. PostgreSQL 17 added the second of these.
		`set_config('idle_in_transaction_session_timeout', '10s', true),
		CASE WHEN current_setting('transaction_timeout', true) IS NOT NULL THEN set_config('transaction_timeout', '60s', true) END`
	durably = `, CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END`
)

var dialect = sqlqueue.Dialect{
	Busy:         isBusy,
	CloseTimeout: 10 * time.Second,
	Migrations:   []string{schemaV1},
	// Unlike to_regclass, a query of the catalog sees what was committed while this transaction waited.
	SchemaExists: `SELECT EXISTS (SELECT FROM pg_tables WHERE tablename = 'tailrace_schema' AND schemaname = ANY (current_schemas(false)))`,
	Begin:        []sqlqueue.Statement{{SQL: `BEGIN ISOLATION LEVEL READ COMMITTED`}, {SQL: settings + durably}},
	BeginRead:    []sqlqueue.Statement{{SQL: `BEGIN ISOLATION LEVEL READ COMMITTED`}, {SQL: settings}},
	Serialize:    `SELECT pg_advisory_xact_lock(x'7461696c72616365'::bigint)`, // "tailrace"
	Macros: strings.NewReplacer(
		// As a subquery it is computed once, and can bound a scan of an index.
		"{now}", `(SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint)`,
		"{in $1}", `= ANY ($1::bigint[])`,
		"{skip locked}", `FOR UPDATE SKIP LOCKED`),
	Insert: insert,
	Claim:  claim,
	Notify: `SELECT pg_notify('` + channel + `', $1)`,
	Checks: checks,
}

func isBusy(err error) bool {
	const deadlock, lockTimeout = "40P01", "55P03"
	failure, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (failure.Code == deadlock || failure.Code == lockTimeout)
}

// lendDue updates by ctid, which passes over a row that has changed since the statement
// began. Its new owner may be too new to be among the leases that the statement sees.
var lendDue = `WITH due AS (
		SELECT ctid, id, due_at, size FROM tailrace_messages
		WHERE queue = $1 AND due_at <= {now} + $2 AND ` + sqlqueue.Free("$1") + ` AND EXISTS (SELECT FROM tailrace_leases WHERE id = $3)
		ORDER BY due_at, id LIMIT $4 {skip locked}),
	page AS (
		SELECT ctid FROM (SELECT ctid, sum(size) OVER (ORDER BY due_at, id ROWS UNBOUNDED PRECEDING) - size AS before FROM due) sized
		WHERE before < $5),
	lent AS (
		UPDATE tailrace_messages SET owner = $3, deliveries = deliveries + 1 WHERE ctid = ANY (ARRAY(SELECT ctid FROM page))
		RETURNING id, due_at, deliveries)
	SELECT id, deliveries - 1, envelope, payload, payload IS NULL
	FROM (SELECT * FROM lent ORDER BY due_at, id OFFSET 0) m JOIN tailrace_bodies USING (id) ORDER BY m.due_at, m.id`

func claim(c sqlqueue.Claim, read func(sqlqueue.Row) error) []sqlqueue.Statement {
	return []sqlqueue.Statement{{SQL: lendDue, Args: []any{c.Queue, c.Ahead, c.Lease, c.Limit, sqlqueue.PageBytes}, Read: read}}
}
