// Package intake turns a driver's streams into one bounded flow of deliveries
// that survives reconnection.
package intake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

const (
	// startTimeout is longer, as a start may create dozens of queues, and is not tried again.
	startTimeout     = 2 * time.Minute
	reconnectTimeout = 30 * time.Second
	resizeTimeout    = 10 * time.Second
)

// Options bound a Consumer. Zero windows mean the defaults.
type Options struct {
	Concurrency    int
	WindowMessages int
	WindowBytes    int
	Logger         *slog.Logger
	// Supervisor is optional.
	Supervisor Supervisor
}

// Supervisor watches over each attempt of a consumer's deliveries.
type Supervisor interface {
	// Admit waits until the handler may run; returned is called when it has.
	// An error that wraps ErrKillsProcess parks the message, and any other gives it back.
	Admit(delivery *Delivery) (returned func(), err error)
	// Observe is told of each attempt that was not interrupted. The class of a success is empty.
	Observe(delivery *Delivery, attempt int, class deadletter.Class)
	// Pace waits until a delivery that was idle may go on, and reports whether that came before ctx ended.
	Pace(ctx context.Context, attemptsSpent int) bool
	// Remember stores the progress of a delivery that retries in place, and Recall
	// returns what was stored for an earlier delivery of the same message.
	Remember(delivery *Delivery, progress Progress)
	Recall(delivery *Delivery) Progress
}

// Progress is how far a message has got that retries in place. It is stored in journals.
type Progress struct {
	Attempts      int              `json:"attempts"`
	FirstFailedAt time.Time        `json:"first_failed_at"`
	LastFailedAt  time.Time        `json:"last_failed_at"`
	RetryAt       time.Time        `json:"retry_at"`
	Error         deadletter.Error `json:"error"`
}

// ErrKillsProcess means that a message has repeatedly taken its consumer down.
var ErrKillsProcess = errors.New("the process died while it was handling only this message")

// Consumer hands out a subscription's deliveries, each with a worker's place.
type Consumer struct {
	driver     driver.Driver
	marshaling driver.Marshaling
	sub        driver.Subscription
	log        *slog.Logger
	telemetry  *telemetry.Subscription
	supervisor Supervisor
	// memory is nil if the driver has a journal.
	memory *progressMemory
	// intake ends when shutdown begins.
	intake context.Context //nolint:containedctx // It is the consumer's lifetime.

	workers   chan struct{}
	unsettled sync.WaitGroup

	// holding counts the deliveries whose retry or letter cannot be stored.
	holding atomic.Int64
	// ordered is set once a delivery has had to keep its order. From then on none is given
	// back singly, which could reorder them: closing the stream returns them all in order.
	ordered atomic.Bool
	// idle counts the deliveries that hold no worker and wait, and retrying those that wait for a retry.
	idle, retrying atomic.Int64
	stalledAt      atomic.Int64
	// applied is the stream's window.
	applied atomic.Int64
	// current is the stream, for other goroutines.
	current atomic.Pointer[driver.Stream]

	// These belong to whoever is calling Next.
	stream driver.Stream
	window window
	limit  int
}

// Start declares a resolved subscription and begins to consume it, until ctx ends.
func Start(ctx context.Context, d driver.Driver, sub driver.Subscription, options Options) (*Consumer, error) {
	c := &Consumer{
		driver:     d,
		marshaling: convert.For(d),
		sub:        sub,
		log:        cmp.Or(options.Logger, slog.Default()).With("subscription", sub.Queue),
		telemetry:  telemetry.ForSubscription(d.String(), &sub),
		supervisor: options.Supervisor,
		intake:     ctx,
		limit:      Unlimited,
		workers:    make(chan struct{}, options.Concurrency),
		window:     newWindow(options),
	}
	if _, hasJournal := d.(driver.Journal); !hasJournal {
		c.memory = &progressMemory{}
	}
	warnings, err := c.connect(ctx, startTimeout)
	for _, warning := range warnings {
		c.log.Warn("the topology weakens a guarantee", "problem", warning)
	}
	if err != nil {
		return nil, fmt.Errorf("subscription %q: %w", sub.Queue, err)
	}
	return c, nil
}

func (c *Consumer) connect(ctx context.Context, timeout time.Duration) (warnings []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if warnings, err = c.driver.Declare(ctx, c.sub); err != nil {
		return nil, err
	}
	stream, err := c.driver.Consume(ctx, c.sub, c.size())
	if err == nil {
		c.stream = stream
		c.applied.Store(int64(c.size()))
		c.current.Store(&stream)
	}
	if reporter, ok := stream.(driver.TroubleReporter); ok {
		reporter.ReportTrouble(func(trouble error) { c.log.Warn("a part of the subscription cannot be read", "error", trouble) })
	}
	return warnings, err
}

