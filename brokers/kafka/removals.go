package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// Kafka cannot delete one record, so a topic beside the parking topic says which of its records are gone.

// removal is version 1 of that topic's records.
type removal struct {
	Version int `json:"v"`
	// TopicID tells a parking topic from a later one with the same name.
	TopicID string `json:"topic_id"`
	// Offsets has, for each partition, pairs of a first offset and the one after the last.
	Offsets map[int32][][2]int64 `json:"offsets"`
}

// removals is what has been read of that topic, so that a second look reads only what is new.
type removals struct {
	mu sync.Mutex
	// of names both topics by their ids.
	of      string
	readTo  map[int32]int64
	offsets map[int32]offsetSet
}

func (r *removals) apply(value []byte, topicID string) error {
	var removed removal
	if err := json.Unmarshal(value, &removed); err != nil || removed.Version != 1 {
		return errors.New("it has a record that this Tailrace cannot read, so replayed letters could be replayed again")
	}
	for index, pairs := range removed.Offsets {
		for _, pair := range pairs {
			if set := r.offsets[index]; removed.TopicID == topicID {
				set.add(pair[0], pair[1])
				r.offsets[index] = set
			}
		}
	}
	return nil
}

// survey is a parking topic at one moment.
type survey struct {
	name, id string
	held     map[int32]span
	removed  map[int32]offsetSet
}

func (k *kafka) partitionBounds(ctx context.Context, name string) (map[int32]span, error) {
	bounds, err := k.bounds(ctx, name)
	byIndex := map[int32]span{}
	for id, held := range bounds {
		byIndex[id.index] = held
	}
	return byIndex, err
}

func (k *kafka) survey(ctx context.Context, name string) (s survey, err error) {
	t, err := k.describe(ctx, name)
	if err != nil {
		return s, err
	}
	s = survey{name: name, id: t.id.String()}
	if s.held, err = k.partitionBounds(ctx, name); err != nil {
		return s, err
	}
	if s.removed, err = k.readRemovals(ctx, s); err != nil && !errors.Is(err, driver.ErrQueueNotFound) {
		return s, fmt.Errorf("topic %q says which letters were replayed: %w", removalsTopic(name), err)
	}
	return s, nil
}

func (k *kafka) readRemovals(ctx context.Context, of survey) (map[int32]offsetSet, error) {
	name := removalsTopic(of.name)
	t, err := k.describe(ctx, name)
	if err != nil {
		return nil, err
	}
	unread, err := k.partitionBounds(ctx, name)
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	r := k.removals[of.name]
	if ids := of.id + t.id.String(); r == nil || r.of != ids {
		r = &removals{of: ids, readTo: map[int32]int64{}, offsets: map[int32]offsetSet{}}
		k.removals[of.name] = r
	}
	k.mu.Unlock()

	r.mu.Lock()
	defer r.mu.Unlock()
	for index, held := range unread {
		unread[index] = span{max(held.start, r.readTo[index]), held.end}
	}
	err = k.read(ctx, name, unread, func(records []*kgo.Record) error {
		for _, record := range records {
			if err := r.apply(record.Value, of.id); err != nil {
				return err
			}
			r.readTo[record.Partition] = record.Offset + 1
		}
		return nil
	})
	snapshot := map[int32]offsetSet{}
	for index, set := range r.offsets {
		snapshot[index] = slices.Clone(set)
	}
	return snapshot, err
}

func (k *kafka) recordRemoval(ctx context.Context, of survey, records []*kgo.Record) error {
	removed := removal{Version: 1, TopicID: of.id, Offsets: map[int32][][2]int64{}}
	for _, record := range records {
		pairs := removed.Offsets[record.Partition]
		if last := len(pairs) - 1; last >= 0 && pairs[last][1] == record.Offset {
			pairs[last][1]++
		} else {
			removed.Offsets[record.Partition] = append(pairs, [2]int64{record.Offset, record.Offset + 1})
		}
	}
	name := removalsTopic(of.name)
	return cmp.Or(k.produce(ctx, name, keeping(1), 1, func(int, int) (*kgo.Record, error) {
		value, err := json.Marshal(removed)
		return &kgo.Record{Topic: name, Value: value}, err
	})...)
}
