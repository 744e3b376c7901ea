package all_test

import (
	"errors"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

// onServers runs a test on each named broker, with its address and a way to put other hosts into its URL.
func onServers(t *testing.T, names []string, test func(t *testing.T, address string, at func(hosts string) string)) {
	t.Helper()
	dir := rig.Brokers(t, "the brokers with a server")
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := rig.ReadLine(t, filepath.Join(dir, name, "url"))
			if name == "postgres" { // Opening creates its tables.
				server = postgrestest.URL(t)
			}
			parsed, err := url.Parse(server)
			rig.Must(t, err)
			test(t, parsed.Host, func(hosts string) string { return strings.Replace(server, parsed.Host, hosts, 1) })
		})
	}
}

func TestOpenWaitsForABusyBroker(t *testing.T) {
	onServers(t, []string{"rabbitmq", "kafka", "nats", "redis", "postgres"}, func(t *testing.T, address string, at func(string) string) {
		proxy := rig.NewProxy(t, address)
		proxy.DelayNext(6500 * time.Millisecond)
		rig.Open(t, at(proxy.Address))
	})
}

// RabbitMQ adds three seconds of its own before it refuses a password.
func TestABusyRabbitMQStillNamesAWrongPassword(t *testing.T) {
	onServers(t, []string{"rabbitmq"}, func(t *testing.T, address string, at func(string) string) {
		proxy := rig.NewProxy(t, address)
		proxy.DelayNext(3500 * time.Millisecond)
		rig.Refused(t, strings.Replace(at(proxy.Address), ":guest@", ":hunter2@", 1), "password")
	})
}

func TestOpenPassesOverASilentHost(t *testing.T) {
	onServers(t, []string{"kafka", "nats", "postgres"}, func(t *testing.T, address string, at func(string) string) {
		both := at(rig.Listen(t).Addr().String() + "," + address)
		var opening sync.WaitGroup
		for range 6 { // NATS's client shuffles its hosts.
			opening.Go(func() {
				broker, err := brokers.Open(t.Context(), both)
				if err == nil {
					err = broker.Close()
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		opening.Wait()
	})
}

// Kafka's client goes on using its seeds after it has connected.
func TestARouteRunsWithASilentKafkaSeed(t *testing.T) {
	onServers(t, []string{"kafka"}, func(t *testing.T, address string, at func(string) string) {
		broker, topic := rig.Open(t, at(rig.Listen(t).Addr().String()+","+address)), rig.Topic()
		s := rig.Start(t, broker, router.Route{Topic: topic, Retry: rig.Quick}, rig.Fail(errors.New("down")))
		rig.Publish(t, broker, topic, "m")
		s.AwaitParked(1)
		rig.Equal(t, "letter", rig.OnlyLetter(t, broker, topic+".dlq").MessageID, "m")
	})
}

func TestOpenGivesUpOnASilentBroker(t *testing.T) {
	t.Parallel()
	for _, scheme := range []string{"amqp", "kafka", "nats", "redis", "postgres"} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			silent := rig.Listen(t).Addr().String()
			_, err := brokers.Open(t.Context(), scheme+"://"+silent)
			rig.ErrorHas(t, err, silent)
			if text := err.Error(); !strings.Contains(text, "no answer") && !strings.Contains(text, "timeout") {
				t.Errorf("the error does not name the cause: %s", text)
			}
		})
	}
}
