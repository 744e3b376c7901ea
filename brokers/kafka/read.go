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
)

// readPatience is how long a read waits for records that should be there.
const readPatience = 15 * time.Second

// endless makes a read follow a partition until its context ends.
const endless = 1<<63 - 1

// read passes the messages within the given offsets to visit, topic by topic, outside any group.
func (k *kafka) read(ctx context.Context, wanted map[partitionID]span, visit func(topic string, records []*kgo.Record) error) error {
	from, left, follows := map[string]map[int32]kgo.Offset{}, map[partitionID]span{}, false
	for id, offsets := range wanted {
		if offsets.start >= offsets.end {
			continue
		}
		if from[id.topic] == nil {
			from[id.topic] = map[int32]kgo.Offset{}
		}
		from[id.topic][id.index], left[id], follows = kgo.NewOffset().At(offsets.start), offsets, offsets.end == endless
	}
	if len(from) == 0 {
		return nil
	}
	connected, hangUp := context.WithCancel(k.open)
	defer hangUp()
	client, err := k.newClient(connected, append(consumerOptions(), kgo.KeepRetryableFetchErrors(), kgo.ConsumePartitions(from))...)
	if err != nil {
		return err
	}
	defer client.Close()
	defer hangUp() // first, so that closing waits for nothing

	r := reading{client: client, left: left}
	for progressAt := time.Now(); len(left) > 0 && (!follows || r.incomplete == nil); {
		fetches, err := k.poll(ctx, client)
		if err != nil {
			return err
		}
		for name, records := range r.sift(fetches) {
			if err := visit(name, records); err != nil {
				return err
			}
		}
		if fetches.NumRecords() > 0 {
			progressAt = time.Now()
		} else if !follows && time.Since(progressAt) > readPatience {
			for id := range left {
				r.giveUp(id, fmt.Errorf("no records for %v; it may lack a leader, or have an open transaction", readPatience))
			}
		}
	}
	return r.incomplete
}

// reading is a read under way.
type reading struct {
	client *kgo.Client
	left   map[partitionID]span
	// incomplete says why a partition was given up.
	incomplete error
}

// sift returns the wanted messages by their topic.
func (r *reading) sift(fetches kgo.Fetches) map[string][]*kgo.Record {
	byTopic := map[string][]*kgo.Record{}
	fetches.EachPartition(func(fetched kgo.FetchTopicPartition) {
		id := partitionID{fetched.Topic, fetched.Partition}
		rest, unread := r.left[id]
		records := slices.Grow(byTopic[id.topic], len(fetched.Records))
		for _, record := range fetched.Records {
			// After a change of leader the client may go back, and nothing must be visited twice.
			if record.Offset >= rest.start && record.Offset < rest.end && !record.Attrs.IsControl() {
				records = append(records, record)
			}
			rest.start = max(rest.start, record.Offset+1)
		}
		if len(records) > 0 {
			byTopic[id.topic] = records
		}
		switch {
		case unread && rest.start >= rest.end:
			r.leave(id)
		case (unread || id.index < 0) && fetched.Err != nil && isLasting(fetched.Err):
			r.giveUp(id, fetched.Err)
		case unread:
			r.left[id] = rest
		}
	})
	return byTopic
}

func (r *reading) leave(id partitionID) {
	delete(r.left, id)
	r.client.PauseFetchPartitions(map[string][]int32{id.topic: {id.index}})
}

func (r *reading) giveUp(id partitionID, cause error) {
	r.incomplete = cmp.Or(r.incomplete, fmt.Errorf("%w: %w", driver.ErrIncomplete, id.blame(cause)))
	r.leave(id)
}

// poll returns within a second, with or without records.
func (k *kafka) poll(ctx context.Context, client *kgo.Client) (_ kgo.Fetches, err error) {
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	fetches := client.PollFetches(brief)
	fetches.EachError(func(name string, _ int32, failure error) {
		if isFatal(failure) || errors.Is(failure, kgo.ErrClientClosed) {
			err = fmt.Errorf("cannot read topic %q: %w", name, failure)
		} else if isUnknownTopic(failure) { // A new topic's leader may only not know of it yet.
			before, known := k.knownTopic(name)
			if now, lookupErr := k.ensure(ctx, name, nil); lookupErr != nil || known && now.id != before.id {
				err = fmt.Errorf("topic %q was deleted while it was being read: %w", name, failure)
			}
		}
	})
	if k.open.Err() != nil {
		return nil, k.orClosed(k.open.Err())
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return fetches, err
}
