package postgres_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
)

func TestMain(m *testing.M) {
	brokertest.ServeIfChild()
	goleak.VerifyTestMain(m)
}

func harness(t *testing.T) brokertest.Harness {
	t.Helper()
	url := postgrestest.URL(t)
	return brokertest.Harness{URL: url, DeleteQueue: func(t *testing.T, queue string) {
		t.Helper()
		postgrestest.Exec(t, url, `WITH gone AS (DELETE FROM tailrace_messages WHERE queue = $1) DELETE FROM tailrace_queues WHERE name = $1`, queue)
	}}
}

func TestPromises(t *testing.T) { brokertest.Run(t, harness(t)) }

func TestWatermill(t *testing.T) { brokertest.RunWatermill(t, harness(t)) }
