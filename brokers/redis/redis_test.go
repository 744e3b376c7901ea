package redis_test

import (
	"errors"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

var errDown = errors.New("the dependency is down")

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func TestPromises(t *testing.T) {
	space := redistest.Require(t)
	t.Parallel()
	brokertest.Run(t, harness(space))
}

func harness(space *redistest.Space) brokertest.Harness {
	return brokertest.Harness{URL: space.URL, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		space.Do(t, "DEL", space.Key(queue))
	}}
}

func TestWatermill(t *testing.T) {
	url := redistest.URL(t)
	t.Parallel()
	brokertest.RunWatermill(t, brokertest.Harness{URL: url})
}

func TestPromisesOnRedis7(t *testing.T) {
	rig.Brokers(t, "Redis")
	t.Parallel()
	space, _ := redistest.Private(t, "redis7")
	brokertest.Run(t, harness(space))
}
