package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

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

// removals is that topic's summary. Its keys have the parking topic's id in place of its name.
type removals map[partitionID]offsetSet

func (r removals) with(records []*kgo.Record) (removals, error) {
	next := removals{}
	for id, set := range r {
		next[id] = slices.Clone(set)
	}
	for _, record := range records {
		var removed removal
		if err := json.Unmarshal(record.Value, &removed); err != nil || removed.Version != 1 {
			return nil, fmt.Errorf("topic %q has a record that this Tailrace cannot read, so replayed letters could be replayed again", record.Topic)
		}
		for index, pairs := range removed.Offsets {
			id := partitionID{removed.TopicID, index}
			set := next[id]
			for _, pair := range pairs {
				set.add(pair[0], pair[1])
			}
			next[id] = set
		}
	}
	return next, nil
}

// survey is a parking topic at one moment.
type survey struct {
	name, id string
	held     map[partitionID]span
	removals removals
}

func (s survey) removed(index int32) offsetSet { return s.removals[partitionID{s.id, index}] }

func (s survey) letters() (n int) {
	for id, held := range s.held {
		n += s.removed(id.index).absent(held.start, held.end)
	}
	return n
}

// survey leaves held to its caller.
func (k *kafka) survey(ctx context.Context, name string) (s survey, err error) {
	details, err := k.metadata(ctx, name)
	if err = cmp.Or(err, topicError(name, details[name].Err)); err != nil {
		return s, err
	}
	s = survey{name: name, id: details[name].ID.String()}
	if s.removals, err = k.removals.of(ctx, k, removalsTopic(name)); err != nil {
		return s, fmt.Errorf("cannot tell which letters were replayed: %w", notPartial(err))
	}
	return s, nil
}

// notPartial keeps a scan that has visited nothing from passing for one that visited what it could.
func notPartial(err error) error {
	if errors.Is(err, driver.ErrIncomplete) {
		return errors.New(err.Error())
	}
	return err
}

func (k *kafka) countLetters(ctx context.Context, name string) (int, error) {
	s, err := k.survey(ctx, name)
	if err == nil {
		s.held, err = k.bounds(ctx, name)
	}
	return s.letters(), err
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
