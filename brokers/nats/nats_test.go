package nats_test

import (
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var errDown = errors.New("the dependency is down")

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func TestPromises(t *testing.T) {
	t.Parallel()
	url := natstest.URL(t)
	brokertest.Run(t, brokertest.Harness{
		URL: url,
		DeleteQueue: func(t *testing.T, queue string) {
			t.Helper()
			natstest.Dial(t, url).DeleteQueue(queue)
		},
	})
}

func TestWatermill(t *testing.T) {
	t.Parallel()
	brokertest.RunWatermill(t, brokertest.Harness{URL: natstest.URL(t)})
}

// setUp runs a test in parallel, on a server of its own.
func setUp(t *testing.T) (url string, broker *brokers.Broker, plain *natstest.Client) {
	t.Helper()
	t.Parallel()
	url = natstest.URL(t)
	return url, rig.Open(t, url), natstest.Dial(t, url)
}

var orders = router.Route{Topic: "orders", Retry: rig.Quick}

func declare(t *testing.T, broker *brokers.Broker, sub brokers.Subscription) brokers.Subscription {
	t.Helper()
	sub, err := sub.Resolve(broker.Driver())
	rig.Must(t, err)
	rig.Must(t, broker.Declare(t.Context(), sub))
	return sub
}

func failUntilReplayed(msg *message.Message) error {
	if middleware.AttemptFrom(msg.Context()).Replays == 0 {
		return errDown
	}
	return nil
}
