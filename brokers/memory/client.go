package memory

import (
	"context"
	"fmt"
	"slices"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const scanPage = 1000

// client is the driver: one broker's view of a Server.
type client struct {
	*Server
	streams map[*stream]struct{}
	closed  bool
}

func (*client) String() string { return "memory:" }

// do runs change under the mutex, unless the call is already over.
func (c *client) do(ctx context.Context, change func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return driver.ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return change()
}

func (c *client) find(name string) (*queue, error) {
	if q := c.queues[name]; q != nil {
		return q, nil
	}
	return nil, fmt.Errorf("%w: %q", driver.ErrQueueNotFound, name)
}

func (c *client) Declare(ctx context.Context, sub driver.Subscription) ([]string, error) {
	if err := sub.RefuseLimits("the memory broker"); err != nil {
		return nil, err
	}
	return nil, c.do(ctx, func() error {
		c.ensure(sub.DeadLetterQueue, true)
		q := c.ensure(sub.Queue, false)
		if q.parksIn = sub.DeadLetterQueue; !slices.Contains(q.topics, sub.Topic) {
			q.topics = append(q.topics, sub.Topic)
		}
		return nil
	})
}

func (c *client) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	err := c.do(ctx, func() error {
		targets, err := c.targets(to)
		for _, q := range targets {
			for i := range messages {
				q.push(messages[i].Clone(), to.Delay)
			}
		}
		c.notify()
		return err
	})
	if err != nil {
		return driver.FailAll(len(messages), err)
	}
	return nil
}

func (c *client) targets(to driver.Destination) (targets []*queue, err error) {
	switch to.Kind {
	case driver.ToParking:
		return []*queue{c.ensure(to.Subscription.DeadLetterQueue, true)}, nil
	case driver.ToQueue:
		q, err := c.find(to.Subscription.Queue)
		if err != nil {
			return nil, err
		}
		return []*queue{q}, nil
	default:
		for _, q := range c.queues {
			if slices.Contains(q.topics, to.Subscription.Topic) {
				targets = append(targets, q)
			}
		}
		if len(targets) == 0 {
			return nil, driver.ErrNoSubscription
		}
		return targets, nil
	}
}

func (c *client) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	s := &stream{client: c, window: window, lent: map[uint64]*entry{}}
	return s, c.do(ctx, func() (err error) {
		if s.queue, err = c.find(sub.Queue); err == nil {
			c.streams[s] = struct{}{}
		}
		return err
	})
}

func (c *client) Scan(ctx context.Context, name string, mode driver.ScanMode, visit driver.Visitor) error {
	var q *queue
	var entries []*entry
	err := c.do(ctx, func() (err error) {
		if q, err = c.find(name); err != nil {
			return err
		}
		if !q.parking {
			return driver.NotParkingError(name)
		}
		for _, e := range q.ready {
			if mode == driver.Browse || !e.taken {
				e.taken = e.taken || mode == driver.Take
				entries = append(entries, e)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	removed := map[*entry]bool{}
	if mode == driver.Take {
		defer c.finishTake(q, entries, removed)
	}
	for chunk := range slices.Chunk(entries, scanPage) {
		if err := ctx.Err(); err != nil {
			return err
		}
		page := make([]deadletter.Envelope, len(chunk))
		for i, e := range chunk {
			page[i] = e.message.Clone()
		}
		remove, err := visit(page)
		for _, i := range remove {
			removed[chunk[i]] = true
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *client) finishTake(q *queue, entries []*entry, removed map[*entry]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		e.taken = false
	}
	q.ready = slices.DeleteFunc(q.ready, func(e *entry) bool { return removed[e] })
}

func (c *client) Stats(ctx context.Context, sub driver.Subscription) (stats driver.Stats, err error) {
	err = c.do(ctx, func() error {
		q, err := c.find(sub.Queue)
		if err != nil {
			return err
		}
		q.promote()
		stats.Ready, stats.Waiting = len(q.ready), len(q.waiting)
		if parking := c.queues[sub.DeadLetterQueue]; parking != nil {
			stats.Parked = len(parking.ready)
		}
		return nil
	})
	return stats, err
}

func (c *client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for s := range c.streams {
		s.end()
	}
	return nil
}
