package brokertest

import (
	"log/slog"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"

	"github.com/tailrace-go/tailrace/brokers"
)

// RunWatermill runs Watermill's pubsub/tests suite: in full, one message at a
// time and in order, and in its short form with sixteen at a time.
//
// Two of its tests are left out. TestNewSubscriberReceivesOldMessages is for
// logs, where an acknowledged message stays. TestReconnect has a data race of
// its own, so each adapter tests reconnection itself.
func RunWatermill(t *testing.T, harness Harness) {
	t.Helper()
	for name, concurrency := range map[string]int{"Ordered": 1, "Concurrent": 16} {
		t.Run(name, func(t *testing.T) {
			inGroup := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
				t.Helper()
				// Two brokers, as the suite goes on using a subscriber after closing its publisher.
				return harness.open(t), harness.open(t).Subscriber(brokers.SubscriberConfig{
					Subscription: brokers.Subscription{Group: group}, Concurrency: concurrency, Logger: slog.New(slog.DiscardHandler),
				})
			}
			tests.TestPubSub(t, tests.Features{
				ConsumerGroups: true, Persistent: true, ForceShort: concurrency > 1 || harness.Short,
				GuaranteedOrder: concurrency == 1, GuaranteedOrderWithSingleSubscriber: true,
			}, func(t *testing.T) (message.Publisher, message.Subscriber) {
				t.Helper()
				return inGroup(t, "")
			}, inGroup)
		})
	}
}
