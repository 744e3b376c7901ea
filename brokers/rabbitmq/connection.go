package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
	"github.com/tailrace-go/tailrace/internal/connect"
)

const closeTimeout = 2 * time.Second

type dialer struct {
	config Config
	uri    amqp.URI
	name   string
	// frameSize is the latest connection's limit, which all of a message's headers share.
	frameSize atomic.Int64
}

type connection struct {
	*amqp.Connection
	socket *socket
	// blocked is set while the broker says that an alarm keeps it from reading.
	blocked atomic.Bool
}

func (d *dialer) dial(ctx context.Context, purpose string) (*connection, error) {
	ctx, cancel := connect.Within(ctx, cmp.Or(time.Duration(d.uri.ConnectionTimeout)*time.Millisecond, connect.Timeout))
	defer cancel()

	conn, config := &connection{}, d.clientConfig(purpose)
	keep := func() bool { return true }
	config.Dial = func(network, address string) (raw net.Conn, err error) {
		if custom := d.config.Client.Dial; custom != nil {
			raw, err = custom(network, address)
		} else {
			raw, err = new(net.Dialer).DialContext(ctx, network, address)
		}
		if err != nil {
			return nil, err
		}
		conn.socket = newSocket(raw)
		keep = context.AfterFunc(ctx, func() { _ = conn.socket.Close() }) // ends a handshake that hangs
		return conn.socket, nil
	}
	var err error
	conn.Connection, err = amqp.DialConfig(d.config.URL, config)
	if inTime := keep(); !inTime || err != nil {
		if conn.socket != nil {
			_ = conn.socket.Close()
		}
		return nil, fmt.Errorf("cannot connect to %s: %w", d.name, cmp.Or(context.Cause(ctx), d.explain(err)))
	}
	d.frameSize.Store(int64(conn.Config.FrameSize))
	alarms := conn.NotifyBlocked(make(chan amqp.Blocking, 1))
	go func() {
		for alarm := range alarms {
			conn.blocked.Store(alarm.Active)
		}
	}()
	return conn, nil
}

// clientConfig copies whatever the client modifies, which includes wiping passwords.
func (d *dialer) clientConfig(purpose string) amqp.Config {
	config := d.config.Client
	config.Recovery = nil
	config.TLSClientConfig = cmp.Or(d.config.TLS, config.TLSClientConfig).Clone()
	config.Properties = amqp.NewConnectionProperties()
	config.Properties.SetClientConnectionName(filepath.Base(os.Args[0]) + " (tailrace " + purpose + ")")
	maps.Copy(config.Properties, d.config.Client.Properties)
	config.SASL = nil
	for _, auth := range d.config.Client.SASL {
		switch secret := auth.(type) {
		case *amqp.PlainAuth:
			auth = new(*secret)
		case *amqp.AMQPlainAuth:
			auth = new(*secret)
		}
		config.SASL = append(config.SASL, auth)
	}
	return config
}

func (d *dialer) explain(err error) error {
	failure, ok := errors.AsType[*amqp.Error](err)
	switch {
	case !ok:
		return err
	case strings.Contains(failure.Reason, amqp.ErrCredentials.Reason):
		return fmt.Errorf("the broker refused the user name %q or its password", d.uri.Username)
	case strings.Contains(failure.Reason, "vhost") && !strings.Contains(failure.Reason, "limit"):
		return fmt.Errorf("the virtual host %q does not exist, or user %q has no access to it", d.uri.Vhost, d.uri.Username)
	case failure.Code == amqp.FrameError:
		return fmt.Errorf("it does not answer in AMQP; check the port, and whether it needs TLS (%s)", failure.Reason)
	default:
		return err
	}
}

func (c *connection) majorVersion() int {
	version, _ := c.Properties["version"].(string)
	return vhost.MajorVersion(version)
}

// close says goodbye if the broker is listening, and hangs up in any case.
func (c *connection) close() {
	hangUp := time.AfterFunc(closeTimeout, func() { _ = c.socket.Close() })
	defer hangUp.Stop()
	_ = c.Close() // It fails only on a connection that is already gone.
	_ = c.socket.Close()
}

// link is a connection that is made when it is needed, and again after it is lost.
type link struct {
	open    context.Context //nolint:containedctx // It is the link's lifetime.
	dialer  *dialer
	purpose string
	// turn is a mutex that a context can give up on.
	turn    chan struct{}
	current *connection
}

func newLink(open context.Context, dialer *dialer, purpose string) *link {
	return &link{open: open, dialer: dialer, purpose: purpose, turn: make(chan struct{}, 1)}
}

func (l *link) get(ctx context.Context) (_ *connection, err error) {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return nil, fmt.Errorf("cannot connect to %s: %w", l.dialer.name, ctx.Err())
	}
	if l.open.Err() != nil {
		return nil, driver.ErrClosed
	}
	if l.current == nil || l.current.IsClosed() {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(l.open, cancel)()
		l.current, err = l.dialer.dial(ctx, l.purpose)
	}
	return l.current, err
}

func (l *link) close() {
	l.turn <- struct{}{}
	defer func() { <-l.turn }()
	if l.current != nil {
		l.current.close()
	}
}

// await gives a deadline to the client's calls, which take none. Abandoned work
// runs until the broker answers or the connection ends; discard then gets its result.
func await[T any](ctx context.Context, work func() (T, error), discard func(T)) (zero T, err error) {
	type outcome struct {
		value T
		err   error
	}
	finished := make(chan outcome)
	go func() {
		value, err := work()
		select {
		case finished <- outcome{value, err}:
		case <-ctx.Done():
			if err == nil && discard != nil {
				discard(value)
			}
		}
	}()
	select {
	case result := <-finished:
		return result.value, result.err
	case <-ctx.Done():
		return zero, fmt.Errorf("no answer from RabbitMQ: %w", ctx.Err())
	}
}

// do is await for work without a result.
func do(ctx context.Context, work func() error) error {
	_, err := await(ctx, func() (struct{}, error) { return struct{}{}, work() }, nil)
	return err
}

func hasCode(err error, code int) bool {
	failure, ok := errors.AsType[*amqp.Error](err)
	return ok && failure.Code == code
}
