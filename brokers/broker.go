// Package brokers opens a message broker by its URL, and offers it as a
// Watermill publisher and subscriber.
//
// Import an adapter, such as brokers/rabbitmq, or brokers/all, for its URL
// schemes. Each adapter also has a constructor, for the caller's own client or for
// settings that a URL cannot hold. Package driver has the contract that they fulfil.
package brokers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

type (
	// Subscription is a queue that receives a topic's messages, with its waiting
	// room and its parking queue. Only Topic is required.
	Subscription = driver.Subscription
	// Limits make the broker itself move messages to the parking queue.
	Limits = driver.Limits
	// Stats counts a subscription's messages.
	Stats = driver.Stats
)

// Errors to test for with errors.Is.
var (
	// ErrNoSubscription means that the broker would have dropped a published message.
	ErrNoSubscription = driver.ErrNoSubscription
	// ErrQueueNotFound means that a queue that was named does not exist.
	ErrQueueNotFound = driver.ErrQueueNotFound
	// ErrClosed means that [Broker.Close] has been called.
	ErrClosed = driver.ErrClosed
	// ErrIncomplete means that a scan read what it could, but may have missed some letters.
	ErrIncomplete = driver.ErrIncomplete
)

// defaultTimeout bounds a call whose context has no deadline.
const defaultTimeout = 30 * time.Second

// Broker is a connection to a message broker, which it restores by itself.
// It is safe for concurrent use.
type Broker struct {
	driver     driver.Driver
	marshaling driver.Marshaling
	telemetry  *telemetry.Publisher
	subscriber *Subscriber

	open  context.Context //nolint:containedctx // It is the broker's lifetime.
	shut  context.CancelFunc
	close func() error
	// mu orders subscriptions.Add before Close's Wait.
	mu            sync.Mutex
	subscriptions sync.WaitGroup
}

var (
	_ message.Publisher            = (*Broker)(nil)
	_ message.Subscriber           = (*Broker)(nil)
	_ message.SubscribeInitializer = (*Broker)(nil)
)

// New wraps a driver. It is for adapters; services call Open or an adapter's constructor.
func New(d driver.Driver) *Broker {
	b := &Broker{driver: d, marshaling: convert.For(d), telemetry: telemetry.ForPublisher(d.String())}
	b.open, b.shut = context.WithCancel(context.Background())
	b.subscriber = b.Subscriber(SubscriberConfig{})
	b.close = sync.OnceValue(func() error {
		b.mu.Lock()
		b.shut()
		b.mu.Unlock()
		b.subscriptions.Wait()
		return d.Close()
	})
	return b
}

// Driver returns the adapter underneath, for tools that work on queues directly.
func (b *Broker) Driver() driver.Driver { return b.driver }

// String names the broker, without credentials.
func (b *Broker) String() string { return b.driver.String() }

// Close ends all subscriptions and disconnects. Stop a router first, so that it can drain.
func (b *Broker) Close() error { return b.close() }

// Publish returns once the broker has durably stored the messages for every
// subscription of the topic. With no subscription it returns ErrNoSubscription.
// After any other error some messages may have been stored.
//
// It obeys the first message's context, and takes at most 30 seconds if that
// has no deadline.
func (b *Broker) Publish(topic string, messages ...*message.Message) error {
	ctx := context.Background()
	envelopes := make([]deadletter.Envelope, len(messages))
	for i, msg := range messages {
		if msg == nil {
			return publishError(topic, fmt.Errorf("message %d is nil", i))
		}
		if i == 0 {
			ctx = msg.Context()
		}
		var err error
		if envelopes[i], err = b.marshaling.Marshal(msg); err != nil {
			return publishError(topic, err)
		}
	}
	return publishError(topic, b.send(ctx, topic, envelopes, func(i int) context.Context { return messages[i].Context() }))
}

// Send is Publish for messages with a key, typed headers or native properties.
func (b *Broker) Send(ctx context.Context, topic string, messages ...deadletter.Envelope) error {
	return publishError(topic, b.send(ctx, topic, slices.Clone(messages), func(int) context.Context { return ctx }))
}

func publishError(topic string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("publish to %q: %w", topic, err)
}

// send adds each message's trace context, from contextOf, to the given slice.
func (b *Broker) send(ctx context.Context, topic string, messages []deadletter.Envelope, contextOf func(int) context.Context) error {
	if topic == "" {
		return errors.New("the topic is empty")
	}
	if err := driver.CheckName(topic); err != nil {
		return fmt.Errorf("the topic %w", err)
	}
	for i := range messages {
		if err := messages[i].Headers.Validate(); err != nil {
			return err
		}
	}
	if len(messages) == 0 {
		return nil
	}
	ctx, cancel := withDefaultTimeout(ctx)
	defer cancel()
	sending := b.telemetry.Begin(topic, messages, contextOf)
	errs := b.driver.Send(ctx, driver.Destination{Subscription: Subscription{Topic: topic}}, messages)
	sending.End(ctx, errs)
	return cmp.Or(errs...)
}

// Declare creates a subscription ahead of its consumer, so that messages
// published from now on wait for it. Routes declare their own.
func (b *Broker) Declare(ctx context.Context, sub Subscription) error {
	sub, err := sub.Resolve(b.driver)
	if err != nil {
		return err
	}
	ctx, cancel := withDefaultTimeout(ctx)
	defer cancel()
	_, err = b.driver.Declare(ctx, sub) // Whoever consumes it logs the warnings.
	return err
}

// Stats counts a subscription's ready, waiting and parked messages.
func (b *Broker) Stats(ctx context.Context, sub Subscription) (Stats, error) {
	sub, err := sub.Resolve(b.driver)
	if err != nil {
		return Stats{}, err
	}
	ctx, cancel := withDefaultTimeout(ctx)
	defer cancel()
	return b.driver.Stats(ctx, sub)
}

// Subscribe consumes the topic's subscription that has no group, one message at
// a time. [Broker.Subscriber] offers more.
func (b *Broker) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	return b.subscriber.Subscribe(ctx, topic)
}

// SubscribeInitialize declares what Subscribe would consume.
func (b *Broker) SubscribeInitialize(topic string) error {
	return b.subscriber.SubscribeInitialize(topic)
}

// SetKey gives a message a key for Publish. A route keeps the order of messages
// with the same key, and Kafka keeps them on one partition.
func SetKey(msg *message.Message, key string) { msg.Metadata.Set(convert.KeyMetadata, key) }

// EnvelopeFrom returns a copy of the message that a handler's context belongs
// to, with its key, typed headers, native properties and original routing key.
func EnvelopeFrom(ctx context.Context) (deadletter.Envelope, bool) {
	envelope, ok := ctx.Value(intake.EnvelopeKey{}).(*deadletter.Envelope)
	if !ok {
		return deadletter.Envelope{}, false
	}
	clone := envelope.Clone()
	clone.Headers = clone.Headers.Without(deadletter.IsBookkeeping)
	return clone, true
}

func withDefaultTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, bounded := ctx.Deadline(); bounded {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, defaultTimeout)
}
