package nats_test

import (
	"errors"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/natstest"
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
		URL: url + "?ack_wait=6s",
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
