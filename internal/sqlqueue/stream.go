package sqlqueue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const closeTimeout = 3 * time.Second

var errLeaseLapsed = errors.New("the lease lapsed, and another consumer took its messages")

// stream is a lease on some of a queue's messages. The worker fills it.
type stream struct {
	driver *Driver
	queue  string
	owner  int64
	// dueAt is when there is next something to claim, or zero if that is unknown.
	// It belongs to the worker.
	dueAt   time.Time
	arrived chan struct{}

	mu       sync.Mutex
	window   int
	lent     int
	buffered []row
	acks     []int64
	releases []int64
	err      error
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	for {
		r, found, err := s.pop()
		if err != nil {
			return driver.Delivery{}, err
		}
		if found {
			return driver.Delivery{Message: r.decode(), Tag: uint64(r.id), Redelivered: r.deliveries > 0}, nil //nolint:gosec // Ids are positive.
		}
		select {
		case <-s.arrived:
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
}

func (s *stream) pop() (first row, found bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || len(s.buffered) == 0 {
		return row{}, false, s.err
	}
	first, s.buffered[0] = s.buffered[0], row{}
	s.buffered = s.buffered[1:]
	return first, true, nil
}

// update changes the stream, and has the worker act on it.
func (s *stream) update(change func()) {
	s.mu.Lock()
	change()
	if s.window == 0 {
		for _, r := range s.buffered {
			s.releases = append(s.releases, r.id)
		}
		s.buffered = nil
	}
	s.mu.Unlock()
	s.driver.wake()
}

func (s *stream) Resize(_ context.Context, window int) error {
	s.update(func() { s.window = window })
	return nil
}

func (s *stream) Ack(tag uint64) {
	s.update(func() { s.acks = append(s.acks, int64(tag)) }) //nolint:gosec // It was an id.
}

func (s *stream) Release(tag uint64) {
	s.update(func() { s.releases = append(s.releases, int64(tag)) }) //nolint:gosec // It was an id.
}

func (s *stream) Lost() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err != nil
}

func (s *stream) Close() error {
	s.end(driver.ErrClosed)
	s.mu.Lock()
	acks := s.acks
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_, err := call(ctx, s.driver, writes, func(db *session) (struct{}, error) {
		if err := db.remove(acks, s.owner); err != nil {
			return struct{}{}, err
		}
		db.filled[s.queue] = true
		return struct{}{}, db.endLease(s.owner)
	})
	return err
}

// end stops the worker from serving the stream. Its lease then runs out, unless Close ends it.
func (s *stream) end(cause error) {
	s.driver.mu.Lock()
	s.driver.streams = slices.DeleteFunc(s.driver.streams, func(other *stream) bool { return other == s })
	s.driver.mu.Unlock()
	s.mu.Lock()
	if s.err == nil {
		s.err = cause
	}
	s.mu.Unlock()
	wake.Up(s.arrived)
}

// credit is how many more messages fit in the window, once settlements are committed.
func (s *stream) credit() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.creditLocked()
}

func (s *stream) creditLocked() int {
	if s.err != nil || s.window == 0 {
		return 0
	}
	return max(0, s.window-s.lent+len(s.acks)+len(s.releases))
}

func (s *stream) isDue() bool { return !s.dueAt.After(time.Now()) }

func (s *stream) hasWork() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.acks)+len(s.releases) > 0 || s.creditLocked() > 0 && s.isDue()
}

// turn is what one transaction did for a stream.
type turn struct {
	acks, releases int
	claimed        []row
	// drained is set if the claim got less than it asked for.
	drained bool
	// lost is why the stream cannot go on.
	lost error
}

func (s *stream) takeTurn(db *session, renew bool) (t turn, err error) {
	if renew {
		if t.lost, err = s.renew(db); t.lost != nil || err != nil {
			return t, err
		}
	}
	s.mu.Lock()
	acks, releases, credit := s.acks, s.releases, s.creditLocked()
	s.mu.Unlock()
	t.acks, t.releases = len(acks), len(releases)
	if err := errors.Join(db.remove(acks, s.owner), db.giveBack(releases, s.owner)); err != nil {
		return t, err
	}
	if len(releases) > 0 {
		db.filled[s.queue] = true
	}
	if credit == 0 || !s.isDue() && !db.filled[s.queue] {
		return t, nil
	}
	if t.claimed, err = db.page(selectDue, s.queue, db.now, credit); err != nil {
		return t, err
	}
	t.drained = len(t.claimed) < credit
	return t, db.lend(t.claimed, s.owner)
}

func (s *stream) renew(db *session) (lost, err error) {
	if held, err := db.renewLease(s.owner); !held {
		return errLeaseLapsed, err
	}
	if kind, err := db.kindOf(s.queue); kind == noQueue {
		return notFound(s.queue, nil), err
	}
	return nil, nil
}

// commitTurn applies a committed turn. stale says that others may have added to the queue.
func (s *stream) commitTurn(t turn, stale bool) {
	if t.lost != nil {
		s.end(t.lost)
		return
	}
	if stale || t.drained {
		s.dueAt = time.Time{}
	}
	if t.acks+t.releases+len(t.claimed) == 0 {
		return
	}
	s.update(func() {
		s.acks, s.releases = s.acks[t.acks:], s.releases[t.releases:]
		s.lent += len(t.claimed) - t.acks - t.releases
		s.buffered = append(s.buffered, t.claimed...)
	})
	wake.Up(s.arrived)
}
