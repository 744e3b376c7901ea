package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	leaseTime     = 10 * time.Second
	renewInterval = 2 * time.Second
	// A worker that has held the write lock for longestRun steps aside for turnPause, as locks have no queue.
	longestRun = 100 * time.Millisecond
	turnPause  = 2 * time.Millisecond
	// pollInterval is how soon another process's commit is noticed.
	pollInterval = 20 * time.Millisecond
	// failurePause keeps a failing database, such as one on a full disk, from being hammered.
	failurePause = 200 * time.Millisecond
)

type access int

const (
	reads   access = iota
	writes         // to a schema that exists
	creates        // the database and its schema, if need be
)

// job is a caller's work for the worker. run may be called more than once.
type job struct {
	ctx    context.Context //nolint:containedctx // It is the waiting caller's.
	access access
	run    func(*session) error
	done   chan error
}

// call runs work on the worker's connection, and returns once it is committed.
func call[T any](ctx context.Context, d *Driver, access access, work func(*session) (T, error)) (zero T, err error) {
	var result T
	j := &job{ctx: ctx, access: access, done: make(chan error, 1), run: func(s *session) (err error) {
		result, err = work(s)
		return err
	}}
	d.mu.Lock()
	d.jobs = append(d.jobs, j)
	d.mu.Unlock()
	d.wake()
	select {
	case err := <-j.done:
		return result, err
	case <-ctx.Done():
		return zero, fmt.Errorf("%s is slow, or locked by another process: %w", d, ctx.Err())
	case <-d.stopped:
		return zero, driver.ErrClosed
	}
}

// worker owns the connection. Everything that is pending when a round starts
// shares one commit, and so one flush to disk.
type worker struct {
	*Driver
	session   *session
	changes   int64
	polledAt  time.Time
	renewedAt time.Time
	// refusals counts the rounds in a row that found the database locked.
	refusals int
	// busyFor is how long it has worked since it last stepped aside.
	busyFor time.Duration
}

func (w *worker) run() {
	defer close(w.stopped)
	defer w.disconnect()
	alarm := time.NewTimer(time.Hour)
	defer alarm.Stop()
	for {
		select {
		case <-w.stop:
			return
		case <-w.woken:
		case <-alarm.C:
		}
		began := time.Now()
		idle := w.round()
		if w.busyFor += time.Since(began); w.refusals > 0 || w.busyFor > longestRun {
			w.stepAside()
		}
		alarm.Reset(idle)
	}
}

// stepAside waits for a random time, which grows while many processes compete,
// except for one whose leases are at stake.
func (w *worker) stepAside() {
	pause, unrenewed := turnPause, time.Since(w.renewedAt)
	if atStake := unrenewed > 2*renewInterval && unrenewed < leaseTime; w.refusals > 0 && !atStake {
		pause = rand.N(turnPause << min(w.refusals, 4)) //nolint:gosec // Jitter is no secret.
	}
	time.Sleep(pause)
	w.busyFor = 0
}

// round does all pending work, and returns how long there is none to expect.
func (w *worker) round() time.Duration {
	w.mu.Lock()
	jobs := slices.DeleteFunc(w.jobs, func(j *job) bool { return j.ctx.Err() != nil })
	w.jobs = nil
	streams := slices.Clone(w.streams)
	w.mu.Unlock()
	if len(jobs) == 0 && len(streams) == 0 {
		w.refusals = 0
		return time.Hour
	}

	err := w.serve(jobs, streams)
	if err != nil && w.dialect.Busy(err) {
		w.mu.Lock()
		w.jobs = append(jobs, w.jobs...)
		w.mu.Unlock()
		w.refusals++
		return 0
	}
	w.refusals = 0
	if err != nil {
		w.disconnect()
		err = fmt.Errorf("%s: %w", w.Driver, err)
	}
	for _, j := range jobs {
		j.done <- err
	}
	if err != nil {
		for _, s := range streams {
			s.end(err) // Its consumer reports that, and starts another.
		}
		return failurePause
	}
	idle := pollInterval
	for _, s := range streams {
		if s.credit() > 0 {
			idle = min(idle, time.Until(s.dueAt))
		}
	}
	return idle
}

func (w *worker) serve(jobs []*job, streams []*stream) error {
	needed := reads
	for _, j := range jobs {
		needed = max(needed, j.access)
	}
	if w.session == nil {
		var err error
		if w.session, err = openSession(context.Background(), w.dialect, needed == creates); err != nil {
			return err
		}
	}
	if err := w.lookAhead(streams); err != nil {
		return err
	}
	runJobs := func() error {
		for _, j := range jobs {
			if err := j.run(w.session); err != nil {
				return err
			}
		}
		return nil
	}
	renew := len(streams) > 0 && time.Since(w.renewedAt) >= renewInterval
	if needed == reads && !renew && !slices.ContainsFunc(streams, (*stream).hasWork) {
		return runJobs()
	}

	turns := make([]turn, len(streams))
	err := w.session.transact(func() (err error) {
		if err := runJobs(); err != nil {
			return err
		}
		for i, s := range streams {
			if turns[i], err = s.takeTurn(w.session, renew); err != nil {
				return err
			}
		}
		if renew { // after our own renewals, which a suspended machine makes late
			return w.session.reclaim()
		}
		return nil
	})
	if err != nil {
		return err
	}
	if renew {
		w.renewedAt = time.Now()
	}
	for i, s := range streams {
		s.commitTurn(turns[i], renew || w.session.filled[s.queue])
	}
	return nil
}

// lookAhead learns when each stream will have something to claim, without the write lock.
func (w *worker) lookAhead(streams []*stream) error {
	changed := false
	if len(streams) > 0 && time.Since(w.polledAt) >= pollInterval {
		before := w.changes
		if err := w.session.row(w.dialect.Changes).into(&w.changes); err != nil {
			return err
		}
		w.polledAt, changed = time.Now(), w.changes != before
	}
	for _, s := range streams {
		if changed {
			s.dueAt = time.Time{}
		}
	}
	for _, s := range streams {
		if !s.dueAt.IsZero() || s.credit() == 0 {
			continue
		}
		wait, found, err := w.session.untilDue(s.queue)
		if err != nil {
			return err
		}
		if !found {
			wait = time.Hour
		}
		s.dueAt = time.Now().Add(wait)
	}
	return nil
}

func (w *worker) disconnect() {
	if w.session != nil {
		w.session.close()
		w.session = nil
	}
}

// isEmpty reports whether an error means that nothing was ever declared.
func isEmpty(err error) bool { return errors.Is(err, ErrNoDatabase) || errors.Is(err, errNoSchema) }
