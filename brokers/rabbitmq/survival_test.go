package rabbitmq_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// returns waits for a call that must not hang. The fault that it meets outlasts the wait.
func returns(t *testing.T, what string, call func() error) error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- call() }()
	return rig.Receive(t, what+" to return", result)
}

// publishFails sends more than the sockets can buffer, which is where the client ignores its context.
func publishFails(t *testing.T, broker *brokers.Broker, topic string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	batch := make([]*message.Message, 40)
	for i := range batch {
		batch[i] = message.NewMessageWithContext(ctx, "unconfirmed", make([]byte, 1<<20))
	}
	if err := returns(t, "Publish", func() error { return broker.Publish(topic, batch...) }); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the deadline", err)
	}
}

func failBad(msg *message.Message) error {
	if msg.UUID == "bad" {
		return middleware.Permanent(errDown)
	}
	return nil
}

func TestMemoryAlarm(t *testing.T) {
	rabbittest.Require(t)
	t.Parallel()
	for _, node := range []string{"rabbitmq", "rabbitmq3"} {
		nodes := rig.StartNodes(t, node)
		host := rabbittest.HostOn(t, nodes, node)
		service, producer := host.Open(t), host.Open(t)
		for _, topic := range []string{"orders", "bulk"} {
			rig.Must(t, producer.Declare(t.Context(), brokers.Subscription{Topic: topic}))
		}
		rig.Publish(t, producer, "orders", append([]string{"bad"}, rig.IDs("m", 300)...)...)
		nodes.Run("ctl", node, "set_vm_memory_high_watermark", "0")
		rig.Poll(t, "the alarm", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return producer.Publish("bulk", message.NewMessageWithContext(ctx, "probe", nil)) != nil
		})
		publishFails(t, producer, "bulk")
		rig.Must(t, returns(t, "Close", producer.Close))

		// A service can start and drain the backlog, which is what ends an alarm. It holds what it cannot park.
		s := rig.Start(t, service, orders, failBad)
		s.AwaitHandled(300)
		s.AwaitLog("cannot park", 1)
		rig.Equal(t, "health", s.Router.Health(), router.Health{
			Routes: []router.RouteHealth{{Name: "orders", State: router.CannotPark, Guard: router.GuardWatching, Holding: 1}},
		})

		nodes.Run("ctl", node, "set_vm_memory_high_watermark", "0.6")
		rig.Equal(t, "calls of the bad message", s.AwaitParked(1).Attempts("bad"), []int{1})
		rig.OnlyLetter(t, service, "orders.dlq")
		rig.Equal(t, "healthy", s.Router.Health().OK, true)
	}
}

func TestHalfOpenConnections(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		proxy, through := host.Proxy(t)
		service, producer := through.With("heartbeat=2").Open(t), through.With("heartbeat=600").Open(t)
		s := rig.Start(t, service, orders, failBad)
		leaving := rig.Start(t, producer, router.Route{Topic: "bulk", Retry: rig.Quick}, rig.Succeed)
		proxy.Stall()

		// With no heartbeat to help, deadlines still hold.
		publishFails(t, producer, "bulk")
		leaving.Stop()
		rig.Must(t, returns(t, "Close", producer.Close))

		s.AwaitLog("reconnected", 1)
		rig.Publish(t, host.Open(t), "orders", "bad", "good")
		s.AwaitParked(1)
		s.AwaitHandled(1)
	})
}
