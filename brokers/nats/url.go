package nats

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/connect"
	"github.com/tailrace-go/tailrace/internal/hostlist"
	"github.com/tailrace-go/tailrace/internal/tlsfiles"
)

// openURL reads nats://[user:password@|token@]host:port[,host:port…][?options].
func openURL(ctx context.Context, rawURL string) (*brokers.Broker, error) {
	address, wellFormed := hostlist.Parse(rawURL, "nats", "4222")
	if !wellFormed {
		return nil, errors.New("the NATS URL must look like nats://user:password@host:4222,host:4222; " + hostlist.Advice)
	}
	s := settings{client: []nats.Option{
		nats.Name("tailrace"), nats.Timeout(connect.Timeout),
		nats.MaxReconnects(-1), nats.ReconnectWait(200 * time.Millisecond), nats.IgnoreAuthErrorAbort(),
		// What callers gave up on during an outage must not be stored long after.
		nats.ReconnectBufSize(-1),
		// These find a connection that has stalled.
		nats.PingInterval(3 * time.Second), nats.MaxPingsOutstanding(3), nats.FlusherTimeout(5 * time.Second), nats.ReconnectOnFlusherError(),
		// Calls report their own failures, and the default prints to standard error.
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
	}}
	if password, hasPassword := address.User.Password(); hasPassword {
		s.client = append(s.client, nats.UserInfo(address.User.Username(), password))
	} else if address.User != nil {
		s.client = append(s.client, nats.Token(address.User.Username()))
	}
	for name := range address.Options {
		if err := s.set(name, address.Options); err != nil {
			return nil, fmt.Errorf("the NATS URL's option %q: %w", name, err)
		}
	}
	hosts := strings.Join(address.Hosts, ",")
	dial := func() (*nats.Conn, error) { return nats.Connect(hosts, s.client...) }
	return open(ctx, s.Config, &connector{name: "nats://" + hosts, hosts: len(address.Hosts), dial: dial})
}

type settings struct {
	Config
	client []nats.Option
}

func (s *settings) set(name string, options url.Values) (err error) {
	var option nats.Option
	switch value := options.Get(name); name {
	case "domain":
		s.Domain = value
	case "replicas":
		s.Replicas, err = strconv.Atoi(value)
	case "ack_wait":
		s.AckWait, err = time.ParseDuration(value)
	case "start":
		if s.SkipBacklog = value == "end"; !s.SkipBacklog && value != "earliest" {
			err = errors.New("it must be earliest or end")
		}
	case "creds":
		option = nats.UserCredentials(value)
	case "nkey":
		option, err = readSeed(value)
	case "inbox_prefix":
		option = nats.CustomInboxPrefix(value)
	case "tls", "cacertfile", "certfile", "keyfile":
		var config *tls.Config
		if config, err = tlsfiles.FromOptions(options); config != nil {
			option = nats.Secure(config)
		}
	default:
		err = errors.New("it is unknown")
	}
	if option != nil {
		s.client = append(s.client, option)
	}
	return err
}

// readSeed allows a byte order mark, which the client's own reader does not.
func readSeed(path string) (nats.Option, error) {
	content, err := os.ReadFile(path) //nolint:gosec // The user names it.
	if err != nil {
		return nil, err
	}
	pair, err := nkeys.ParseDecoratedUserNKey(bytes.TrimPrefix(content, []byte("\uFEFF")))
	if err != nil {
		return nil, err
	}
	public, err := pair.PublicKey()
	return nats.Nkey(public, pair.Sign), err
}
