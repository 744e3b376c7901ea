package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	scanPage = 2000
	// lockWait outlasts the session of a replay that was killed.
	lockWait = 20 * time.Second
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
		locked, unlock, err := k.lock(ctx, name)
		if err != nil {
			return err
		}
		defer unlock()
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

// lock keeps two operators from taking the same letters. It is membership of a
// consumer group: whoever has the first partition of the removals topic holds it.
func (k *kafka) lock(ctx context.Context, parking string) (locked context.Context, unlock func(), err error) {
	name := removalsTopic(parking)
	if t, err := k.ensure(ctx, name, keeping(1)); err != nil {
		return nil, nil, err
	} else if t.forbids(kadm.OpWrite) {
		return nil, nil, fmt.Errorf("this user may not write to topic %q, which says which letters were replayed", name)
	} else if t.settings != nil && !t.keepsEverything() {
		return nil, nil, fmt.Errorf("topic %q would forget which letters were replayed: %s", name, k.alterCommand(name, keepingSettings))
	}
	locked, lose := context.WithCancelCause(ctx)
	connected, hangUp := context.WithCancel(k.open)
	acquired := make(chan struct{}, 1)
	onLoss := func(_ context.Context, _ *kgo.Client, lost map[string][]int32) {
		if slices.Contains(lost[name], 0) {
			lose(fmt.Errorf("lost the lock on %q", parking))
		}
	}
	client, err := k.newClient(connected,
		kgo.ConsumerGroup(name), kgo.ConsumeTopics(name), kgo.DisableAutoCommit(), kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()),
		kgo.SessionTimeout(k.config.SessionTimeout), kgo.HeartbeatInterval(250*time.Millisecond),
		kgo.OnPartitionsRevoked(onLoss), kgo.OnPartitionsLost(onLoss),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, assigned map[string][]int32) {
			if slices.Contains(assigned[name], 0) {
				wake.Up(acquired)
			}
		}),
		kgo.WithHooks(groupErrors(func(err error) {
			if isFatal(err) {
				lose(fmt.Errorf("cannot join group %q, which is the lock on %q: %w", name, parking, err))
			}
		})),
	)
	unlock = func() {
		defer hangUp()
		defer lose(nil)
		defer time.AfterFunc(commitTimeout, hangUp).Stop()
		if client != nil {
			client.Close()
		}
	}
	if err == nil {
		select {
		case <-acquired:
			return locked, unlock, nil
		case <-locked.Done():
			err = context.Cause(locked)
		case <-time.After(lockWait):
			err = fmt.Errorf("someone else is replaying %q; try again later", parking)
		}
	}
	unlock()
	return nil, nil, err
}

type groupErrors func(error)

func (report groupErrors) OnGroupManageError(err error) { report(err) }
