package brokertest_test

import (
	"testing"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
)

func ExampleRun() {
	var t *testing.T // that of a test whose TestMain calls ServeIfChild
	brokertest.Run(t, brokertest.Harness{
		URL:         "mybroker://127.0.0.1:7000",
		DeleteQueue: func(t *testing.T, queue string) { t.Log("delete", queue, "with the broker's own client") },
		Skip:        map[string]string{"NothingLoops/LongHandlerRunsOnce": "it has no leases"},
	})
}
