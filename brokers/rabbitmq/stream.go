package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// stream consumes one queue on one channel.
type stream struct {
	*acker
	open    context.Context //nolint:containedctx // It is the driver's lifetime.
	channel *amqp.Channel
	queue   string
	options wamqp.ConsumeConfig
	closed  <-chan *amqp.Error
	// cancelled has an element once the broker has ended the consumer, as when its queue is deleted.
	cancelled <-chan string
	broken    atomic.Bool
	close     func() error

	consumer   consumer
	generation int
	// leftover holds what earlier consumers had prefetched, by tag.
	leftover []amqp.Delivery
	lastTag  uint64
}

type consumer struct {
	tag        string
	deliveries <-chan amqp.Delivery
}

func (r *rabbit) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return r.openStream(ctx, func(channel *amqp.Channel) (driver.Stream, error) {
		s := &stream{
			acker: newAcker(channel), open: r.open, channel: channel, queue: sub.Queue,
			closed:    channel.NotifyClose(make(chan *amqp.Error, 1)),
			cancelled: channel.NotifyCancel(make(chan string, 2)), // one for each consumer during a resize
		}
		s.close = sync.OnceValue(s.flushAndClose)
		if r.watermill != nil {
			s.options = r.watermill.Consume
		}
		if err := s.replaceConsumer(window); err != nil {
			_ = s.Close() // The refusal has closed the channel.
			return nil, fmt.Errorf("cannot consume %q: %w", sub.Queue, err)
		}
		return s, nil
	})
}

// openStream starts a stream on a new channel, and closes one that starts too late.
func (r *rabbit) openStream(ctx context.Context, start func(*amqp.Channel) (driver.Stream, error)) (driver.Stream, error) {
	conn, err := r.consuming.get(ctx)
	if err != nil {
		return nil, err
	}
	return await(ctx, func() (driver.Stream, error) {
		channel, err := conn.Channel()
		if err != nil {
			return nil, err
		}
		return start(channel)
	}, func(s driver.Stream) { _ = s.Close() })
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	if s.Lost() {
		return driver.Delivery{}, s.whyLost()
	}
	var delivery amqp.Delivery
	if len(s.leftover) > 0 && s.leftover[0].DeliveryTag == s.lastTag+1 {
		delivery, s.leftover[0] = s.leftover[0], amqp.Delivery{}
		s.leftover = s.leftover[1:]
	} else {
		var open bool
		select {
		case delivery, open = <-s.consumer.deliveries:
			if !open {
				return driver.Delivery{}, s.whyLost()
			}
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
	s.releaseUpTo(delivery.DeliveryTag - 1) // The client drops what arrives for a consumer after its end.
	s.lastTag = delivery.DeliveryTag
	return driver.Delivery{Message: fromConsumed(&delivery), Tag: delivery.DeliveryTag, Redelivered: delivery.Redelivered}, nil
}

func (s *stream) releaseUpTo(tag uint64) {
	for s.lastTag < tag {
		s.lastTag++
		s.Release(s.lastTag)
	}
	s.leftover = slices.DeleteFunc(s.leftover, func(d amqp.Delivery) bool { return d.DeliveryTag <= tag })
}

func (s *stream) Resize(ctx context.Context, window int) error {
	if s.Lost() {
		return s.whyLost()
	}
	err := do(ctx, func() error { return s.replaceConsumer(window) })
	if err != nil {
		s.broken.Store(true) // Abandoned work may still be changing the consumer.
	}
	return err
}

// replaceConsumer changes the prefetch, which is fixed for a consumer's life.
// The new one starts first: a queue may delete itself when its last consumer ends.
func (s *stream) replaceConsumer(window int) error {
	old := s.consumer
	s.consumer = consumer{}
	if s.options.Exclusive {
		if err := s.cancel(old); err != nil {
			return err
		}
		old = consumer{}
	}
	if window > 0 {
		s.generation++
		s.setWindow(window)
		s.consumer.tag = cmp.Or(s.options.Consumer, "tailrace") + "-" + strconv.Itoa(s.generation)
		err := s.channel.Qos(min(window, math.MaxUint16), 0, false)
		if err == nil {
			s.consumer.deliveries, err = s.channel.Consume(s.queue, s.consumer.tag, false, s.options.Exclusive, false, false, s.options.Arguments)
		}
		if err != nil {
			return err
		}
	}
	err := s.cancel(old)
	if last := len(s.leftover) - 1; window == 0 && last >= 0 {
		s.releaseUpTo(s.leftover[last].DeliveryTag)
	}
	return err
}

func (s *stream) cancel(c consumer) error {
	if c.deliveries == nil {
		return nil
	}
	if err := s.channel.Cancel(c.tag, false); err != nil {
		return err
	}
	for delivery := range c.deliveries {
		s.leftover = append(s.leftover, delivery)
	}
	slices.SortFunc(s.leftover, func(a, b amqp.Delivery) int { return cmp.Compare(a.DeliveryTag, b.DeliveryTag) })
	return nil
}

func (s *stream) Lost() bool { return s.channel.IsClosed() || len(s.cancelled) > 0 || s.broken.Load() }

func (s *stream) whyLost() error {
	switch {
	case s.open.Err() != nil:
		return driver.ErrClosed
	case s.channel.IsClosed():
		return closeReason(<-s.closed)
	default:
		return errors.New("RabbitMQ ended the consumer, as it does when the queue is deleted")
	}
}

func (s *stream) Close() error { return s.close() }

func (s *stream) flushAndClose() error {
	s.broken.Store(true)
	return closeAfter(s.acker, s.channel)
}

// closeAfter closes a channel once its acknowledgements are sent.
func closeAfter(acks *acker, channel *amqp.Channel) error {
	const patience = 10 * time.Second // It outlasts a busy broker, since a message whose acknowledgement is lost is handled again.
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return do(ctx, func() error {
		acks.finish()
		return channel.Close()
	})
}
