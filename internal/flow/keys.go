package flow

import (
	"context"
	"sync"

	"github.com/tailrace-go/tailrace/internal/intake"
)

// Keys keeps each key's deliveries in line. The zero value is ready, and safe for concurrent use.
type Keys struct {
	mu   sync.Mutex
	last map[string]*Place
}

// Place is a delivery's place in its key's line.
type Place struct {
	keys *Keys
	key  string
	// ahead is nil for the first in line, and once its turn has come.
	ahead *Place
	left  chan struct{}
}

// Join puts a delivery at the end of its key's line. Call it in the order of delivery.
func (k *Keys) Join(key string) *Place {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.last == nil {
		k.last = map[string]*Place{}
	}
	place := &Place{keys: k, key: key, ahead: k.last[key], left: make(chan struct{})}
	k.last[key] = place
	return place
}

// IsFirst reports whether nothing was ahead of it.
func (p *Place) IsFirst() bool { return p.ahead == nil }

// Await holds no worker until it is the delivery's turn. It reports whether the delivery may then run.
func (p *Place) Await(delivery *intake.Delivery) bool {
	ahead := p.ahead
	if p.ahead = nil; ahead == nil {
		return true
	}
	return delivery.Idle(0, func(context.Context) bool {
		// Even an interrupted one waits: leaving early would let the one behind it overtake.
		<-ahead.left
		return true
	})
}

// Leave lets the next in line go on.
func (p *Place) Leave() {
	p.keys.mu.Lock()
	defer p.keys.mu.Unlock()
	if p.keys.last[p.key] == p {
		delete(p.keys.last, p.key)
	}
	close(p.left)
}
