package sqlqueue

import (
	"context"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

var _ driver.Journal = (*Driver)(nil)

const (
	journalAge = 24 * time.Hour
	// journalRecords bounds all subscriptions' journals together.
	journalRecords = 200_000
	journalPage    = 2000
	// journalPoll is how soon another process's record is seen. This one's are seen at once.
	journalPoll = time.Second
)

// Append implements [driver.Journal].
func (d *Driver) Append(ctx context.Context, sub driver.Subscription, record []byte) error {
	err := do(ctx, d.clerk, writes, func(db *session) {
		db.serialize() // Ids are then committed in order, so no reader passes one that is yet to come.
		db.exec(`INSERT INTO tailrace_journal (queue, written_at, record) VALUES ($1, {now}, $2)`, sub.Queue, record)
		// Ids and times rise together, so the old records are among the first few.
		db.exec(`DELETE FROM tailrace_journal WHERE id IN (SELECT id FROM tailrace_journal ORDER BY id LIMIT 4)
			AND (written_at < {now} - $1 OR id <= (SELECT max(id) FROM tailrace_journal) - $2)`, journalAge.Milliseconds(), journalRecords)
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	close(d.appended)
	d.appended = make(chan struct{})
	return err
}

type journalRow struct {
	id     int64
	record []byte
}

// Tail implements [driver.Journal].
func (d *Driver) Tail(ctx context.Context, sub driver.Subscription, visit func([]byte)) error {
	poll := time.NewTicker(journalPoll)
	defer poll.Stop()
	for last := int64(0); ; {
		d.mu.Lock()
		appended := d.appended
		d.mu.Unlock()
		after := last
		page, err := call(ctx, d.clerk, reads, func(db *session, page *[]journalRow) error {
			const query = `SELECT id, record FROM tailrace_journal WHERE queue = $1 AND id > $2 AND written_at >= {now} - $3 ORDER BY id LIMIT $4`
			db.each(query, []any{sub.Queue, after, journalAge.Milliseconds(), journalPage}, func(r Row) error {
				var next journalRow
				err := r.Scan(&next.id, &next.record)
				*page = append(*page, next)
				return err
			})
			return nil
		})
		if err != nil {
			return err
		}
		for _, r := range page {
			visit(r.record)
			last = r.id
		}
		if len(page) < journalPage {
			select {
			case <-appended:
			case <-poll.C:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}
