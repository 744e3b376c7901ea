// Package kafka is the adapter for Apache Kafka, opened with a kafka:// URL. It
// writes watermill-kafka's wire format.
//
// A subscription is a consumer group. Its retries, replays and letters travel on
// topics of its own, which reach no other group. docs/kafka.md has the topics,
// the permissions that they need, and the limits.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"hash/fnv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/connect"
)

func init() {
	brokers.Register("kafka", func(ctx context.Context, url string) (*brokers.Broker, error) {
		config, err := ParseURL(url)
		if err != nil {
			return nil, err
		}
		return Open(ctx, config)
	})
}

// Config configures a connection. Only Seeds is required.
type Config struct {
	// Seeds are the host:port of some of the cluster's brokers.
	Seeds []string
	// TLS and SASL are off if nil.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// Partitioner must be that of a topic's other producers, for a key to stay on one partition.
	Partitioner Partitioner
	// Start is where a group begins on a partition for which it has no offset.
	// Zero means at the earliest record.
	Start time.Time
	// Partitions is for the topics that Tailrace creates. The default is 6.
	Partitions int32
	// SessionTimeout is how soon a dead consumer's partitions move. The default is 10 s.
	SessionTimeout time.Duration
	// Client has further options for every franz-go client, such as a logger or a dialer.
	Client []kgo.Opt
}

// Partitioner is a way to hash keys.
type Partitioner string

// The partitioners.
const (
	PartitionerJava   Partitioner = "java"   // murmur2: Kafka's own clients, and the default
	PartitionerSarama Partitioner = "sarama" // FNV-1a: Sarama, and so watermill-kafka
)

// Open connects to Kafka. ctx covers only connecting.
func Open(ctx context.Context, config Config) (*brokers.Broker, error) {
	config.Partitions = cmp.Or(config.Partitions, 6)
	config.SessionTimeout = cmp.Or(config.SessionTimeout, 10*time.Second)
	switch {
	case len(config.Seeds) == 0:
		return nil, errors.New("kafka: Seeds is empty")
	case config.Partitions < 0:
		return nil, fmt.Errorf("kafka: Partitions is %d; it must be positive", config.Partitions)
	case config.SessionTimeout < time.Second:
		return nil, fmt.Errorf("kafka: SessionTimeout is %v; it must be at least 1s", config.SessionTimeout)
	case config.Partitioner != "" && config.Partitioner != PartitionerJava && config.Partitioner != PartitionerSarama:
		return nil, fmt.Errorf("kafka: the partitioner is %q; it must be java or sarama", config.Partitioner)
	}
	k, err := newDriver(config)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	ctx, cancel := connect.Within(ctx, connect.Timeout)
	defer cancel()
	k.setSilentSeedsAside(ctx)
	if err := k.client.Ping(ctx); err != nil {
		err = fmt.Errorf("cannot connect to %s: %w", k, cmp.Or(context.Cause(ctx), err))
		return nil, errors.Join(err, k.Close())
	}
	return brokers.New(k), nil
}

func (c *Config) name() string { return "kafka://" + strings.Join(c.Seeds, ",") }

func (c *Config) partitioner() kgo.Partitioner {
	if c.Partitioner != PartitionerSarama {
		return kgo.StickyKeyPartitioner(nil)
	}
	return kgo.StickyKeyPartitioner(kgo.SaramaCompatHasher(func(key []byte) uint32 {
		hash := fnv.New32a()
		_, _ = hash.Write(key) // A hash never fails.
		return hash.Sum32()
	}))
}
