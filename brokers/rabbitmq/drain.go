package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

var _ driver.Drainer = (*rabbit)(nil)

// drain consumes a work queue and its slots on one channel. Speed matters less than in a stream.
type drain struct {
	*acker
	channel *amqp.Channel
	// queues starts with the work queue.
	queues []string
	ended  chan struct{}
	end    func()
	close  func() error

	round      *drainRound
	generation int
}

// drainRound is one consumer on each queue.
type drainRound struct {
	tags       []string
	deliveries chan amqp.Delivery
	// givingBack is closed to release what the consumers have prefetched.
	givingBack chan struct{}
	forwarding sync.WaitGroup
}

func (r *rabbit) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	if _, err := r.depthOf(ctx, sub.Queue); err != nil {
		return nil, err
	}
	slots, err := r.occupiedSlots(ctx, sub)
	if err != nil {
		return nil, err
	}
	return r.openStream(ctx, func(channel *amqp.Channel) (driver.Stream, error) {
		d := &drain{acker: newAcker(channel), channel: channel, queues: append([]string{sub.Queue}, slots...)}
		d.ended = make(chan struct{})
		d.end = sync.OnceFunc(func() { close(d.ended) })
		d.close = sync.OnceValue(func() error {
			d.end()
			return closeAfter(d.acker, channel)
		})
		if err := d.consume(window); err != nil {
			_ = d.Close() // The refusal has closed the channel.
			return nil, fmt.Errorf("cannot drain %q: %w", sub.Queue, err)
		}
		return d, nil
	})
}

// occupiedSlots asks after every slot that could exist, unless the management API lists those that do.
func (r *rabbit) occupiedSlots(ctx context.Context, sub driver.Subscription) (slots []string, err error) {
	host, _ := r.survey(ctx)
	for _, delay := range grid {
		name := slotName(sub, delay)
		if host != nil && (host.Queue(name) == nil || host.Role(host.Queue(name)) != vhost.Slot) {
			continue
		}
		switch depth, err := r.depthOf(ctx, name); {
		case depth > 0:
			slots = append(slots, name)
		case err != nil && !errors.Is(err, driver.ErrQueueNotFound):
			return nil, err
		}
	}
	return slots, nil
}

// consume gives half of the window to the work queue, and shares the rest among the slots.
func (d *drain) consume(window int) error {
	round := &drainRound{deliveries: make(chan amqp.Delivery), givingBack: make(chan struct{})}
	d.round = round
	if window == 0 {
		return nil
	}
	d.setWindow(window)
	slots := len(d.queues) - 1
	perSlot := max(1, window/2/max(1, slots))
	for i, queue := range d.queues {
		share := perSlot
		if i == 0 {
			share = max(1, window-perSlot*slots)
		}
		if err := d.channel.Qos(min(share, math.MaxUint16), 0, false); err != nil {
			return err
		}
		d.generation++
		tag := "tailrace-drain-" + strconv.Itoa(d.generation)
		deliveries, err := d.channel.Consume(queue, tag, false, false, false, false, nil)
		if err != nil {
			return err
		}
		round.tags = append(round.tags, tag)
		round.forwarding.Go(func() { d.forward(round, deliveries) })
	}
	return nil
}

func (d *drain) forward(round *drainRound, deliveries <-chan amqp.Delivery) {
	for delivery := range deliveries {
		select {
		case round.deliveries <- delivery:
		case <-round.givingBack:
			d.Release(delivery.DeliveryTag)
		case <-d.ended:
		}
	}
	select {
	case <-round.givingBack:
	default:
		d.end()
	}
}

func (d *drain) Next(ctx context.Context) (driver.Delivery, error) {
	if d.Lost() {
		return driver.Delivery{}, d.whyLost()
	}
	select {
	case delivery := <-d.round.deliveries:
		return driver.Delivery{Message: fromConsumed(&delivery), Tag: delivery.DeliveryTag, Redelivered: delivery.Redelivered}, nil
	case <-d.ended:
		return driver.Delivery{}, d.whyLost()
	case <-ctx.Done():
		return driver.Delivery{}, ctx.Err()
	}
}

func (d *drain) Resize(ctx context.Context, window int) error {
	if d.Lost() {
		return d.whyLost()
	}
	err := do(ctx, func() error {
		close(d.round.givingBack)
		for _, tag := range d.round.tags {
			if err := d.channel.Cancel(tag, false); err != nil {
				return err
			}
		}
		d.round.forwarding.Wait()
		return d.consume(window)
	})
	if err != nil {
		d.end()
	}
	return err
}

func (d *drain) Lost() bool {
	select {
	case <-d.ended:
		return true
	default:
		return d.channel.IsClosed()
	}
}

func (d *drain) whyLost() error {
	return fmt.Errorf("the drain of %q has ended: a queue was deleted, or the connection closed", d.queues[0])
}

func (d *drain) Close() error { return d.close() }
