package redis

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// description is what Redis knows of a name.
type description struct {
	name string
	// record is that of the subscription with the name, or empty.
	record          string
	declaredParking bool
	// These are about the stream with the name. Without one its length is -1.
	length, groups int
	lastID         string
}

func (r *redis) describe(ctx context.Context, name string) (description, error) {
	if err := checkStreamName(name); err != nil {
		return description{}, err
	}
	reply, err := r.one(ctx, describeScript.call([]string{r.keys.stream(name), r.keys.subscriptions(), r.keys.parkingQueues()}, name)).Slice()
	if err != nil {
		return description{}, err
	}
	number := func(i int) int {
		n, _ := reply[i].(int64)
		return int(n)
	}
	d := description{name, fmt.Sprint(reply[0]), number(1) == 1, number(2), number(3), fmt.Sprint(reply[4])}
	if d.record == "" && d.length < 0 {
		return d, notFound(name)
	}
	return d, nil
}

func (d description) isParking() bool {
	return d.length >= 0 && (d.declaredParking || d.record == "" && deadletter.IsParkingName(d.name))
}

// holdsLetters also admits a stream that no group reads, such as a poison topic by any name.
func (d description) holdsLetters() bool { return d.isParking() || d.record == "" && d.groups == 0 }

func (r *redis) count(ctx context.Context, queue string, sub subscription) (stats driver.Stats, err error) {
	counts, err := r.one(ctx, countScript.call(
		[]string{r.keys.stream(sub.Topic), r.keys.inbox(queue), r.keys.waiting(queue)}, r.keys.lease(""), sub.Group, inboxGroup,
	)).Int64Slice()
	if isNil(err) {
		return stats, notFound(queue)
	} else if err != nil {
		return stats, err
	}
	return driver.Stats{Ready: int(counts[0]), Waiting: int(counts[1])}, nil
}

func (r *redis) Stats(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	known, err := r.subscription(ctx, sub.Queue)
	if err != nil {
		return driver.Stats{}, err
	}
	stats, err := r.count(ctx, sub.Queue, known)
	if err == nil {
		stats.Parked, err = r.do(ctx, "XLEN", r.keys.stream(sub.DeadLetterQueue)).Int()
	}
	return stats, err
}

func (r *redis) Queue(ctx context.Context, name string) (driver.Queue, error) {
	found, err := r.describe(ctx, name)
	if err != nil {
		return driver.Queue{}, err
	}
	queue := driver.Queue{Name: name, Parking: found.isParking(), Depth: found.length}
	if found.record == "" {
		return queue, nil
	}
	sub, err := readSubscription(name, found.record)
	if err != nil {
		return queue, err
	}
	stats, err := r.count(ctx, name, sub)
	if queue.Waiting, queue.ParksIn = stats.Waiting, sub.ParksIn; !queue.Parking {
		queue.Depth = stats.Ready
	}
	return queue, err
}

func (r *redis) Queues(ctx context.Context) ([]driver.Queue, error) {
	work, err := r.do(ctx, "HKEYS", r.keys.subscriptions()).StringSlice()
	if err != nil {
		return nil, err
	}
	parking, err := r.parkingQueues(ctx)
	if err != nil {
		return nil, err
	}
	names := slices.Compact(slices.Sorted(slices.Values(slices.Concat(work, parking))))
	queues := make([]driver.Queue, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(64) // They share round trips.
	for i, name := range names {
		group.Go(func() error {
			queue, err := r.Queue(ctx, name)
			if errors.Is(err, driver.ErrQueueNotFound) {
				return nil
			}
			queues[i] = queue
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(queues, func(q driver.Queue) bool { return q.Name == "" }), nil
}

// Redis has no index of its streams, so other people's parking queues are looked for among only so many keys.
const scanRounds, scanKeys = 100, 2000

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace

// parkingQueues names those that Tailrace declared, and the streams that are named like one.
func (r *redis) parkingQueues(ctx context.Context) ([]string, error) {
	declared, err := r.do(ctx, "SMEMBERS", r.keys.parkingQueues()).StringSlice()
	if err != nil {
		return nil, err
	}
	found, cursor := map[string]bool{}, any("0")
	for range scanRounds {
		reply, err := r.do(ctx, "SCAN", cursor, "MATCH", escapeGlob(string(r.keys))+"*", "COUNT", scanKeys, "TYPE", "stream").Slice()
		if err != nil {
			return nil, err
		}
		keys, _ := reply[1].([]any)
		for _, key := range keys {
			if name := fmt.Sprint(key)[len(r.keys):]; deadletter.IsParkingName(name) && !strings.Contains(name, reserved) {
				found[name] = true
			}
		}
		if cursor = reply[0]; cursor == "0" {
			break
		}
	}
	return slices.AppendSeq(declared, maps.Keys(found)), nil
}

func (r *redis) SetPaused(ctx context.Context, queue string, paused bool) error {
	if _, err := r.subscription(ctx, queue); err != nil {
		return err
	}
	change := "SREM"
	if paused {
		change = "SADD"
	}
	// A full Redis is a time when an operator needs it.
	return r.all(ctx, script(evenIfFull+"return redis.call(ARGV[1], KEYS[1], ARGV[2])").call([]string{r.keys.paused()}, change, queue))
}

func (r *redis) Paused(ctx context.Context, queue string) (bool, error) {
	return r.do(ctx, "SISMEMBER", r.keys.paused(), queue).Bool()
}
