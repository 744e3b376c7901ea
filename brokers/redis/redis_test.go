package redis_test

import (
	"errors"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/redistest"
)

var errDown = errors.New("the dependency is down")

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func TestPromises(t *testing.T) {
	space := redistest.Require(t)
	t.Parallel()
	brokertest.Run(t, brokertest.Harness{URL: space.URL, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		space.Do(t, "DEL", space.Key(queue))
	}})
}

func TestWatermill(t *testing.T) {
	url := redistest.URL(t)
	t.Parallel()
	brokertest.RunWatermill(t, brokertest.Harness{URL: url})
}
