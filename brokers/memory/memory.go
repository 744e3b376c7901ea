// Package memory is a broker inside the process, for unit tests. It keeps
// Tailrace's promises for as long as the process lives. Under testing/synctest
// its waits take no real time.
//
// Each Open of the URL "memory:" is a new, empty broker.
package memory

import (
	"context"
	"errors"
	"sync"

	"github.com/tailrace-go/tailrace/brokers"
)

func init() {
	brokers.Register("memory", func(_ context.Context, url string) (*brokers.Broker, error) {
		if url != "memory:" && url != "memory://" {
			return nil, errors.New(`a memory broker's URL is just "memory:"`)
		}
		return New(), nil
	})
}

// New returns a new, empty broker.
func New() *brokers.Broker { return new(Server).Connect() }

// Server holds queues that several brokers share, as replicas of a service do,
// and that outlive each of them. The zero value is ready to use.
type Server struct {
	mu     sync.Mutex
	queues map[string]*queue
	// changed wakes everything that waits. It is nil while nothing does.
	changed chan struct{}
}

// Connect returns a broker on the server's queues.
func (s *Server) Connect() *brokers.Broker {
	return brokers.New(&client{Server: s, streams: map[*stream]struct{}{}})
}

// WaitIdle waits until every message in a memory broker is handled or parked.
func WaitIdle(ctx context.Context, broker *brokers.Broker) error {
	c, ok := broker.Driver().(*client)
	if !ok {
		return errors.New("memory.WaitIdle needs a memory broker")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.busy() {
		if err := c.wait(ctx, nil); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) busy() bool {
	for _, q := range s.queues {
		if !q.parking && (len(q.ready) > 0 || len(q.waiting) > 0 || q.lent > 0) {
			return true
		}
	}
	return false
}
