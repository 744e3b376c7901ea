package sqlqueue

import (
	"context"
	"sync"
	"time"
)

const (
	// A process that has held the lock for longestRun leaves it free for a
	// fiftieth of that time, as other processes can only poll for it.
	longestRun   = 100 * time.Millisecond
	shareForRest = 50
	longestPause = 40 * time.Millisecond
)

// WriteLock is the line in which a process's connections wait for a database's one write lock.
type WriteLock struct {
	// turn serves its senders first come, first served.
	turn    chan struct{}
	heldFor time.Duration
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
	if l.heldFor > longestRun {
		time.Sleep(min(l.heldFor/shareForRest, longestPause))
		l.heldFor = 0
	}
	began := time.Now()
	return func() {
		l.heldFor += time.Since(began)
		<-l.turn
	}
}
