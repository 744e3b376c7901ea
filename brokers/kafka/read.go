package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// readPatience is how long a read waits for records that should be there.
const readPatience = 15 * time.Second

// endless makes a read follow a partition until its context ends.
const endless = 1<<63 - 1

// read passes a topic's messages within the given offsets to visit, outside any group.
func (k *kafka) read(ctx context.Context, name string, wanted map[int32]span, visit func([]*kgo.Record) error) error {
	from, left, follows := map[int32]kgo.Offset{}, map[int32]int64{}, false
	for index, offsets := range wanted {
		if offsets.start < offsets.end {
			from[index], left[index], follows = kgo.NewOffset().At(offsets.start), offsets.end, offsets.end == endless
		}
	}
	if len(from) == 0 {
		return nil
	}
	connected, hangUp := context.WithCancel(k.open)
	defer hangUp()
	client, err := k.newClient(connected, append(consumerOptions(), kgo.KeepRetryableFetchErrors(),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{name: from}))...)
	if err != nil {
		return err
	}
	defer client.Close()
	defer hangUp() // first, so that closing waits for nothing

	for progressAt := time.Now(); len(left) > 0; {
		fetches, err := k.poll(ctx, client, name)
		if err != nil {
			return err
		}
		var records []*kgo.Record
		fetches.EachRecord(func(record *kgo.Record) {
			end := left[record.Partition]
			if record.Offset < end && !record.Attrs.IsControl() {
				records = append(records, record)
			}
			if record.Offset+1 >= end {
				delete(left, record.Partition)
				client.PauseFetchPartitions(map[string][]int32{name: {record.Partition}})
			}
		})
		if len(records) > 0 {
			if err := visit(records); err != nil {
				return err
			}
		}
		if fetches.NumRecords() > 0 {
			progressAt = time.Now()
		} else if !follows && time.Since(progressAt) > readPatience {
			return fmt.Errorf("could not read topic %q to its end: no records for %v", name, readPatience)
		}
	}
	return nil
}

// poll returns within a second, with or without records.
func (k *kafka) poll(ctx context.Context, client *kgo.Client, name string) (_ kgo.Fetches, err error) {
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	fetches := client.PollFetches(brief)
	fetches.EachError(func(_ string, _ int32, failure error) {
		if isFatal(failure) || errors.Is(failure, kgo.ErrClientClosed) {
			err = fmt.Errorf("cannot read topic %q: %w", name, failure)
		} else if isUnknownTopic(failure) { // A new topic's leader may only not know of it yet.
			before, _ := k.knownTopic(name)
			if now, lookupErr := k.ensure(ctx, name, nil); lookupErr != nil || now.id != before.id {
				err = fmt.Errorf("topic %q was deleted while it was being read", name)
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
