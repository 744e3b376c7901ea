package console

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console/internal/snapshots"
)

const (
	keptSnapshots = 3
	// keepIdle is how long a snapshot or a plan is kept when nobody uses it.
	keepIdle = 15 * time.Minute
)

// desk is the console's work on one parking queue. On some brokers a scan holds
// the queue, and another would fail, so the console's scans take turns.
type desk struct {
	queue string
	turn  chan struct{}

	mu      sync.Mutex
	watcher *triage.Watcher
	reading triage.Reading
	// wanted counts those who have or await the turn. stopWatching makes the watcher give it up.
	wanted       int
	stopWatching context.CancelFunc

	snapshot    *snapshots.Snapshot
	stopFilling context.CancelFunc
	expiry      *time.Timer
}

type desks struct {
	mu  sync.Mutex
	all map[string]*desk
	// open have snapshots, the most recently used last.
	open []*desk
}

// deskFor serves only the queues of the overview. Any other name could be a work queue, or an audit trail.
func (c *Console) deskFor(ctx context.Context, queue string) (*desk, error) {
	listed := func(queues []triage.ParkingQueue) bool { return indexOf(queues, queue) >= 0 }
	if !slices.Contains(c.config.Queues, queue) && !listed(c.listing.peek("")) {
		if listing := c.list(ctx); listing.err != nil && !listed(listing.value) {
			return nil, listing.err
		} else if !listed(listing.value) {
			return nil, refuse(http.StatusNotFound, "No such parking queue", fmt.Sprintf("The console knows no parking queue named %q.", queue))
		}
	}
	return c.desk(queue), nil
}

func (c *Console) desk(queue string) *desk {
	c.desks.mu.Lock()
	defer c.desks.mu.Unlock()
	if c.desks.all == nil {
		c.desks.all = map[string]*desk{}
	}
	if c.desks.all[queue] == nil {
		c.desks.all[queue] = &desk{queue: queue, turn: make(chan struct{}, 1), watcher: triage.NewWatcher(c.broker)}
	}
	return c.desks.all[queue]
}

// inTurn runs work when the console's other scans of the queue have ended.
func (d *desk) inTurn(ctx context.Context, work func() error) error {
	d.mu.Lock()
	if d.wanted++; d.stopWatching != nil {
		d.stopWatching()
	}
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.wanted--
	}()
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// watch finds the queue's oldest letter, unless someone has better use for the turn. Then it returns the last reading.
func (c *Console) watch(ctx context.Context, d *desk) (triage.Reading, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.wanted > 0 || d.stopWatching != nil {
		return d.reading, nil
	}
	d.turn <- struct{}{}
	d.stopWatching = cancel
	watcher := d.watcher
	d.mu.Unlock()
	reading, err := watcher.Read(ctx, d.queue)
	d.mu.Lock()
	d.stopWatching = nil
	<-d.turn
	if err != nil && ctx.Err() != nil { // The watcher would remember that as a failure, and rest.
		d.watcher = triage.NewWatcher(c.broker)
		return d.reading, nil
	}
	d.reading = reading
	return reading, err
}

// snapshot returns the queue's snapshot, and starts one if there is none. It returns nil while all those that
// are kept are still being filled: their pages would only start them again.
func (c *Console) snapshot(d *desk) *snapshots.Snapshot {
	c.desks.mu.Lock()
	defer c.desks.mu.Unlock()
	c.desks.open = slices.DeleteFunc(c.desks.open, func(other *desk) bool { return other == d || other.peek() == nil })
	if len(c.desks.open) == keptSnapshots {
		oldest := slices.IndexFunc(c.desks.open, func(other *desk) bool { s := other.peek(); return s == nil || s.State().Done })
		if oldest < 0 {
			return nil
		}
		c.desks.open[oldest].drop()
		c.desks.open = slices.Delete(c.desks.open, oldest, oldest+1)
	}
	c.desks.open = append(c.desks.open, d)

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.snapshot != nil {
		d.expiry.Reset(keepIdle)
		return d.snapshot
	}
	snapshot := snapshots.New(d.queue, snapshots.Options{Redaction: c.config.Redaction, MaxBytes: c.config.MaxSnapshotBytes})
	d.snapshot, d.expiry = snapshot, time.AfterFunc(keepIdle, d.drop)
	d.stopFilling = c.work.start(func(ctx context.Context) {
		_ = d.inTurn(ctx, func() error { // The snapshot keeps its error.
			defer func() {
				d.mu.Lock()
				defer d.mu.Unlock()
				snapshot.Teach(d.watcher)
			}()
			return snapshot.Fill(ctx, c.broker)
		})
	})
	return snapshot
}

// peek returns the queue's snapshot, or nil.
func (d *desk) peek() *snapshots.Snapshot {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.snapshot
}

// drop has the next visitor take a new snapshot.
func (d *desk) drop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.snapshot != nil {
		d.stopFilling()
		d.expiry.Stop()
		d.snapshot = nil
	}
}

func (ds *desks) dropAll() {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	for _, d := range ds.open {
		d.drop()
	}
}

// forget drops the answers that a change to the broker may have outdated.
func (c *Console) forget() {
	c.listing.forget()
	c.letters.forget()
	c.searches.forget()
	c.changes.forget()
}

// beingRead returns the queues that the console is scanning, without changing them.
func (c *Console) beingRead() (queues []string) {
	running := c.jobs.running()
	c.desks.mu.Lock()
	defer c.desks.mu.Unlock()
	for queue, d := range c.desks.all {
		if len(d.turn) > 0 && !slices.ContainsFunc(running, func(j jobView) bool { return j.Queue == queue }) {
			queues = append(queues, queue)
		}
	}
	return queues
}
