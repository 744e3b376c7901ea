package triage_test

import (
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

var rejected = triage.Filter{Reasons: []deadletter.Reason{deadletter.Rejected}}

// borrowed is a broker for a stock router, which publishes to orders.dlq and cannot close it.
type borrowed struct {
	*brokers.Broker
	t *testing.T
}

func (borrowed) Close() error { return nil }

func (p borrowed) Publish(_ string, messages ...*message.Message) error {
	rig.Park(p.t, p.Broker, "orders", convert.ToEnvelope(messages[0]))
	return nil
}

// poison has Watermill's own PoisonQueue park a message from the topic orders, which has two subscriptions.
func poison(t *testing.T) *brokers.Broker {
	t.Helper()
	broker := memory.New()
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	rig.Publish(t, broker, "orders", "m")
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Group: "audit"}))

	poisonQueue, err := stock.PoisonQueue(borrowed{broker, t}, "orders.dlq")
	rig.Must(t, err)
	r, err := message.NewRouter(message.RouterConfig{}, nil)
	rig.Must(t, err)
	r.AddConsumerHandler("charge", "orders", borrowed{broker, t}, func(*message.Message) error { return errors.New("too slow") }).AddMiddleware(poisonQueue)
	handled, stopped := make(chan struct{}), make(chan error, 1)
	r.AddMiddleware(func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			go func() { <-msg.Acked(); close(handled) }()
			return h(msg)
		}
	})
	go func() { stopped <- r.Run(t.Context()) }()
	rig.Receive(t, "the acknowledgement", handled)
	rig.Must(t, r.Close())
	rig.Must(t, <-stopped)
	return broker
}

func TestWatermillsPoisonQueue(t *testing.T) {
	letter := rig.OnlyLetter(t, poison(t), "orders.dlq")
	rig.Equal(t, "letter", []any{letter.Dialect, letter.Error.Message, letter.Origin, len(letter.Message.Headers)},
		[]any{deadletter.DialectWatermill, "too slow", deadletter.Origin{Queue: "orders", Topic: "orders", TopicOnly: true, Handler: "charge"}, 0})
}

func TestReplayOfATopicsLetter(t *testing.T) {
	for name, c := range map[string]struct {
		options       triage.ReplayOptions
		want          triage.Group
		orders, audit int
	}{
		"without consent": {triage.ReplayOptions{}, triage.Group{Target: "orders", FanOut: true, LeftBecause: triage.NeedsConsent}, 0, 0},
		"with consent":    {triage.ReplayOptions{FanOut: true}, triage.Group{Target: "orders", FanOut: true}, 1, 1},
		"to a topic":      {triage.ReplayOptions{ToTopic: "orders"}, triage.Group{Target: "orders", FanOut: true}, 1, 1},
		"to a queue":      {triage.ReplayOptions{To: "orders.audit"}, triage.Group{Target: "orders.audit"}, 0, 1},
		"to nobody":       {triage.ReplayOptions{ToTopic: "typo"}, triage.Group{Target: "typo", FanOut: true, LeftBecause: triage.NotStored}, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			broker := poison(t)
			c.options.Filter, c.want.Reason, c.want.Count = rejected, deadletter.Rejected, 1
			report, err := triage.Replay(t.Context(), broker, "orders.dlq", c.options)
			rig.Equal(t, "it failed", err != nil, c.want.LeftBecause == triage.NotStored)
			rig.Equal(t, "groups", report.Groups, []triage.Group{c.want})
			rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Ready: c.orders, Parked: report.Left})
			rig.AwaitStats(t, broker, "orders.audit", rig.Quick, brokers.Stats{Ready: c.audit})
		})
	}
}

// A route without a group has a queue with the topic's name.
func TestACopyForATopicHasNobodysCounters(t *testing.T) {
	broker := poison(t)
	_, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Filter: rejected, FanOut: true})
	rig.Must(t, err)
	rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Fail(middleware.Permanent(errors.New("no")))).AwaitParked(1)
	letter := rig.OnlyLetter(t, broker, "orders.dlq")
	rig.Equal(t, "replays, events and headers", []int{letter.Replays, len(letter.History), len(letter.Message.Headers)}, []int{0, 1, 0})
}

func TestAReplayHasOneTarget(t *testing.T) {
	_, err := triage.Replay(t.Context(), poison(t), "orders.dlq", triage.ReplayOptions{To: "a", ToTopic: "b"})
	rig.ErrorHas(t, err, "both set")
}
