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
	return k.boundsBy(ctx, k.admin.ListCommittedOffsets, names...)
}

type offsetLister func(ctx context.Context, topics ...string) (kadm.ListedOffsets, error)

func (k *kafka) boundsBy(ctx context.Context, listEnds offsetLister, names ...string) (map[partitionID]span, error) {
	if len(names) == 0 { // Kafka would take that for all of them.
		return map[partitionID]span{}, nil
	}
	// A leader that has just moved is found once the client's metadata has aged.
	const tries, pause = 20, 150 * time.Millisecond
	for try := 1; ; try++ {
		all, err := k.askBounds(ctx, listEnds, names)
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

func (k *kafka) askBounds(ctx context.Context, listEnds offsetLister, names []string) (map[partitionID]span, error) {
	var starts kadm.ListedOffsets
	var startErr error
	var asking sync.WaitGroup
	asking.Go(func() { starts, startErr = k.admin.ListStartOffsets(ctx, names...) })
	ends, endErr := listEnds(ctx, names...)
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

func (p position) unlent() int { return max(0, p.finished.absent(p.start, p.end)-p.lent) }

// commitsError is nil for a group that has never run.
func commitsError(committed kadm.OffsetResponses, err error) error {
	if err = cmp.Or(err, committed.Error()); errors.Is(err, kerr.GroupIDNotFound) {
		return nil
	}
	return err
}

func (k *kafka) positions(ctx context.Context, sub driver.Subscription, bounds map[partitionID]span) (map[partitionID]position, error) {
	committed, err := k.admin.FetchOffsets(ctx, groupID(sub))
	if err := commitsError(committed, err); err != nil {
		return nil, k.orClosed(err)
	}
	first, err := k.firstOffsets(ctx, sub, committed, bounds)
	return positionsFrom(committed, bounds, first), err
}

// commitOf finds none where Kafka answers with an offset of -1.
func commitOf(committed kadm.OffsetResponses, id partitionID) (commit kadm.OffsetResponse, found bool) {
	commit, found = committed.Lookup(id.topic, id.index)
	return commit, found && commit.At >= 0
}

func hasUncommitted(committed kadm.OffsetResponses, bounds map[partitionID]span, topic string) bool {
	for id := range bounds {
		if _, found := commitOf(committed, id); id.topic == topic && !found {
			return true
		}
	}
	return false
}

func positionsFrom(committed kadm.OffsetResponses, bounds map[partitionID]span, first map[partitionID]int64) map[partitionID]position {
	all := map[partitionID]position{}
	for id, held := range bounds {
		from := parseProgress(max(held.start, first[id]), "")
		if commit, found := commitOf(committed, id); found {
			from = parseProgress(commit.At, commit.Metadata)
			from.finished.add(0, held.start)
		}
		all[id] = position{from, held}
	}
	return all
}

// firstOffsets returns where a new group begins, if that is not at the earliest record.
func (k *kafka) firstOffsets(ctx context.Context, sub driver.Subscription, committed kadm.OffsetResponses, bounds map[partitionID]span) (map[partitionID]int64, error) {
	first, source := map[partitionID]int64{}, escape(sub.Topic)
	if k.config.Start.IsZero() || !hasUncommitted(committed, bounds, source) {
		return first, nil
	}
	// Where no record is late enough, the client asks for the end in a second request,
	// which would skip what was written in between. So an end from before both is the limit.
	ends, err := k.admin.ListEndOffsets(ctx, source)
	if err := cmp.Or(err, ends.Error()); err != nil {
		return first, err
	}
	listed, err := k.admin.ListOffsetsAfterMilli(ctx, k.config.Start.UnixMilli(), source)
	for index, offset := range listed[source] {
		first[partitionID{source, index}] = min(offset.Offset, ends[source][index].Offset)
	}
	return first, cmp.Or(err, listed.Error())
}

// backlog is as of the group's last commit. A retry counts as waiting until it is delivered.
func (k *kafka) backlog(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	bounds, err := k.bounds(ctx, consumedTopics(sub)...)
	if err != nil {
		return driver.Stats{}, topicError(sub.Queue, err)
	}
	positions, err := k.positions(ctx, sub, bounds)
	return countBacklog(sub, positions), err
}

func countBacklog(sub driver.Subscription, positions map[partitionID]position) (stats driver.Stats) {
	retries := retryTopics(sub)
	for id, p := range positions {
		if slices.Contains(retries, id.topic) {
			stats.Waiting += p.unlent()
		} else {
			stats.Ready += p.unlent()
		}
	}
	return stats
}

func (k *kafka) Stats(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	stats, err := k.backlog(ctx, sub)
	if err != nil {
		return stats, err
	}
	if stats.Parked, err = k.countLetters(ctx, parkingTopic(sub)); errors.Is(err, driver.ErrQueueNotFound) {
		return stats, nil
	}
	return stats, err
}
