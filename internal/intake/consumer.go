// Package intake turns a driver's streams into one bounded flow of deliveries
// that survives reconnection.
package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/convert"
)

// brokerCallTimeout bounds each request that sets up or changes a stream.
const brokerCallTimeout = 30 * time.Second

// Options bound a Consumer. Zero windows mean the defaults.
type Options struct {
	Concurrency    int
	WindowMessages int
	WindowBytes    int
	Logger         *slog.Logger
}

// Consumer hands out a subscription's deliveries, each with a worker's place.
type Consumer struct {
	driver     driver.Driver
	marshaling driver.Marshaling
	sub        driver.Subscription
	log        *slog.Logger
	// intake ends when shutdown begins.
	intake context.Context //nolint:containedctx // It is the consumer's lifetime.

	workers   chan struct{}
	unsettled sync.WaitGroup

	// These belong to the goroutine that calls Next.
	stream driver.Stream
	window window
}

// Start declares a resolved subscription and begins to consume it, until ctx ends.
func Start(ctx context.Context, d driver.Driver, sub driver.Subscription, options Options) (*Consumer, error) {
	c := &Consumer{
		driver:     d,
		marshaling: convert.For(d),
		sub:        sub,
		log:        cmp.Or(options.Logger, slog.Default()).With("subscription", sub.Queue),
		intake:     ctx,
		workers:    make(chan struct{}, options.Concurrency),
		window:     newWindow(options),
	}
	warnings, err := c.connect()
	for _, warning := range warnings {
		c.log.Warn("an adopted queue weakens delivery", "problem", warning)
	}
	if err != nil {
		return nil, fmt.Errorf("subscription %q: %w", sub.Queue, err)
	}
	return c, nil
}

func (c *Consumer) connect() (warnings []string, err error) {
	ctx, cancel := context.WithTimeout(c.intake, brokerCallTimeout)
	defer cancel()
	if warnings, err = c.driver.Declare(ctx, c.sub); err != nil {
		return nil, err
	}
	stream, err := c.driver.Consume(ctx, c.sub, c.window.size)
	if err == nil {
		c.stream = stream
	}
	return warnings, err
}

// Next waits for a free worker and a delivery, which the caller must settle.
// It fails only once shutdown has begun or the broker was closed.
func (c *Consumer) Next() (*Delivery, error) {
	select {
	case c.workers <- struct{}{}:
	case <-c.intake.Done():
		return nil, c.intake.Err()
	}
	received, err := c.receive()
	if err != nil {
		<-c.workers
		return nil, err
	}
	c.unsettled.Add(1)
	return &Delivery{Delivery: received, consumer: c, stream: c.stream}, nil
}

func (c *Consumer) receive() (driver.Delivery, error) {
	for c.intake.Err() == nil {
		received, err := c.stream.Next(c.intake)
		if err == nil && c.window.observe(len(received.Message.Payload)) {
			err = c.resize(c.intake, c.window.size)
		}
		switch {
		case err == nil:
			return received, nil
		case c.intake.Err() == nil:
			if err := c.reconnect(err); err != nil {
				return driver.Delivery{}, err
			}
		}
	}
	return driver.Delivery{}, c.intake.Err()
}

func (c *Consumer) resize(ctx context.Context, window int) error {
	// Abandoning a resize would cost the stream, and the acknowledgements of a drain with it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resizeTimeout)
	defer cancel()
	return c.stream.Resize(ctx, window)
}

const resizeTimeout = 10 * time.Second

func (c *Consumer) reconnect(cause error) error {
	_ = c.stream.Close() // It has already failed, with cause.
	if errors.Is(cause, driver.ErrClosed) {
		return cause
	}
	c.log.Warn("lost the subscription; reconnecting", "error", cause)
	schedule := newBackOff()
	for {
		// Waiting first keeps a stream that always fails at once from spinning.
		if !Sleep(c.intake, schedule.NextBackOff()) {
			return c.intake.Err()
		}
		_, err := c.connect()
		switch {
		case err == nil:
			c.log.Info("reconnected")
			return nil
		case errors.Is(err, driver.ErrClosed) || c.intake.Err() != nil:
			return err
		}
		c.log.Warn("cannot reconnect yet", "error", err)
	}
}

// Close ends the consumer, after the last call to Next. It gives back what was
// prefetched, and waits until every delivery that Next returned is settled.
func (c *Consumer) Close() error {
	if !c.stream.Lost() {
		_ = c.resize(c.intake, 0) // If this fails, closing gives them back.
	}
	c.unsettled.Wait()
	return c.stream.Close()
}

func newBackOff() backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(50*time.Millisecond),
		backoff.WithMultiplier(2),
		backoff.WithMaxInterval(3*time.Second),
		backoff.WithMaxElapsedTime(0),
	)
}

// Sleep reports whether the whole duration passed before ctx ended.
func Sleep(ctx context.Context, duration time.Duration) bool {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
