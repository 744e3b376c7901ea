package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/connect"
)

// redis is the driver. Short commands share its pipeline; each stream, scan and tail reads on a connection of its own.
type redis struct {
	*pipeline
	options goredis.Options
	keys    keyspace
	// keep is zero unless the user has set it.
	keep time.Duration

	mu sync.Mutex
	// streams is nil once the driver is closed.
	streams map[*stream]struct{}
	// abandoned has the leases that could not be given up, for the next presence to delete.
	abandoned []string
}

var (
	_ driver.Journal   = (*redis)(nil)
	_ driver.Inspector = (*redis)(nil)
	_ driver.Pauser    = (*redis)(nil)
	_ driver.Drainer   = (*redis)(nil)
	_ driver.Examiner  = (*redis)(nil)
)

// replyTimeout is how long a connection may be silent before it counts as broken.
const replyTimeout = 10 * time.Second

func newDriver(given *goredis.Options, config Config) *redis {
	r := &redis{options: ownOptions(given), keys: keyspace(config.Prefix), keep: config.Keep, streams: map[*stream]struct{}{}}
	options := r.options
	options.WriteBufferSize = 256 << 10
	r.pipeline = startPipeline(newLink(context.Background(), options))
	if options.Addr == failoverAddr {
		go r.followPrimary()
	}
	return r
}

// ownOptions takes only where the server is, and how to be let in.
func ownOptions(given *goredis.Options) goredis.Options {
	options := goredis.Options{
		Network: cmp.Or(given.Network, "tcp"), Addr: given.Addr, DB: given.DB, ClientName: given.ClientName,
		Dialer: given.Dialer, OnConnect: given.OnConnect, TLSConfig: given.TLSConfig,
		Username: given.Username, Password: given.Password, AuthEmptyPassword: given.AuthEmptyPassword,
		CredentialsProvider: given.CredentialsProvider, CredentialsProviderContext: given.CredentialsProviderContext,
		StreamingCredentialsProvider: given.StreamingCredentialsProvider,

		DialTimeout: cmp.Or(max(given.DialTimeout, 0), connect.Timeout),
		ReadTimeout: max(given.ReadTimeout, replyTimeout), WriteTimeout: max(given.WriteTimeout, replyTimeout),
		// A repeated XADD is a duplicate, and a repeated XREADGROUP strands the entries of the first.
		MaxRetries: -1, DialerRetries: 1,
		Protocol: 2, DisableIdentity: true, PipelinePoolSize: -1,
	}
	if options.Dialer == nil {
		options.Dialer = goredis.NewDialer(&options)
	}
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	return options
}

// dedicated returns a link that ends with ctx, or with the driver.
func (r *redis) dedicated(ctx context.Context) *link {
	l := newLink(ctx, r.options)
	unlink := context.AfterFunc(r.shared.life, func() { l.end(driver.ErrClosed) })
	context.AfterFunc(l.life, func() { unlink() })
	if r.shared.life.Err() != nil {
		l.end(driver.ErrClosed)
	}
	return l
}

func isNil(err error) bool { return errors.Is(err, goredis.Nil) }

// isRefusal tells Redis's own answer from a failure to reach it.
func isRefusal(err error) bool {
	_, answered := errors.AsType[goredis.Error](err)
	return answered
}

func notFound(queue string) error { return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue) }

func (r *redis) String() string {
	name := url.URL{Scheme: "redis", Host: r.options.Addr}
	if r.options.TLSConfig != nil {
		name.Scheme = "rediss"
	}
	if r.options.DB != 0 {
		name.Path = fmt.Sprint("/", r.options.DB)
	}
	if r.keys != "" {
		name.RawQuery = url.Values{"prefix": {string(r.keys)}}.Encode()
	}
	return name.String()
}

func (r *redis) Close() error {
	r.mu.Lock()
	streams := r.streams
	r.streams = nil
	r.mu.Unlock()
	for s := range streams {
		s.end(driver.ErrClosed)
	}
	for s := range streams {
		_ = s.Close() // What it could not acknowledge is delivered again.
	}
	r.shared.end(driver.ErrClosed)
	<-r.stopped
	return nil
}
