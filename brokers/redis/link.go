package redis

import (
	"context"
	"net"
	"sync"

	goredis "github.com/redis/go-redis/v9"
)

// link is one connection at a time, for one goroutine. The end of its life
// interrupts a command, which no context does in go-redis.
type link struct {
	life   context.Context //nolint:containedctx // It is the link's lifetime.
	end    context.CancelCauseFunc
	client *goredis.Client
	// inUse keeps the client from being closed under a command, which go-redis would log.
	inUse sync.Mutex

	mu sync.Mutex
	// forget lets go of the latest socket.
	forget func() bool
}

func newLink(ctx context.Context, options goredis.Options) *link {
	l := &link{forget: func() bool { return false }}
	l.life, l.end = context.WithCancelCause(ctx)
	dial := options.Dialer
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := dial(ctx, network, address)
		if err == nil {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.forget()
			l.forget = context.AfterFunc(l.life, func() { _ = socket.Close() })
		}
		return socket, err
	}
	l.client = goredis.NewClient(&options)
	context.AfterFunc(l.life, func() {
		l.inUse.Lock()
		defer l.inUse.Unlock()
		_ = l.client.Close()
	})
	return l
}

// use names the real cause of whatever fails because the link has ended.
func (l *link) use(commands func(*goredis.Client) error) error {
	l.inUse.Lock()
	defer l.inUse.Unlock()
	if l.life.Err() == nil {
		if err := commands(l.client); err == nil || l.life.Err() == nil {
			return err
		}
	}
	return context.Cause(l.life)
}

// ask returns nil for Redis's nil.
func (l *link) ask(c *goredis.Cmd) (reply any, err error) {
	if err := l.use(func(client *goredis.Client) error { return client.Process(l.life, c) }); err != nil && !isNil(err) {
		return nil, err
	}
	return c.Val(), nil
}
