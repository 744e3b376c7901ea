// Package pubsub makes a Tailrace broker of any Watermill publisher and subscriber.
//
// Those two interfaces can only publish to a topic and consume one. So retries
// wait in place, and letters are published to a topic by convention, <queue>.dlq.
// What needs more is refused with an error that wraps [errors.ErrUnsupported]:
// listing, replay, stats, limits, typed headers and native properties. There is no
// journal, so a restart resets the count of attempts, and crash isolation is off.
// Delivery and parking are as safe as the wrapped transport makes them.
package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
)

// Config has the transport, which stays the caller's to close.
type Config struct {
	// Name says what it is, such as "sqs", on letters and in telemetry. The default is "watermill".
	Name      string
	Publisher message.Publisher
	// Subscriber serves the routes without a Group.
	Subscriber message.Subscriber
	// Groups has a subscriber for each Group that routes use.
	Groups map[string]message.Subscriber
}

// New wraps a transport.
func New(config Config) (*brokers.Broker, error) {
	if config.Publisher == nil {
		return nil, errors.New("pubsub: a Publisher is required, to park messages with")
	}
	t := &transport{Config: config}
	t.open, t.shut = context.WithCancel(context.Background())
	return brokers.New(t), nil
}

type transport struct {
	Config
	open context.Context //nolint:containedctx // It is the driver's lifetime.
	shut context.CancelFunc
	// initialized has the parking topics that the subscriber was asked to create.
	initialized sync.Map
}

var _ driver.InPlaceRetrier = (*transport)(nil)

func (*transport) RetriesInPlace() {}

func (t *transport) String() string { return cmp.Or(t.Name, "watermill") + ":" }

func unsupported(what string) error {
	return fmt.Errorf("a wrapped Watermill transport cannot %s: %w", what, errors.ErrUnsupported)
}

func (t *transport) subscriber(sub driver.Subscription) (message.Subscriber, error) {
	switch {
	case sub.Group == "" && t.Subscriber == nil:
		return nil, errors.New("pubsub.Config has no Subscriber")
	case sub.Group == "":
		return t.Subscriber, nil
	case t.Groups[sub.Group] == nil:
		return nil, fmt.Errorf("pubsub.Config.Groups has no subscriber for the group %q", sub.Group)
	default:
		return t.Groups[sub.Group], nil
	}
}

func (t *transport) Declare(_ context.Context, sub driver.Subscription) ([]string, error) {
	subscriber, err := t.subscriber(sub)
	if err = cmp.Or(err, sub.RefuseLimits("a wrapped Watermill transport")); err != nil {
		return nil, err
	}
	warnings := []string{"on a wrapped Watermill transport, a restart resets a message's attempts, and one that kills the process is never parked"}
	// Some transports drop what is published to a topic that was never subscribed to.
	if initializer, ok := subscriber.(message.SubscribeInitializer); ok {
		if _, again := t.initialized.LoadOrStore(sub.DeadLetterQueue, true); !again {
			if err := initializer.SubscribeInitialize(sub.DeadLetterQueue); err != nil {
				warnings = append(warnings, fmt.Sprintf("make sure that the parking topic %q exists; creating it failed: %v", sub.DeadLetterQueue, err))
			}
		}
	}
	return warnings, nil
}

func (t *transport) Send(ctx context.Context, to driver.Destination, envelopes []deadletter.Envelope) []error {
	if err := t.publish(ctx, to, envelopes); err != nil {
		return driver.FailAll(len(envelopes), err)
	}
	return nil
}

func (t *transport) publish(ctx context.Context, to driver.Destination, envelopes []deadletter.Envelope) error {
	topic := to.Subscription.Topic
	switch {
	case t.open.Err() != nil:
		return driver.ErrClosed
	case to.Kind == driver.ToQueue:
		return unsupported("send to one subscription")
	case to.Kind == driver.ToParking:
		topic = to.Subscription.DeadLetterQueue
	}
	messages := make([]*message.Message, len(envelopes))
	for i := range envelopes {
		if !isPlain(&envelopes[i]) {
			return unsupported("carry typed headers or native properties")
		}
		messages[i] = convert.ToMessageWhole(&envelopes[i])
		// A transport may pass the context on to its consumers, who must not find it ended.
		messages[i].SetContext(context.WithoutCancel(ctx))
	}
	published := make(chan error, 1)
	go func() { published <- t.Publisher.Publish(topic, messages...) }()
	select {
	case err := <-published:
		return err
	case <-ctx.Done():
		return fmt.Errorf("the publisher has not returned: %w", ctx.Err())
	case <-t.open.Done():
		return driver.ErrClosed
	}
}

func isPlain(envelope *deadletter.Envelope) bool {
	for _, header := range envelope.Headers {
		if _, isText := header.Value.(string); !isText {
			return false
		}
	}
	return envelope.Properties == deadletter.Properties{}
}

func (*transport) Scan(context.Context, string, driver.ScanMode, driver.Visitor) error {
	return unsupported("read a topic without consuming it, so open the broker by its URL to list or replay")
}

func (*transport) Stats(context.Context, driver.Subscription) (driver.Stats, error) {
	return driver.Stats{}, unsupported("count messages")
}

func (t *transport) Close() error {
	t.shut()
	return nil
}
