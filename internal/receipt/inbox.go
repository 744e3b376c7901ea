package receipt

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"
	"sync"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

// Receipt is a route's report on part of a wave.
type Receipt struct {
	Queue, Wave string
	Count
}

// Inbox collects the receipts of one replay, whose waves are named <run>.<anything>.
type Inbox struct {
	run       string
	open      context.Context //nolint:containedctx // It is the inbox's lifetime.
	shut      context.CancelFunc
	following sync.WaitGroup
	arrived   chan struct{}

	mu       sync.Mutex
	receipts []Receipt
	err      error
}

// NewInbox returns one that follows no journal yet.
func NewInbox(ctx context.Context, run string) *Inbox {
	in := &Inbox{run: run + ".", arrived: make(chan struct{}, 1)}
	in.open, in.shut = context.WithCancel(ctx)
	return in
}

// Follow reads a subscription's journal until Close.
func (in *Inbox) Follow(journal driver.Journal, queue string) {
	in.following.Go(func() {
		err := journal.Tail(in.open, driver.Subscription{Queue: queue}, func(encoded []byte) {
			var r record
			if json.Unmarshal(encoded, &r) == nil && r.Version == 1 && r.Event == event && strings.HasPrefix(r.Wave, in.run) {
				in.update(func() { in.receipts = append(in.receipts, Receipt{queue, r.Wave, r.Count}) })
			}
		})
		in.update(func() { in.err = cmp.Or(in.err, err) })
	})
}

func (in *Inbox) update(change func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	change()
	wake.Up(in.arrived)
}

// Arrived is signalled when there may be something new.
func (in *Inbox) Arrived() <-chan struct{} { return in.arrived }

// Take returns the receipts that have come since the last call.
func (in *Inbox) Take() []Receipt {
	in.mu.Lock()
	defer in.mu.Unlock()
	receipts := in.receipts
	in.receipts = nil
	return receipts
}

// Err returns why a journal can no longer be read.
func (in *Inbox) Err() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.err
}

// Close stops reading.
func (in *Inbox) Close() {
	in.shut()
	in.following.Wait()
}
