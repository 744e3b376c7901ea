package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

var (
	_ driver.Inspector = (*Driver)(nil)
	_ driver.Pauser    = (*Driver)(nil)
	_ driver.Drainer   = (*Driver)(nil)
	_ driver.Examiner  = (*Driver)(nil)
)

// These count the messages of the queue q.
var (
	countAll     = `(SELECT count(*) FROM tailrace_messages WHERE queue = q.name)`
	countReady   = `(SELECT count(*) FROM tailrace_messages WHERE queue = q.name AND due_at <= {now} AND ` + Free("q.name") + `)`
	countWaiting = `(SELECT count(*) FROM tailrace_messages WHERE queue = q.name AND due_at > {now})`

	selectQueues = `SELECT name, kind = 'parking', coalesce(parks_in, ''),
		CASE kind WHEN 'parking' THEN ` + countAll + ` ELSE ` + countReady + ` END,
		CASE kind WHEN 'parking' THEN 0 ELSE ` + countWaiting + ` END FROM tailrace_queues q`
)

func queueColumns(q *driver.Queue) []any {
	return []any{&q.Name, &q.Parking, &q.ParksIn, &q.Depth, &q.Waiting}
}

// Stats implements [driver.Driver].
func (d *Driver) Stats(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	query := `SELECT ` + countReady + `, ` + countWaiting + `, (SELECT count(*) FROM tailrace_messages WHERE queue = $2)
		FROM tailrace_queues q WHERE name = $1`
	return askAbout(ctx, d.counter, reads, query, []any{sub.Queue, sub.DeadLetterQueue}, func(stats *driver.Stats) []any {
		return []any{&stats.Ready, &stats.Waiting, &stats.Parked}
	})
}

// Queue implements [driver.Inspector].
func (d *Driver) Queue(ctx context.Context, name string) (driver.Queue, error) {
	return askAbout(ctx, d.counter, reads, selectQueues+` WHERE name = $1`, []any{name}, queueColumns)
}

// Queues implements [driver.Inspector].
func (d *Driver) Queues(ctx context.Context) ([]driver.Queue, error) {
	queues, err := call(ctx, d.counter, reads, func(db *session, queues *[]driver.Queue) error {
		db.each(selectQueues, nil, func(r Row) error {
			*queues = append(*queues, driver.Queue{})
			return r.Scan(queueColumns(&(*queues)[len(*queues)-1])...)
		})
		return nil
	})
	if isEmpty(err) {
		return nil, nil
	}
	return queues, err
}

// SetPaused implements [driver.Pauser].
func (d *Driver) SetPaused(ctx context.Context, queue string, paused bool) error {
	const update = `UPDATE tailrace_queues SET paused = $2 WHERE name = $1 AND parks_in IS NOT NULL RETURNING paused`
	_, err := askAbout(ctx, d.clerk, writes, update, []any{queue, paused}, oneColumn[bool])
	return err
}

// Paused implements [driver.Pauser].
func (d *Driver) Paused(ctx context.Context, queue string) (bool, error) {
	paused, err := askAbout(ctx, d.clerk, reads, `SELECT paused FROM tailrace_queues WHERE name = $1`, []any{queue}, oneColumn[bool])
	if errors.Is(err, driver.ErrQueueNotFound) {
		return false, nil
	}
	return paused, err
}

// Drain implements [driver.Drainer]. A retry that is not acknowledged keeps its time.
func (d *Driver) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	const beyondAnyDelay = 2 * (math.MaxInt64 / int64(time.Millisecond))
	return d.consume(ctx, &stream{queue: sub.Queue, window: window, ahead: beyondAnyDelay})
}

var orphans = Check{
	Query: `SELECT DISTINCT queue FROM tailrace_messages WHERE queue NOT IN (SELECT name FROM tailrace_queues)`,
	Finding: driver.Finding{
		Check: "orphaned-messages", Severity: driver.SeverityWarning,
		Problem: "the queue was deleted from tailrace_queues, but its messages are still stored, where nothing reads them",
		Fix:     "Start the route that declares this queue, or delete its rows from tailrace_messages.",
	},
}

// Examine implements [driver.Examiner].
func (d *Driver) Examine(ctx context.Context) ([]driver.Finding, error) {
	var findings []driver.Finding
	for _, check := range slices.Concat(d.dialect.Checks, []Check{orphans}) {
		subjects, err := call(ctx, d.counter, reads, func(db *session, subjects *[]string) error {
			db.each(check.Query, nil, collect(subjects))
			return nil
		})
		if isEmpty(err) {
			return nil, nil
		} else if err != nil {
			return nil, fmt.Errorf("checking for %s: %w", check.Finding.Check, err)
		}
		for _, check.Finding.Subject = range subjects {
			findings = append(findings, check.Finding)
		}
	}
	return findings, nil
}
