// Package rabbitmq is the adapter for RabbitMQ 3.10 and later, opened with an
// amqp:// or amqps:// URL.
//
// A topic is a fanout exchange, and a subscription a quorum queue bound to it.
// A retry waits in a queue with a fixed TTL, which needs no plugin. Existing
// queues and exchanges are adopted as they are. docs/rabbitmq.md has the
// topology, the permissions that it needs, and the limits.
package rabbitmq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
)

func init() {
	open := func(ctx context.Context, url string) (*brokers.Broker, error) { return Open(ctx, Config{URL: url}) }
	brokers.Register("amqp", open)
	brokers.Register("amqps", open)
}

// Config configures a connection. Only URL is required.
type Config struct {
	// URL takes RabbitMQ's query parameters, such as cacertfile, certfile, keyfile
	// and heartbeat, and also queue_type=classic, declare=false and management.
	URL string
	// TLS replaces the URL's TLS parameters. It needs an amqps URL.
	TLS *tls.Config
	// Client has the AMQP client's other settings, such as SASL and Dial. Its Recovery is ignored.
	Client amqp.Config
	// ClassicQueues creates classic work and parking queues, in place of quorum queues.
	ClassicQueues bool
	// NoDeclare creates and binds nothing, for a broker whose topology is managed elsewhere.
	NoDeclare bool
	// Management is the management API's address, as http(s)://[user:password@]host:port[/prefix],
	// or "off". It defaults to the URL's host, at its port plus 10000. Only an operator's
	// tools use it: consuming and publishing never do.
	Management string
}

// Open connects to RabbitMQ. ctx covers only connecting.
func Open(ctx context.Context, config Config) (*brokers.Broker, error) {
	return open(ctx, config, nil)
}

// OpenWatermill connects as watermill-amqp would with this configuration. Queue
// and exchange names, routing keys, topology, consumer arguments and marshaling
// follow it. Its prefetch, confirm, pool, requeue and reconnect settings give
// way to Tailrace's. Give the result to a router, or to one route as its Broker.
func OpenWatermill(ctx context.Context, config wamqp.Config) (*brokers.Broker, error) {
	if err := errors.Join(config.ValidatePublisher(), config.ValidateSubscriber()); err != nil {
		return nil, fmt.Errorf("rabbitmq: invalid watermill-amqp config: %s", strings.Join(strings.Fields(err.Error()), " "))
	}
	own := Config{URL: config.Connection.AmqpURI, TLS: config.Connection.TLSConfig}
	if config.Connection.AmqpConfig != nil {
		own.Client = *config.Connection.AmqpConfig
	}
	return open(ctx, own, &config)
}

func open(ctx context.Context, config Config, watermill *wamqp.Config) (*brokers.Broker, error) {
	uri, err := config.parseURL()
	if err != nil {
		return nil, err
	}
	name := uri.Scheme + "://" + net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)) + "/"
	if uri.Vhost != "/" {
		name += url.PathEscape(uri.Vhost)
	}
	d := newDriver(&dialer{config: config, uri: uri, name: name}, watermill)
	if d.api, err = newManagement(d.dialer); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if _, err := d.consuming.get(ctx); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return brokers.New(d), nil
}

// parseURL applies the URL's options. Its errors quote no part of the URL that
// could be a piece of a password.
func (c *Config) parseURL() (amqp.URI, error) {
	const escapeHint = "percent-encode any of / ? # % @ and space in the user name or password"
	parsed, err := url.Parse(c.URL)
	_, rest, hasSlashes := strings.Cut(c.URL, "://")
	afterHost := ""
	if end := strings.IndexAny(rest, "/?#"); end >= 0 {
		afterHost = c.readManagementOption(rest[end:])
	}
	switch {
	case !hasSlashes:
		return amqp.URI{}, errors.New("the RabbitMQ URL must look like amqp://user:password@host:5672/vhost")
	case err != nil || strings.Contains(afterHost, "@") || strings.Contains(c.URL, " "):
		return amqp.URI{}, errors.New("the RabbitMQ URL is malformed: check the host and port, and " + escapeHint)
	}
	uri, err := amqp.ParseURI(c.URL)
	if err != nil {
		return uri, fmt.Errorf("the RabbitMQ URL is malformed: %w", err)
	}
	if c.TLS != nil && uri.Scheme != "amqps" {
		return uri, errors.New("TLS settings were given, but the URL starts with amqp://, which is not encrypted; use amqps://")
	}
	for name, values := range parsed.Query() {
		if err := c.setOption(name, values[len(values)-1], uri.Scheme == "amqps"); err != nil {
			return uri, fmt.Errorf("the RabbitMQ URL's option %q %w", name, err)
		}
	}
	return uri, nil
}

func (c *Config) setOption(name, value string, encrypted bool) error {
	switch name {
	case "queue_type":
		if value != "classic" && value != "quorum" {
			return errors.New("must be classic or quorum")
		}
		c.ClassicQueues = value == "classic"
	case "declare":
		declare, err := strconv.ParseBool(value)
		if err != nil {
			return errors.New("must be true or false")
		}
		c.NoDeclare = !declare
	case "cacertfile", "certfile", "keyfile", "server_name_indication":
		if !encrypted && !strings.HasPrefix(c.Management, "https://") {
			return errors.New("needs amqps://, or management=https://")
		}
	case "auth_mechanism", "heartbeat", "connection_timeout", "channel_max", "management":
	default:
		return errors.New("is unknown")
	}
	return nil
}
