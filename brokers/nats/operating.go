package nats

import (
	"context"
	"errors"
	"math"
	"strconv"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

func toInt(n uint64) int { return int(min(n, math.MaxInt)) }

// consumers returns a subscription's consumers of its topic and of its due retries.
func (l *link) consumers(ctx context.Context, sub subscription) (topic, due *jetstream.ConsumerInfo, err error) {
	if topic, err = l.consumer(ctx, sub.topicStream(), token(sub.queue())); err == nil {
		due, err = l.consumer(ctx, sub.Config.Name, dueConsumer)
	}
	return topic, due, err
}

func (l *link) describeWork(ctx context.Context, sub subscription) (driver.Queue, error) {
	topic, due, err := l.consumers(ctx, sub)
	if err != nil {
		return driver.Queue{}, err
	}
	pending, held := topic.NumAckPending+due.NumAckPending, 0
	if pending > 0 {
		if held, _, err = l.countHeld(ctx, sub.queue(), pending); err != nil {
			return driver.Queue{}, err
		}
	}
	source, err := l.js.Stream(ctx, sub.topicStream())
	if err != nil {
		return driver.Queue{}, err
	}
	return driver.Queue{
		Name: sub.queue(), ParksIn: sub.parksIn(), Limit: depthLimit(&source.CachedInfo().Config),
		Depth:   toInt(topic.NumPending+due.NumPending) + pending - held,
		Waiting: max(0, toInt(sub.State.Msgs)-toInt(due.NumPending)-due.NumAckPending),
	}, nil
}

func depthLimit(config *jetstream.StreamConfig) (limit int) {
	for _, n := range []int64{config.MaxMsgs, config.MaxMsgsPerSubject} {
		if n > 0 && (limit == 0 || int(n) < limit) {
			limit = int(n)
		}
	}
	return limit
}

func describeParking(ctx context.Context, name string, p place) (driver.Queue, error) {
	info := p.info()
	queue := driver.Queue{Name: name, Parking: true, Depth: toInt(info.State.Msgs), Limit: depthLimit(&info.Config), LimitUnknown: info.Config.MaxBytes > 0}
	if len(info.Config.Subjects) == 1 && info.Config.Subjects[0] == p.subject {
		return queue, nil
	}
	info, err := p.stream.Info(ctx, jetstream.WithSubjectFilter(p.subject))
	if err != nil {
		return driver.Queue{}, err
	}
	queue.Depth = 0
	for _, n := range info.State.Subjects {
		queue.Depth += toInt(n)
	}
	return queue, nil
}

func (c *client) Stats(ctx context.Context, sub driver.Subscription) (stats driver.Stats, err error) {
	err = c.insist(ctx, func(ctx context.Context, l *link) error {
		found, err := l.findSubscription(ctx, sub.Queue)
		if err != nil {
			return err
		}
		work, err := l.describeWork(ctx, found)
		if err != nil {
			return err
		}
		stats = driver.Stats{Ready: work.Depth, Waiting: work.Waiting}
		parking, err := l.findParking(ctx, sub.DeadLetterQueue)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil
		} else if err != nil {
			return err
		}
		letters, err := describeParking(ctx, sub.DeadLetterQueue, parking)
		stats.Parked = letters.Depth
		return err
	})
	return stats, err
}

func (c *client) Queue(ctx context.Context, name string) (queue driver.Queue, err error) {
	err = c.insist(ctx, func(ctx context.Context, l *link) error {
		sub, subErr := l.findSubscription(ctx, name)
		if subErr != nil && !errors.Is(subErr, driver.ErrQueueNotFound) {
			return subErr
		}
		found, err := l.findTopic(ctx, name)
		switch {
		case err == nil && roleOf(found.info()) == roleParking:
			queue, err = describeParking(ctx, name, found)
		case subErr == nil:
			queue, err = l.describeWork(ctx, sub)
		case err == nil:
			queue, err = describeParking(ctx, name, found)
			queue.Parking = deadletter.IsParkingName(name)
		case errors.Is(err, jetstream.ErrStreamNotFound):
			err = subErr
		}
		return err
	})
	return queue, err
}

// parkingNames returns the parking queues in a stream.
func parkingNames(info *jetstream.StreamInfo) (names []string) {
	if roleOf(info) == roleParking {
		return []string{info.Config.Metadata[metaName]}
	}
	for _, subject := range info.Config.Subjects {
		if roleOf(info) == "" && deadletter.IsParkingName(subject) {
			names = append(names, subject)
		}
	}
	return names
}

func (l *link) streams(ctx context.Context) (all []*jetstream.StreamInfo, err error) {
	list := l.js.ListStreams(ctx)
	for info := range list.Info() {
		all = append(all, info)
	}
	return all, list.Err()
}

func (c *client) Queues(ctx context.Context) (all []driver.Queue, err error) {
	err = c.do(ctx, func(ctx context.Context, l *link) error {
		streams, err := l.streams(ctx)
		if err != nil {
			return err
		}
		var mu sync.Mutex
		var describing errgroup.Group
		describing.SetLimit(16)
		add := func(describe func() (driver.Queue, error)) {
			describing.Go(func() error {
				queue, err := describe()
				if errors.Is(err, driver.ErrQueueNotFound) || errors.Is(err, jetstream.ErrStreamNotFound) { // deleted, or half declared
					return nil
				}
				mu.Lock()
				defer mu.Unlock()
				all = append(all, queue)
				return err
			})
		}
		parking := map[string]bool{}
		for _, info := range streams {
			for _, name := range parkingNames(info) {
				parking[name] = true
			}
			if roleOf(info) == roleRetry {
				parking[subscription{info}.parksIn()] = true
			}
		}
		for name := range parking {
			add(func() (driver.Queue, error) {
				found, err := l.findParking(ctx, name)
				if err != nil {
					return driver.Queue{}, err
				}
				return describeParking(ctx, name, found)
			})
		}
		for _, info := range streams {
			if sub := (subscription{info}); roleOf(info) == roleRetry && !parking[sub.queue()] {
				add(func() (driver.Queue, error) { return l.describeWork(ctx, sub) })
			}
		}
		return describing.Wait()
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}

func (c *client) SetPaused(ctx context.Context, queue string, paused bool) error {
	return c.insist(ctx, func(ctx context.Context, l *link) error {
		sub, err := l.findSubscription(ctx, queue)
		if err != nil {
			return err
		}
		return l.annotate(ctx, sub.Config, map[string]string{metaPaused: strconv.FormatBool(paused)})
	})
}

func (c *client) Paused(ctx context.Context, queue string) (paused bool, err error) {
	err = c.insist(ctx, func(ctx context.Context, l *link) error {
		sub, err := l.findSubscription(ctx, queue)
		if errors.Is(err, driver.ErrQueueNotFound) {
			return nil
		}
		paused = err == nil && sub.Config.Metadata[metaPaused] == "true"
		return err
	})
	return paused, err
}
