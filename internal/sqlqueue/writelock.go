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
	// longestQueueing is how long a driver, which has leases to renew, waits behind any number of others.
	longestQueueing = 500 * time.Millisecond
)

// WriteLock is the line in which a process's connections wait for a database's one write lock.
type WriteLock struct {
	// Both serve their senders first come, first served. Only the head of the
	// line waits for turn, and any driver that has left the line.
	line, turn chan struct{}
	// restedAt is when the rest that is owed would be over, if it began at the last release.
	restedAt time.Time
}

var writeLocks sync.Map

// WriteLockOf returns the process's line for a file.
func WriteLockOf(path string) *WriteLock {
	lock, _ := writeLocks.LoadOrStore(path, &WriteLock{line: make(chan struct{}, 1), turn: make(chan struct{}, 1)})
	return lock.(*WriteLock) //nolint:forcetypeassert // Nothing else is stored.
}

// hold runs a driver's transaction in its turn. A nil lock has no line.
func (l *WriteLock) hold(transaction func() error) error {
	if l == nil {
		return transaction()
	}
	select {
	case l.line <- struct{}{}:
		defer func() { <-l.line }()
	case <-time.After(longestQueueing):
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
	case l.line <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	select {
	case l.turn <- struct{}{}:
		end := l.begin()
		return func() {
			end()
			<-l.line
		}, nil
	case <-ctx.Done():
		<-l.line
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
