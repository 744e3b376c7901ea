package nats

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// client is the driver.
type client struct {
	config    Config
	connector *connector
	open      context.Context //nolint:containedctx // It is the driver's lifetime.
	shut      context.CancelCauseFunc

	current atomic.Pointer[link]
	// linking is a lock that can be waited for with a context.
	linking chan struct{}

	mu sync.Mutex
	// streams is nil once the driver is closing.
	streams map[*stream]struct{}
}

var (
	_ driver.HeaderLimiter = (*client)(nil)
	_ driver.Journal       = (*client)(nil)
	_ driver.Inspector     = (*client)(nil)
	_ driver.Pauser        = (*client)(nil)
	_ driver.Drainer       = (*client)(nil)
	_ driver.Examiner      = (*client)(nil)
)

func newDriver(config Config, connector *connector) *client {
	c := &client{config: config, connector: connector, linking: make(chan struct{}, 1), streams: map[*stream]struct{}{}}
	c.open, c.shut = context.WithCancelCause(context.Background())
	return c
}

func (c *client) String() string { return c.connector.name }

// link returns the current link, or makes the next.
func (c *client) link(ctx context.Context) (*link, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if l := c.current.Load(); l != nil && l.alive.Err() == nil {
		return l, nil
	}
	select {
	case c.linking <- struct{}{}:
		defer func() { <-c.linking }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.open.Err() != nil {
		return nil, driver.ErrClosed
	}
	if l := c.current.Load(); l != nil && l.alive.Err() == nil {
		return l, nil
	}
	conn, err := c.connector.connected(ctx)
	if err != nil {
		return nil, err
	}
	l, err := newLink(c.open, conn, c.config)
	if err == nil {
		c.current.Store(l)
	}
	return l, err
}

// do runs requests to JetStream's API on one link.
func (c *client) do(ctx context.Context, work func(context.Context, *link) error) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	return l.do(ctx, func(ctx context.Context) error { return work(ctx, l) })
}

// do reports why work's context ended, in place of the bare fact.
func (l *link) do(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := l.bound(ctx)
	defer cancel()
	err := work(ctx)
	switch cause := context.Cause(ctx); {
	case err == nil:
		return nil
	case errors.Is(context.Cause(l.alive), driver.ErrClosed):
		return driver.ErrClosed
	case cause != nil && errors.Is(err, ctx.Err()) && !errors.Is(err, cause):
		return cause
	default:
		return err
	}
}

// insist is do for work that can be repeated.
func (c *client) insist(ctx context.Context, work func(context.Context, *link) error) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	return l.insist(ctx, func(ctx context.Context) error { return work(ctx, l) })
}

// insist repeats work that gets no answer. A cluster gives none while it elects a
// leader, or when it puts a new consumer on a server that has just died.
func (l *link) insist(ctx context.Context, work func(context.Context) error) error {
	for _, seconds := range []int{3, 3, 6, 12, 24} {
		attempt, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second)
		err := l.do(attempt, work)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return err
		}
	}
	return errNoAnswer
}

func (c *client) Close() error {
	c.mu.Lock()
	streams := c.streams
	c.streams = nil
	c.mu.Unlock()
	var closing sync.WaitGroup
	for s := range streams {
		closing.Go(func() { _ = s.shutDown(driver.ErrClosed) }) // What it could not settle is delivered again.
	}
	closing.Wait()
	c.shut(driver.ErrClosed)

	c.linking <- struct{}{}
	defer func() { <-c.linking }()
	if c.connector.dial != nil && c.connector.conn != nil {
		c.connector.conn.Close()
	}
	if l := c.current.Load(); l != nil {
		<-l.ended
	}
	return nil
}

func notFound(queue string) error { return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue) }
