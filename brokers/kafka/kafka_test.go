package kafka_test

import (
	"errors"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/kafkatest"
)

var errDown = errors.New("the dependency is down")

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m, kafkatest.SaramaMetrics)
}

func TestPromises(t *testing.T) {
	cluster := kafkatest.Require(t)
	t.Parallel()
	brokertest.Run(t, brokertest.Harness{
		// The services that are killed have the shortest session that Kafka allows, so that cases wait less for them.
		URL: cluster.With("session_timeout=6s").URL, Open: cluster.Open,
		DeleteQueue: func(t *testing.T, queue string) {
			t.Helper()
			cluster.Dial(t).Delete(queue)
		},
		Skip: map[string]string{"LookingChangesNothing/RouteOnAParkingQueue": "consuming a topic removes nothing from it"},
	})
}

func TestWatermill(t *testing.T) {
	cluster := kafkatest.Require(t)
	t.Parallel()
	// Order holds within a partition. The suite's 50 subscribers would only take turns at joining one group.
	brokertest.RunWatermill(t, brokertest.Harness{URL: cluster.With("partitions=1").URL, Short: true})
}
