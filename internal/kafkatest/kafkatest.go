// Package kafkatest gives tests the real Kafka that `make test` starts.
package kafkatest

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/kafka" // for Cluster.Open
	"github.com/tailrace-go/tailrace/internal/rig"
)

// SaramaMetrics excuses a goroutine that watermill-kafka's client starts once, and never ends.
var SaramaMetrics = goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick")

// Cluster is a Kafka that tests share, each on topics of its own.
type Cluster struct {
	Dir, URL string
	port     int
}

// Require skips a test that needs Kafka unless that was started.
func Require(t *testing.T) *Cluster {
	t.Helper()
	return In(t, rig.Brokers(t, "Kafka"))
}

// URL starts a Kafka that the test has to itself, so that its topics can have any name.
func URL(t *testing.T) string {
	t.Helper()
	rig.Brokers(t, "Kafka")
	return In(t, rig.StartNodes(t, "kafka").Dir).URL
}

// In returns the Kafka that scripts/broker started in a folder.
func In(t *testing.T, brokersDir string) *Cluster {
	t.Helper()
	c := &Cluster{Dir: filepath.Join(brokersDir, "kafka")}
	var err error
	c.port, err = strconv.Atoi(rig.ReadLine(t, filepath.Join(c.Dir, "port")))
	rig.Must(t, err)
	c.URL = "kafka://" + c.Address(0) + "?partitions=3"
	return c
}

// Address returns the nth of the ports that scripts/lib/kafka.sh describes, from 0.
func (c *Cluster) Address(n int) string { return fmt.Sprint("127.0.0.1:", c.port+n) }

// With returns the cluster with other options on its URL, which take precedence.
func (c *Cluster) With(query string) *Cluster {
	changed := *c
	changed.URL = strings.Replace(c.URL, "?", "?"+query+"&", 1)
	return &changed
}

// Open connects Tailrace.
func (c *Cluster) Open(t *testing.T) *brokers.Broker {
	t.Helper()
	broker, err := brokers.Open(t.Context(), c.URL)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

// Client is a plain client, which fails its test on any error.
type Client struct {
	*kgo.Client
	Admin *kadm.Client
	t     *testing.T
}

// Dial connects a plain client.
func (c *Cluster) Dial(t *testing.T, options ...kgo.Opt) *Client {
	t.Helper()
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(c.Address(0)), kgo.ProducerLinger(0))...)
	rig.Must(t, err)
	t.Cleanup(client.Close)
	return &Client{client, kadm.NewClient(client), t}
}

// Create creates a topic. Settings are as in "retention.ms=-1".
func (c *Client) Create(topic string, partitions int32, settings ...string) {
	c.t.Helper()
	configs := map[string]*string{}
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		configs[key] = &value
	}
	_, err := c.Admin.CreateTopic(context.Background(), partitions, 1, configs, topic)
	rig.Must(c.t, err)
	rig.Poll(c.t, "topic "+topic, func() bool { return c.Has(topic) })
}

// Has reports whether a topic exists.
func (c *Client) Has(topic string) bool {
	c.t.Helper()
	metadata, err := c.Admin.Metadata(kadm.WithAuthorizedOps(context.Background()), topic) // past the client's cache
	rig.Must(c.t, err)
	return metadata.Topics[topic].Err == nil
}

// Delete deletes a topic, and waits until it is gone or made anew.
func (c *Client) Delete(topic string) {
	c.t.Helper()
	deleted, err := c.Admin.DeleteTopic(context.Background(), topic)
	rig.Must(c.t, err)
	rig.Poll(c.t, "the end of topic "+topic, func() bool {
		metadata, err := c.Admin.Metadata(kadm.WithAuthorizedOps(context.Background()), topic)
		return err == nil && metadata.Topics[topic].ID != deleted.ID
	})
}

// Send stores records.
func (c *Client) Send(records ...*kgo.Record) {
	c.t.Helper()
	rig.Must(c.t, c.ProduceSync(context.Background(), records...).FirstErr())
}