// Next waits for a delivery, which the caller must settle. It fails only when ctx
// ends, which must be no later than Start's, or the broker is closed.
func (c *Consumer) Next(ctx context.Context) (*Delivery, error) {
	received, err := c.receive(ctx)
	if err != nil {
		return nil, err
	}
	c.unsettled.Add(1)
	c.telemetry.Consumed(ctx)
	_, inPlace := c.driver.(driver.InPlaceRetrier)
	return &Delivery{Delivery: received, consumer: c, stream: c.stream, inPlace: inPlace}, nil
}

func (c *Consumer) receive(ctx context.Context) (driver.Delivery, error) {
	for ctx.Err() == nil {
		var received driver.Delivery
		err := c.applyWindow()
		if err == nil {
			received, err = c.stream.Next(ctx)
		}
		if err == nil {
			c.window.observe(len(received.Message.Payload))
			err = c.applyWindow()
		}
		switch {
		case err == nil:
			return received, nil
		case ctx.Err() == nil:
			if err := c.reconnect(ctx, err); err != nil {
				return driver.Delivery{}, err
			}
		}
	}
	return driver.Delivery{}, ctx.Err()
}

// Unlimited lifts a Limit.
const Unlimited = math.MaxInt

// Limit caps the window, between calls to Next. Lowering it gives back what was
// prefetched. It has no effect on a consumer that keeps an order.
func (c *Consumer) Limit(limit int) {
	// A failure ends the stream, and Next then connects with the new window.
	if c.limit = limit; int64(c.size()) < c.applied.Load() {
		_ = c.resize(0)
	}
	_ = c.applyWindow()
}

func (c *Consumer) size() int {
	if c.ordered.Load() {
		return c.window.size
	}
	return min(c.window.size, c.limit)
}

func (c *Consumer) applyWindow() error {
	if int64(c.size()) == c.applied.Load() {
		return nil
	}
	return c.resize(c.size())
}

// resize outlives a shutdown: abandoning it would cost the stream, and the drain's acknowledgements with it.
func (c *Consumer) resize(window int) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.intake), resizeTimeout)
	defer cancel()
	c.applied.Store(int64(window))
	return c.stream.Resize(ctx, window)
}

func (c *Consumer) reconnect(ctx context.Context, cause error) error {
	_ = c.stream.Close() // It has already failed, with cause.
	if errors.Is(cause, driver.ErrClosed) {
		return cause
	}
	c.log.Warn("lost the subscription; reconnecting", "error", cause)
	schedule := NewBackOff()
	for {
		// Waiting first keeps a stream that always fails at once from spinning.
		if !Sleep(ctx, schedule.NextBackOff()) {
			return ctx.Err()
		}
		_, err := c.connect(ctx, reconnectTimeout)
		switch {
		case err == nil:
			c.log.Info("reconnected")
			return nil
		case errors.Is(err, driver.ErrClosed) || ctx.Err() != nil:
			return err
		}
		c.log.Warn("cannot reconnect yet", "error", err)
	}
}

// Connected reports whether the consumer has a live stream. Any goroutine may ask.
func (c *Consumer) Connected() bool { return !(*c.current.Load()).Lost() }

// Holding counts the deliveries whose retry or letter cannot be stored. Any goroutine may ask.
func (c *Consumer) Holding() int { return int(c.holding.Load()) }

// Stalled reports whether messages that wait in place fill the window, or their share of it. Any goroutine may ask.
func (c *Consumer) Stalled() bool {
	window := c.applied.Load()
	if sharer, ok := c.driver.(driver.WindowSharer); ok {
		window = int64(sharer.WindowShare(int(window)))
	}
	return c.retrying.Load() > 0 && window > 0 && c.idle.Load() >= window
}

func (c *Consumer) warnIfStalled() {
	const atMostEvery = 30 * time.Second
	last, now := c.stalledAt.Load(), time.Now()
	if c.Stalled() && now.Sub(time.Unix(0, last)) > atMostEvery && c.stalledAt.CompareAndSwap(last, now.UnixNano()) {
		c.log.Warn("stalled: messages that wait for a retry, or behind one with their key, fill the window", "window", c.applied.Load())
	}
}

// Close ends the consumer, after the last call to Next. It gives back what was
// prefetched, and waits until every delivery that Next returned is settled.
func (c *Consumer) Close() error {
	c.Limit(0)
	c.unsettled.Wait()
	return c.stream.Close()
}

// NewBackOff returns the schedule for trying a broker again, which has no end.
func NewBackOff() backoff.BackOff {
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
