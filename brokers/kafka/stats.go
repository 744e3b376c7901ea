package kafka

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// bounds returns the offsets that each partition of some topics holds, up to the first open transaction.
// With an error it returns those that it could learn.
func (k *kafka) bounds(ctx context.Context, names ...string) (map[partitionID]span, error) {
	// A leader that has just moved is found once the client's metadata has aged.
	const tries, pause = 6, 150 * time.Millisecond
	for try := 1; ; try++ {
		all, err := k.askBounds(ctx, names)
		if try == tries || !kerr.IsRetriable(err) || isUnknownTopic(err) {
			return all, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return all, err
		}
	}
}

func (k *kafka) askBounds(ctx context.Context, names []string) (map[partitionID]span, error) {
	var starts kadm.ListedOffsets
	var startErr error
	var asking sync.WaitGroup
	asking.Go(func() { starts, startErr = k.admin.ListStartOffsets(ctx, names...) })
	ends, endErr := k.admin.ListCommittedOffsets(ctx, names...)
	asking.Wait()
	all := map[partitionID]span{}
	ends.Each(func(end kadm.ListedOffset) {
		if start, found := starts.Lookup(end.Topic, end.Partition); found && start.Err == nil && end.Err == nil {
			all[partitionID{end.Topic, end.Partition}] = span{start.Offset, max(start.Offset, end.Offset)}
		}
	})
	return all, k.orClosed(cmp.Or(startErr, endErr, starts.Error(), ends.Error()))
}

// position is where a group stands on a partition.
type position struct {
	progress
	span
}

func (k *kafka) positions(ctx context.Context, sub driver.Subscription, names []string, bounds map[partitionID]span) (map[partitionID]position, error) {
	committed, err := k.admin.FetchOffsets(ctx, groupID(sub))
	if err = cmp.Or(err, committed.Error()); err != nil && !errors.Is(err, kerr.GroupIDNotFound) {
		return nil, k.orClosed(err)
	}
	first, err := k.firstOffsets(ctx, sub, names)
	if err != nil {
		return nil, err
	}
	all := map[partitionID]position{}
	for id, held := range bounds {
		from := parseProgress(max(held.start, first[id]), "")
		if commit, found := committed.Lookup(id.topic, id.index); found && commit.At >= 0 {
			from = parseProgress(commit.At, commit.Metadata)
			from.finished.add(0, held.start)
		}
		all[id] = position{from, held}
	}
	return all, nil
}

// firstOffsets returns where a new group begins, if that is not at the earliest record.
func (k *kafka) firstOffsets(ctx context.Context, sub driver.Subscription, names []string) (map[partitionID]int64, error) {
	first, source := map[partitionID]int64{}, escape(sub.Topic)
	if k.config.Start.IsZero() || !slices.Contains(names, source) {
		return first, nil
	}
	listed, err := k.admin.ListOffsetsAfterMilli(ctx, k.config.Start.UnixMilli(), source)
	for index, offset := range listed[source] {
		first[partitionID{source, index}] = offset.Offset
	}
	return first, cmp.Or(err, listed.Error())
}

// Stats is as of the group's last commit. A retry counts as waiting until it is delivered.
func (k *kafka) Stats(ctx context.Context, sub driver.Subscription) (stats driver.Stats, err error) {
	if _, err := k.ensure(ctx, replayTopic(sub.Queue), nil); err != nil {
		return stats, err
	}
	bounds, err := k.bounds(ctx, consumedTopics(sub)...)
	if err != nil {
		return stats, err
	}
	positions, err := k.positions(ctx, sub, consumedTopics(sub), bounds)
	if err != nil {
		return stats, err
	}
	for id, p := range positions {
		count := &stats.Ready
		if slices.Contains(retryTopics(sub), id.topic) {
			count = &stats.Waiting
		}
		*count += max(0, p.finished.absent(p.start, p.end)-p.lent)
	}

	letters, err := k.survey(ctx, parkingTopic(sub))
	if errors.Is(err, driver.ErrQueueNotFound) {
		return stats, nil
	}
	for index, held := range letters.held {
		stats.Parked += letters.removed[index].absent(held.start, held.end)
	}
	return stats, err
}
