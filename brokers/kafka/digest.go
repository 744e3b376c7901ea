package kafka

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// summary is what a topic's records add up to. Its zero value is that of an empty topic.
type summary[S any] interface {
	// with returns the summary after further records, and leaves the receiver as it is.
	with(records []*kgo.Record) (S, error)
}

// digests remembers the summaries of small topics, so that a second look reads only what is new.
type digests[S summary[S]] struct {
	mu      sync.Mutex
	byTopic map[string]digest[S]
}

type digest[S any] struct {
	id      kadm.TopicID
	readTo  map[int32]int64
	summary S
}

// catchUp returns the present summaries of the topics that exist among those described.
func (d *digests[S]) catchUp(ctx context.Context, k *kafka, topics kadm.TopicDetails) (map[string]S, error) {
	current := map[string]digest[S]{}
	d.mu.Lock()
	for name, detail := range topics {
		if known := d.byTopic[name]; known.id == detail.ID && known.readTo != nil {
			current[name] = digest[S]{known.id, maps.Clone(known.readTo), known.summary}
		} else if !isMissing(detail.Err) {
			current[name] = digest[S]{id: detail.ID, readTo: map[int32]int64{}}
		}
	}
	d.mu.Unlock()

	unread, err := k.bounds(ctx, slices.Collect(maps.Keys(current))...)
	if err != nil {
		return nil, err
	}
	for id, held := range unread {
		readTo := current[id.topic].readTo
		unread[id], readTo[id.index] = span{max(held.start, readTo[id.index]), held.end}, held.end
	}
	err = k.read(ctx, unread, func(name string, records []*kgo.Record) (err error) {
		next := current[name]
		next.summary, err = next.summary.with(records)
		current[name] = next
		return err
	})
	if err != nil {
		return nil, err
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byTopic == nil {
		d.byTopic = map[string]digest[S]{}
	}
	summaries := map[string]S{}
	for name, latest := range current {
		d.byTopic[name], summaries[name] = latest, latest.summary
	}
	return summaries, nil
}

// of returns one topic's summary. A missing topic counts as empty.
func (d *digests[S]) of(ctx context.Context, k *kafka, name string) (empty S, _ error) {
	details, err := k.metadata(ctx, name)
	if err != nil {
		return empty, err
	}
	summaries, err := d.catchUp(ctx, k, details)
	return summaries[name], err
}
