package brokers

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// SubscriberConfig configures a Subscriber. The zero value is valid.
type SubscriberConfig struct {
	// Subscription is the pattern for each call to Subscribe, which supplies its Topic.
	Subscription Subscription
	// Concurrency is how many messages may await Ack or Nack at once. The default is 1.
	Concurrency int
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Subscriber is a Watermill subscriber, for a stock Watermill router. A nacked
// message is delivered again at once; package middleware adds retries and parking.
type Subscriber struct {
	broker *Broker
	config SubscriberConfig

	open          context.Context //nolint:containedctx // It is the subscriber's lifetime.
	shut          context.CancelFunc
	subscriptions sync.WaitGroup // guarded like the broker's
}

// Subscriber returns a subscriber whose Close leaves the broker open.
func (b *Broker) Subscriber(config SubscriberConfig) *Subscriber {
	s := &Subscriber{broker: b, config: config}
	s.open, s.shut = context.WithCancel(b.open)
	return s
}

func (s *Subscriber) subscription(topic string) Subscription {
	sub := s.config.Subscription
	sub.Topic = topic
	return sub
}

// SubscribeInitialize declares what Subscribe would consume.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	return s.broker.Declare(s.open, s.subscription(topic))
}

// Subscribe declares the subscription and delivers its messages, until ctx ends
// or the subscriber is closed.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	if s.config.Concurrency < 0 {
		return nil, fmt.Errorf("SubscriberConfig.Concurrency is %d; it must not be negative", s.config.Concurrency)
	}
	sub, err := s.subscription(topic).Resolve(s.broker.driver)
	if err != nil {
		return nil, err
	}
	ctx, end, err := s.begin(ctx)
	if err != nil {
		return nil, err
	}
	consumer, err := intake.Start(ctx, s.broker.driver, sub, intake.Options{
		Concurrency: cmp.Or(s.config.Concurrency, 1), Logger: s.config.Logger,
	})
	if err != nil {
		end()
		return nil, err
	}
	out := make(chan *message.Message)
	go func() {
		defer end()
		defer close(out)
		defer consumer.Close() // The broker redelivers what could not be acknowledged.
		for {
			delivery, err := consumer.Next(ctx)
			if err != nil {
				return
			}
			emit(ctx, delivery, out)
		}
	}()
	return out, nil
}

// begin registers a subscription that lasts as long as ctx and the subscriber.
func (s *Subscriber) begin(ctx context.Context) (_ context.Context, end func(), err error) {
	s.broker.mu.Lock()
	defer s.broker.mu.Unlock()
	if s.open.Err() != nil {
		return nil, nil, ErrClosed
	}
	s.subscriptions.Add(1)
	s.broker.subscriptions.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.open, cancel)
	return ctx, func() {
		unlink()
		cancel()
		s.subscriptions.Done()
		s.broker.subscriptions.Done()
	}, nil
}

func emit(ctx context.Context, delivery *intake.Delivery, out chan<- *message.Message) {
	ctx, cancel := context.WithCancel(ctx)
	msg := delivery.Watermill(ctx)
	if delivery.DecodeErr != nil {
		defer cancel()
		delivery.Settle(parkUndecodable(ctx, delivery) == nil)
		return
	}
	if delivery.TakeWorker(ctx) {
		select {
		case out <- msg:
		case <-ctx.Done():
		}
	}
	go func() {
		defer cancel()
		select {
		case <-msg.Acked():
		case <-msg.Nacked():
		case <-ctx.Done():
			msg.Nack() // no effect if Ack came first
		}
		delivery.Settle(msg.Ack())
	}()
}

// parkUndecodable parks a message that no middleware can see, as it has no Watermill form.
func parkUndecodable(ctx context.Context, delivery *intake.Delivery) error {
	letter := deadletter.Resume(delivery.Message, delivery.Subscription().Queue)
	letter.Reason, letter.LastFailedAt = deadletter.Permanent, time.Now()
	letter.Error = deadletter.Error{
		Class: deadletter.ClassPermanent, Message: safetext.WithoutPasswords(delivery.DecodeErr.Error()),
	}
	return delivery.Park(ctx, &letter)
}

// Close ends the subscriber's subscriptions. Unsettled messages go back to the broker.
func (s *Subscriber) Close() error {
	s.broker.mu.Lock()
	s.shut()
	s.broker.mu.Unlock()
	s.subscriptions.Wait()
	return nil
}
