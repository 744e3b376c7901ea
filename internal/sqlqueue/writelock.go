package sqlqueue

import (
	"context"
	"sync"
	"time"
)

// Other processes, and the caller's own transactions, can only poll for the
// lock. So each time that it was held earns a rest, which idleness pays off.
const (
	heldPerRest   = 4
	shortestPause = 5 * time.Millisecond
	// longestPause is enough for SQLite's busy handler, which tries every 100 ms.
	longestPause = 120 * time.Millisecond
)

// WriteLock is the line in which a process's connections wait for a database's one write lock.
type WriteLock struct {
	// turn serves its senders first come, first served.
	turn chan struct{}
	// restedAt is when the rest that is owed would be over, if it began at the last release.
	restedAt time.Time
}

var writeLocks sync.Map

// WriteLockOf returns the process's line for a file.
func WriteLockOf(path string) *WriteLock {
	lock, _ := writeLocks.LoadOrStore(path, &WriteLock{turn: make(chan struct{}, 1)})
	return lock.(*WriteLock) //nolint:forcetypeassert // Nothing else is stored.
}

// hold runs a transaction in its turn. A nil lock has no line.
func (l *WriteLock) hold(transaction func() error) error {
	if l == nil {
		return transaction()
	}
	l.turn <- struct{}{}
	defer l.begin()()
	return transaction()
}

// Take waits in line for a transaction that is not the driver's. A nil lock has no line.
func (l *WriteLock) Take(ctx context.Context) (release func(), err error) {
	if l == nil {
		return func() {}, nil
	}
	select {
	case l.turn <- struct{}{}:
		return l.begin(), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *WriteLock) begin() (end func()) {
	if owed := time.Until(l.restedAt); owed > shortestPause {
		time.Sleep(owed)
	}
	began := time.Now()
	return func() {
		ended := time.Now()
		l.restedAt = ended.Add(min(max(0, l.restedAt.Sub(began))+ended.Sub(began)/heldPerRest, longestPause))
		<-l.turn
	}
}
