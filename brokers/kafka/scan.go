package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	scanPage = 2000
	// removalTime is what an interrupted scan takes to note what it has removed.
	removalTime = 20 * time.Second
)

func (k *kafka) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	name := escape(queue)
	if !alwaysParks(queue) {
		if _, err := k.ensure(ctx, replayTopic(queue), nil); err == nil {
			return driver.NotParkingError(queue)
		}
	}
	if _, err := k.ensure(ctx, name, nil); err != nil {
		return err
	}
	if mode == driver.Take {
		l, err := k.lock(ctx, name)
		if err != nil {
			return err
		}
		defer k.unlock(l)
		locked, lose := context.WithCancelCause(ctx)
		defer lose(nil)
		defer context.AfterFunc(l.held, func() { lose(k.orClosed(context.Cause(l.held))) })()
		ctx = locked
	}
	letters, err := k.survey(ctx, name)
	if err != nil {
		return err
	}
	// Letters can be stored behind an open transaction, so the read waits for that to end.
	unread, unreached := k.boundsBy(ctx, k.admin.ListEndOffsets, name)
	if len(unread) == 0 {
		return unreached
	}
	for id, held := range unread {
		unread[id] = span{letters.removed(id.index).firstAbsent(held.start), held.end}
	}
	err = k.read(ctx, unread, func(_ string, records []*kgo.Record) error {
		if len(letters.removals) > 0 {
			records = slices.DeleteFunc(records, func(r *kgo.Record) bool { return letters.removed(r.Partition).has(r.Offset) })
		}
		for page := range slices.Chunk(records, scanPage) {
			if err := cmp.Or(k.visitPage(ctx, letters, page, mode, visit), ctx.Err()); err != nil {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, context.Canceled) {
		return cmp.Or(context.Cause(ctx), err)
	}
	if err == nil && unreached != nil {
		return fmt.Errorf("%w: a partition of topic %q is out of reach: %w", driver.ErrIncomplete, name, unreached)
	}
	return err
}

func (k *kafka) visitPage(ctx context.Context, letters survey, page []*kgo.Record, mode driver.ScanMode, visit driver.Visitor) error {
	messages := make([]deadletter.Envelope, len(page))
	for i, record := range page {
		messages[i] = fromRecord(record)
	}
	remove, err := visit(messages)
	if mode != driver.Take || len(remove) == 0 {
		return err
	}
	removed := make([]*kgo.Record, len(remove))
	for i, index := range slices.Sorted(slices.Values(remove)) {
		removed[i] = page[index]
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removalTime)
	defer cancel()
	if err := k.recordRemoval(ctx, letters, removed); err != nil {
		return fmt.Errorf("%d letters were sent on, but are still listed: %w", len(removed), err)
	}
	return err
}
