package chaos

import (
	"errors"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// killAfterCreatingQueues hits the moment in which a lone RabbitMQ forgets its
// newest quorum queue. Random faults find it only in long runs.
func killAfterCreatingQueues(t *testing.T, nodes *rig.Nodes, host *rabbittest.Host) {
	t.Helper()
	sub := brokers.Subscription{Topic: "new", Queue: "new", RetryQueue: "new.retry", DeadLetterQueue: "new.dlq"}
	for _, step := range []struct {
		queue string
		to    driver.Destination
	}{
		{"new", driver.Destination{Kind: driver.ToTopic, Subscription: sub}},
		{"new.retry.3600000ms", driver.Destination{Kind: driver.ToQueue, Subscription: sub, Delay: time.Hour}},
		{"new.dlq", driver.Destination{Kind: driver.ToParking, Subscription: sub}},
	} {
		broker := host.Open(t)
		rig.Must(t, broker.Declare(t.Context(), sub))
		if step.to.Kind == driver.ToParking {
			host.Dial(t).Delete(step.queue)
		}
		rig.Must(t, errors.Join(broker.Driver().Send(t.Context(), step.to, []deadletter.Envelope{{ID: "confirmed"}})...))
		nodes.Run("kill", host.Node)
		nodes.Run("start", host.Node)
		host.Dial(t).AwaitDepth(step.queue, 1)
	}
}
