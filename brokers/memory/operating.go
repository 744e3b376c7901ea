package memory

import (
	"context"
	"fmt"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

var (
	_ driver.Inspector = (*client)(nil)
	_ driver.Pauser    = (*client)(nil)
	_ driver.Drainer   = (*client)(nil)
)

func (q *queue) describe(name string) driver.Queue {
	q.promote()
	return driver.Queue{Name: name, Parking: q.parking, Depth: len(q.ready), Waiting: len(q.waiting), ParksIn: q.parksIn}
}

func (c *client) Queue(ctx context.Context, name string) (described driver.Queue, err error) {
	err = c.do(ctx, func() error {
		q, err := c.find(name)
		if err == nil {
			described = q.describe(name)
		}
		return err
	})
	return described, err
}

func (c *client) Queues(ctx context.Context) (all []driver.Queue, err error) {
	err = c.do(ctx, func() error {
		for name, q := range c.queues {
			all = append(all, q.describe(name))
		}
		return nil
	})
	return all, err
}

func (c *client) SetPaused(ctx context.Context, name string, paused bool) error {
	return c.do(ctx, func() error {
		q := c.queues[name]
		if q == nil || q.parksIn == "" {
			return fmt.Errorf("%w: no subscription is named %q", driver.ErrQueueNotFound, name)
		}
		q.paused = paused
		return nil
	})
}

func (c *client) Paused(ctx context.Context, name string) (paused bool, err error) {
	err = c.do(ctx, func() error {
		paused = c.queues[name] != nil && c.queues[name].paused
		return nil
	})
	return paused, err
}

func (c *client) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	err := c.do(ctx, func() error {
		q, err := c.find(sub.Queue)
		if err == nil {
			q.ready, q.waiting = append(q.ready, q.waiting...), nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return c.Consume(ctx, sub, window)
}
