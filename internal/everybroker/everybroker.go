// Package everybroker runs a test on each durable broker.
package everybroker

import (
	"path/filepath"
	"testing"

	_ "github.com/tailrace-go/tailrace/brokers/all" // for Open
	"github.com/tailrace-go/tailrace/internal/kafkatest"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/redistest"
)

// SQLite returns the URL of a file that does not exist yet.
func SQLite(t *testing.T) string { return "sqlite:" + filepath.Join(t.TempDir(), "tailrace.db") }

// RabbitMQ returns the URL of a new virtual host on RabbitMQ 4.
func RabbitMQ(t *testing.T) string { return onRabbitMQ("rabbitmq")(t) }

func onRabbitMQ(node string) func(*testing.T) string {
	return func(t *testing.T) string { return rabbittest.NewHost(t, rabbittest.Require(t), node).URL }
}

// Run gives each subtest the URL of an empty broker that it has to itself. They run in parallel.
func Run(t *testing.T, test func(t *testing.T, url string)) {
	t.Helper()
	for name, url := range map[string]func(*testing.T) string{
		"sqlite": SQLite, "rabbitmq": RabbitMQ, "rabbitmq3": onRabbitMQ("rabbitmq3"),
		"kafka": kafkatest.URL, "nats": natstest.URL, "redis": redistest.URL, "postgres": postgrestest.URL,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, url(t))
		})
	}
}
