package rig

import (
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Listen opens a port on loopback, until the test ends. Left alone it is a silent host, and once closed one that refuses.
func Listen(tb testing.TB) net.Listener {
	tb.Helper()
	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	Must(tb, err)
	tb.Cleanup(func() { _ = listener.Close() })
	return listener
}

// Proxy forwards TCP on loopback, and fails on request.
type Proxy struct {
	Address string

	delay atomic.Int64
	mu    sync.Mutex
	pairs []*pair
}

type pair struct {
	client, server net.Conn
	// stalled makes both directions stop reading, without a word to either end.
	stalled chan struct{}
	closed  chan struct{}
	stall   func()
	close   func()
}

// NewProxy forwards until the test ends, to the upstreams in turn, passing over those that are down.
func NewProxy(tb testing.TB, upstreams ...string) *Proxy {
	tb.Helper()
	return NewProxyAt(tb, "127.0.0.1:0", upstreams...)
}

// NewProxyAt is NewProxy on a given address.
func NewProxyAt(tb testing.TB, address string, upstreams ...string) *Proxy {
	tb.Helper()
	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", address)
	Must(tb, err)
	p := &Proxy{Address: listener.Addr().String()}
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			time.Sleep(time.Duration(p.delay.Swap(0)))
			p.connect(client, upstreams)
			upstreams = slices.Concat(upstreams[1:], upstreams[:1])
		}
	}()
	tb.Cleanup(func() {
		_ = listener.Close()
		<-accepting
		p.Cut()
	})
	return p
}

func (p *Proxy) connect(client net.Conn, upstreams []string) {
	for _, upstream := range upstreams {
		if server, err := net.Dial("tcp", upstream); err == nil { //nolint:noctx // Loopback answers at once.
			p.forward(client, server)
			return
		}
	}
	_ = client.Close()
}

func (p *Proxy) forward(client, server net.Conn) {
	c := &pair{client: client, server: server, stalled: make(chan struct{}), closed: make(chan struct{})}
	c.stall = sync.OnceFunc(func() { close(c.stalled) })
	c.close = sync.OnceFunc(func() {
		close(c.closed)
		_, _ = client.Close(), server.Close()
	})
	p.mu.Lock()
	p.pairs = append(p.pairs, c)
	p.mu.Unlock()
	for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
		go func() {
			defer c.close()
			_, _ = io.Copy(ends[0], gatedReader{ends[1], c})
		}()
	}
}

type gatedReader struct {
	io.Reader
	pair *pair
}

func (r gatedReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	select {
	case <-r.pair.stalled:
		<-r.pair.closed
		return 0, net.ErrClosed
	default:
		return n, err
	}
}

// DelayNext accepts the next connection at once, but forwards it late, as a busy server would answer it.
func (p *Proxy) DelayNext(delay time.Duration) { p.delay.Store(int64(delay)) }

// Cut closes every connection.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.pairs {
		c.close()
	}
	p.pairs = nil
}

// Stall leaves every connection half open, until Cut. New ones work.
func (p *Proxy) Stall() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.pairs {
		c.stall()
	}
}
