package sqlqueue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

// contendedPause is the wait after a claim found every due message locked by others.
const contendedPause = 10 * time.Millisecond

var errLeaseLapsed = errors.New("the lease lapsed, and another consumer took its messages")

// stream is a lease on some of a queue's messages. The worker fills it.
type stream struct {
	driver *Driver
	queue  string
	lease  int64
	// ahead is [Claim.Ahead].
	ahead int64
	// dueAt is when there is next something to claim, or zero if that is unknown.
	// It and notBefore belong to the worker.
	dueAt, notBefore time.Time
	// stale is set when the queue may have something sooner.
	stale   atomic.Bool
	arrived chan struct{}

	mu       sync.Mutex
	window   int
	lent     int
	buffered []stored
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

func (s *stream) pop() (first stored, found bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || len(s.buffered) == 0 {
		return stored{}, false, s.err
	}
	first, s.buffered[0] = s.buffered[0], stored{}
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
	s.driver.lender.wake()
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

func (s *stream) Lost() bool { return s.cause() != nil }

func (s *stream) cause() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *stream) Close() error {
	s.update(func() { s.window = 0 })
	s.end(driver.ErrClosed)
	ctx, cancel := context.WithTimeout(context.Background(), s.driver.dialect.CloseTimeout)
	defer cancel()
	err := do(ctx, s.driver.lender, writes, s.leave)
	if err != nil {
		s.driver.abandon(s)
	}
	return err
}

// leave ends the lease of a stream that has ended. Doing so again changes nothing.
func (s *stream) leave(db *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	db.exec(`DELETE FROM tailrace_leases WHERE id = $1`, s.lease)
	db.remove(s.acks)
	db.announce(s.queue)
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

var selectNextDue = `SELECT due_at - {now} FROM tailrace_messages WHERE queue = $1 AND ` + Free("$1") + ` ORDER BY due_at LIMIT 1`

func (s *stream) askWhenDue(db *session) {
	s.dueAt = time.Now().Add(time.Hour)
	db.each(selectNextDue, []any{s.queue}, func(r Row) error {
		var wait int64
		err := r.Scan(&wait)
		wait = min(max(0, wait-s.ahead), time.Hour.Milliseconds())
		s.dueAt = time.Now().Add(max(time.Duration(wait)*time.Millisecond, time.Until(s.notBefore)))
		return err
	})
}

// turn is what one transaction did for a stream.
type turn struct {
	acks, releases, asked int
	claimed               []stored
}

func (s *stream) takeTurn(db *session, t *turn) {
	s.mu.Lock()
	acks, releases, credit := s.acks, s.releases, s.creditLocked()
	s.mu.Unlock()
	t.acks, t.releases = len(acks), len(releases)
	db.remove(acks)
	db.giveBack(s.queue, releases, s.lease)
	if credit > 0 && (s.isDue() || db.filled[s.queue]) {
		t.asked = credit
		db.add(db.dialect.Claim(Claim{s.queue, s.lease, credit, s.ahead}, readInto(&t.claimed))...)
	}
}

// commitTurn applies a committed turn, unless the stream was lost.
func (s *stream) commitTurn(t *turn, lost error) {
	if lost != nil {
		s.end(lost)
		return
	}
	if len(t.claimed) < t.asked {
		if len(t.claimed) == 0 && s.isDue() {
			s.notBefore = time.Now().Add(contendedPause)
		}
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
