package sqlqueue

import (
	"context"
	"database/sql"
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
	_, err := call(ctx, d, writes, func(db *session) (id int64, err error) {
		const insert = `INSERT INTO tailrace_journal (queue, written_at, record) VALUES ($1, $2, $3) RETURNING id`
		if err := db.row(insert, sub.Queue, db.now, record).into(&id); err != nil {
			return 0, err
		}
		// Ids and times rise together, so the old records are among the first few.
		return id, db.exec(`DELETE FROM tailrace_journal WHERE id IN (SELECT id FROM tailrace_journal ORDER BY id LIMIT 4)
			AND (written_at < $1 OR id <= $2)`, db.now-journalAge.Milliseconds(), id-journalRecords)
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
		page, err := call(ctx, d, reads, func(db *session) (page []journalRow, err error) {
			if err := db.readClock(); err != nil {
				return nil, err
			}
			const query = `SELECT id, record FROM tailrace_journal WHERE queue = $1 AND id > $2 AND written_at >= $3 ORDER BY id LIMIT $4`
			err = db.each(query, []any{sub.Queue, after, db.now - journalAge.Milliseconds(), journalPage}, func(rows *sql.Rows) error {
				page = append(page, journalRow{})
				return rows.Scan(&page[len(page)-1].id, &page[len(page)-1].record)
			})
			return page, err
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
