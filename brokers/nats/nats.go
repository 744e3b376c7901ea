// Package nats is the adapter for NATS JetStream 2.12 or later, opened with a
// nats:// URL. It writes watermill-nats's wire format.
//
// A topic is a subject, and a subscription a durable pull consumer on the stream
// that holds it. Retries, replays and letters travel in streams of their own,
// which reach no other group. docs/nats.md has the streams, the permissions that
// they need, and the limits.
package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/connect"
)

func init() { brokers.Register("nats", openURL) }

// Config says how to use JetStream. The zero value is valid.
type Config struct {
	// Domain is the JetStream domain, for a server behind a leaf node.
	Domain string
	// Replicas is for the streams that Tailrace creates. The default is 3 in a cluster, and otherwise 1.
	Replicas int
	// AckWait is for the consumers that Tailrace creates: how soon a dead
	// replica's messages go to the others. The default is 10 s.
	AckWait time.Duration
	// SkipBacklog makes a new subscription begin after the messages that its stream already holds.
	SkipBacklog bool
}

const (
	maxReplicas = 5
	// schedulesLevel is the first level of JetStream's API with message schedules.
	schedulesLevel = 2
)

// New uses the caller's connection, which Close leaves open. ctx covers only
// the check that JetStream answers. Give the connection nats.MaxReconnects(-1):
// once it gives up and closes, so does the broker.
func New(ctx context.Context, conn *nats.Conn, config Config) (*brokers.Broker, error) {
	if conn == nil {
		return nil, errors.New("nats: the connection is nil")
	}
	var hosts []string
	for _, server := range conn.Servers() {
		if parsed, err := url.Parse(server); err == nil && !slices.Contains(conn.DiscoveredServers(), server) {
			hosts = append(hosts, parsed.Host)
		}
	}
	slices.Sort(hosts)
	return open(ctx, config, &connector{name: "nats://" + strings.Join(hosts, ","), conn: conn})
}

func open(ctx context.Context, config Config, connector *connector) (*brokers.Broker, error) {
	config.AckWait = cmp.Or(config.AckWait, 10*time.Second)
	switch {
	case config.Replicas < 0 || config.Replicas > maxReplicas:
		return nil, fmt.Errorf("nats: Replicas is %d; it must be from 1 to %d", config.Replicas, maxReplicas)
	case config.AckWait < time.Second:
		return nil, fmt.Errorf("nats: AckWait is %v; it must be at least 1s", config.AckWait)
	case config.Domain != token(config.Domain):
		return nil, fmt.Errorf("nats: Domain %q is no valid name", config.Domain)
	}
	d := newDriver(config, connector)
	ctx, cancel := connect.Within(ctx, time.Duration(max(connector.hosts, 1))*connect.Timeout)
	defer cancel()
	err := d.do(ctx, func(ctx context.Context, l *link) error {
		account, err := l.js.AccountInfo(ctx)
		if denied := l.conn.LastError(); err != nil && errors.Is(denied, nats.ErrPermissionViolation) { // as to its inbox
			return denied
		}
		if err == nil && account.API.Level < schedulesLevel {
			return fmt.Errorf("Tailrace needs NATS 2.12 or later, and the server is %s", l.conn.ConnectedServerVersion())
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot connect to %s: %w", d, err), d.Close())
	}
	return brokers.New(d), nil
}
