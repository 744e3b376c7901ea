// Package redis is the adapter for Redis Streams, opened with a redis:// or
// rediss:// URL. It writes watermill-redisstream's wire format, and also reads
// the entries of plain producers. It needs Redis 7 or later, and refuses Redis Cluster.
//
// A topic is a stream, and a subscription a consumer group on it. docs/redis.md
// has the other keys, the settings that make Redis durable, and the limits.
package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/connect"
)

func init() {
	open := func(ctx context.Context, url string) (*brokers.Broker, error) {
		options, config, err := parseURL(url)
		if err != nil {
			return nil, err
		}
		return open(ctx, options, config)
	}
	brokers.Register("redis", open)
	brokers.Register("rediss", open)
}

// Config configures a broker. The zero value is valid.
type Config struct {
	// Prefix starts the name of every key, so that services can share a database.
	Prefix string
	// Keep is the least time for which a topic holds an entry, for readers that are
	// in no consumer group. Without it, a topic that Tailrace created holds them
	// for 10 s, and any other stream is never trimmed.
	Keep time.Duration
}

// New connects to the server that client does, with its credentials, TLS and
// dialer. The client must be for one server, or from NewFailoverClient: those for
// Cluster and Ring are refused. ctx covers only connecting.
//
// The broker makes connections of its own, on which go-redis repeats no command.
// It leaves the client's pool and hooks alone, and never closes it.
func New(ctx context.Context, client goredis.UniversalClient, config Config) (*brokers.Broker, error) {
	switch client := client.(type) {
	case *goredis.Client:
		if client != nil {
			return open(ctx, client.Options(), config)
		}
	case *goredis.ClusterClient:
		return nil, errCluster
	case nil:
	default:
		return nil, fmt.Errorf("redis: a %T is not supported; pass a client for one server", client)
	}
	return nil, errors.New("redis: the client is nil")
}

const (
	defaultKeep = 10 * time.Second
	oldestMajor = 7
)

var errCluster = errors.New("Redis Cluster is not supported, as a subscription's keys must be on one server")

func open(ctx context.Context, options *goredis.Options, config Config) (*brokers.Broker, error) {
	if config.Keep < 0 {
		return nil, fmt.Errorf("redis: Keep is %v; it must not be negative", config.Keep)
	}
	if err := driver.CheckName(config.Prefix); err != nil {
		return nil, fmt.Errorf("redis: Prefix %w", err)
	}
	r := newDriver(options, config)
	ctx, cancel := connect.Within(ctx, connect.Timeout)
	defer cancel()
	if err := r.greet(ctx); err != nil {
		err = fmt.Errorf("cannot connect to %s: %w", r, cmp.Or(context.Cause(ctx), err))
		return nil, errors.Join(err, r.Close())
	}
	return brokers.New(r), nil
}

// greet checks that the server is of a kind that the adapter works on.
func (r *redis) greet(ctx context.Context) error {
	reply, err := r.do(ctx, "HELLO", 2).Slice()
	if err != nil {
		return err
	}
	server := pairs(reply)
	major, _, _ := strings.Cut(server["version"], ".")
	switch n, _ := strconv.Atoi(major); {
	case server["mode"] == "cluster":
		return errCluster
	case server["mode"] == "sentinel":
		return errors.New("it is a Sentinel; pass a client from NewFailoverClient to redis.New")
	case n < oldestMajor:
		return fmt.Errorf("its version is %q; Tailrace needs Redis %d or later", server["version"], oldestMajor)
	}
	return nil
}

// pairs reads a reply in which names and values alternate.
func pairs(reply []any) map[string]string {
	values := map[string]string{}
	for i := 1; i < len(reply); i += 2 {
		values[fmt.Sprint(reply[i-1])] = fmt.Sprint(reply[i])
	}
	return values
}
