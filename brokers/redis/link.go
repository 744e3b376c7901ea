package redis

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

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
	// socket is the latest, and forget lets go of it.
	socket net.Conn
	forget func() bool
}

func newLink(ctx context.Context, options goredis.Options) *link {
	l := &link{forget: func() bool { return false }}
	l.life, l.end = context.WithCancelCause(ctx)
	dial := options.Dialer
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := dial(ctx, network, address)
		if err != nil {
			return unreachable{fmt.Errorf("%w", err)}, nil // go-redis unwraps it once.
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.forget()
		l.socket, l.forget = socket, context.AfterFunc(l.life, func() { _ = socket.Close() })
		return socket, nil
	}
	l.client = goredis.NewClient(&options)
	context.AfterFunc(l.life, func() {
		l.inUse.Lock()
		defer l.inUse.Unlock()
		_ = l.client.Close()
	})
	return l
}

// leaveUnlessAt closes a connection to any other server. The next command dials again.
func (l *link) leaveUnlessAt(server net.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.socket != nil && l.socket.RemoteAddr().String() != server.String() {
		_ = l.socket.Close()
	}
}

// unreachable puts off the failure of a dial until the handshake, where go-redis only returns it.
// It would also print one from its dialer, through a logger that belongs to the whole process.
type unreachable struct{ err error }

func (u unreachable) Read([]byte) (int, error)       { return 0, u.err }
func (u unreachable) Write([]byte) (int, error)      { return 0, u.err }
func (unreachable) Close() error                     { return nil }
func (unreachable) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (unreachable) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (unreachable) SetDeadline(time.Time) error      { return nil }
func (unreachable) SetReadDeadline(time.Time) error  { return nil }
func (unreachable) SetWriteDeadline(time.Time) error { return nil }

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
