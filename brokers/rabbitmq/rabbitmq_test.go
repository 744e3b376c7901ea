package rabbitmq_test

import (
	"errors"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
)

var errDown = errors.New("the dependency is down")

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	// The clock that times the matching of policies' patterns runs on for a second or two.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/dlclark/regexp2/v2.runClock"))
}

func harness(host *rabbittest.Host) brokertest.Harness {
	return brokertest.Harness{URL: host.URL, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		host.Dial(t).Delete(queue)
	}}
}

func TestPromises(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { brokertest.Run(t, harness(host)) })
}

func TestPromisesOnClassicQueues(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { brokertest.Run(t, harness(host.With("queue_type=classic"))) })
}

func TestWatermill(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { brokertest.RunWatermill(t, harness(host)) })
}
