package redis

import (
	"context"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	journalAge     = 24 * time.Hour
	journalRecords = 100_000
	// tailBlock is short of replyTimeout, so that a silent connection is noticed.
	tailBlock = 3 * time.Second
)

func (r *redis) Append(ctx context.Context, sub driver.Subscription, record []byte) error {
	return r.all(ctx, journalScript.call([]string{r.keys.journal(sub.Queue)}, record, int(journalAge.Seconds()), journalRecords))
}

func (r *redis) Tail(ctx context.Context, sub driver.Subscription, visit func([]byte)) error {
	reader := r.dedicated(ctx)
	defer reader.end(nil)
	key := r.keys.journal(sub.Queue)
	for last := "0"; ; {
		reply, err := reader.ask(command("XREAD", "COUNT", mostBatch, "BLOCK", tailBlock.Milliseconds(), "STREAMS", key, last))
		if err != nil {
			return err
		}
		for _, e := range readEntries(streamOf(reply, key)) {
			visit([]byte(e.field(1)))
			last = e.id
		}
	}
}
