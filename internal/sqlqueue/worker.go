package sqlqueue

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// busyPause is the least of the waits for another process's lock.
	busyPause = 2 * time.Millisecond
	// pollInterval is how soon [Dialect.Changes] shows another process's commit.
	pollInterval = 20 * time.Millisecond
	// failurePause keeps a failing database, such as one on a full disk, from being hammered.
	failurePause = 200 * time.Millisecond
	// TrustedIdle is how long a connection to a server may be idle before it is tested. One that renews leases never is.
	TrustedIdle = renewInterval + time.Second
)

type access int

const (
	reads   access = iota
	writes         // to a schema that exists
	creates        // the database and its schema, if need be
)

// job is a caller's work for a worker. run may be called more than once.
type job struct {
	ctx    context.Context //nolint:containedctx // It is the waiting caller's.
	access access
	run    func(*session) error
	done   chan error
}

// call runs work on a worker's connection, and returns what it and its statements
// have put in the result, once they are committed.
func call[T any](ctx context.Context, w *worker, access access, work func(db *session, result *T) error) (zero T, err error) {
	var result T
	j := &job{ctx: ctx, access: access, done: make(chan error, 1), run: func(db *session) error {
		result = *new(T)
		return work(db, &result)
	}}
	w.mu.Lock()
	w.jobs = append(w.jobs, j)
	w.mu.Unlock()
	w.wake()
	select {
	case err := <-j.done:
		if err != nil {
			return zero, err
		}
		return result, nil
	case <-ctx.Done():
		return zero, fmt.Errorf("%s is slow, out of reach or locked: %w", w.driver, ctx.Err())
	case <-w.driver.life.Done():
		return zero, driver.ErrClosed
	}
}

// do is call for statements without results.
func do(ctx context.Context, w *worker, access access, work func(*session)) error {
	_, err := call(ctx, w, access, func(db *session, _ *struct{}) error {
		work(db)
		return nil
	})
	return err
}

// worker owns a connection. Everything that is pending when a round starts
// shares one round trip and one commit, and so one flush to disk.
type worker struct {
	driver *Driver
	dial   Connector
	// lends is set for the worker that serves the streams.
	lends bool
	woken chan struct{}

	mu   sync.Mutex
	jobs []*job

	conn      Conn
	session   *session
	changes   int64
	polledAt  time.Time
	renewedAt time.Time
	usedAt    time.Time
	// refusals counts the rounds in a row that found the database locked.
	refusals int
	stall    stall
}

func (d *Driver) startWorker(dial Connector, lends bool) *worker {
	w := &worker{driver: d, dial: dial, lends: lends, woken: make(chan struct{}, 1)}
	d.running.Go(w.run)
	return w
}

func (w *worker) wake() { wake.Up(w.woken) }

func (w *worker) run() {
	defer w.disconnect()
	alarm := time.NewTimer(time.Hour)
	defer alarm.Stop()
	for w.driver.life.Err() == nil {
		select {
		case <-w.driver.life.Done():
		case <-w.woken:
			alarm.Reset(w.round())
		case <-alarm.C:
			alarm.Reset(w.round())
		}
	}
}

// backOff waits for a random time, which grows while many processes compete,
// except for one that has waited for long.
func (w *worker) backOff() {
	pause := busyPause
	if waited := time.Since(w.stall.began); waited < renewInterval || waited > 3*leaseTime {
		pause = rand.N(busyPause << min(w.refusals, 4)) //nolint:gosec // Jitter is no secret.
	}
	time.Sleep(pause)
}

// round does all pending work, and returns how long there is none to expect.
func (w *worker) round() time.Duration {
	w.dropIfDead()
	w.mu.Lock()
	jobs := slices.DeleteFunc(w.jobs, func(j *job) bool { return j.ctx.Err() != nil })
	w.jobs = nil
	w.mu.Unlock()
	var streams []*stream
	if w.lends {
		streams = w.driver.openStreams()
	}
	if len(jobs) == 0 && len(streams) == 0 {
		w.refusals = 0
		return time.Hour
	}

	if w.refusals == 0 {
		w.stall.began = time.Now()
	}
	err := w.serve(jobs, streams)
	w.stall.note()
	w.usedAt = time.Now()
	if err != nil && w.driver.dialect.Busy(err) {
		w.mu.Lock()
		w.jobs = append(jobs, w.jobs...)
		w.mu.Unlock()
		w.refusals++
		w.backOff()
		return 0
	}
	w.refusals = 0
	if err != nil {
		w.disconnect()
		if err = fmt.Errorf("%s: %w", w.driver, err); w.driver.life.Err() != nil {
			err = driver.ErrClosed
		}
		for _, s := range streams {
			s.end(err) // Its consumer reports that, and starts another.
		}
	}
	for _, j := range jobs {
		j.done <- err
	}
	if err != nil {
		return failurePause
	}
	return w.idleTime(streams)
}

func (w *worker) idleTime(streams []*stream) time.Duration {
	idle := time.Until(w.renewedAt.Add(renewInterval))
	if len(streams) == 0 {
		return time.Hour
	} else if w.driver.dialect.Changes != "" {
		idle = min(idle, pollInterval)
	}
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
	if err := w.connect(needed == creates); err != nil {
		return err
	}
	if err := w.lookAhead(streams); err != nil {
		return err
	}
	db := w.session
	runJobs := func() error {
		for _, j := range jobs {
			if err := j.run(db); err != nil {
				return err
			}
		}
		return nil
	}
	mustRenew := func() bool { return len(streams) > 0 && time.Since(w.renewedAt) >= renewInterval }
	if needed == reads && !mustRenew() && !slices.ContainsFunc(streams, (*stream).hasWork) {
		if len(jobs) == 0 {
			return nil
		}
		return db.read(runJobs)
	}

	turns := make([]turn, len(streams))
	var lost map[int64]error
	var renew bool
	err := db.write(func() error {
		if err := runJobs(); err != nil {
			return err
		}
		if len(db.inserts) > 0 && len(streams) > 0 { // What is sent can be claimed in the same commit.
			if err := db.sync(); err != nil {
				return err
			}
		}
		// Getting here may have taken long. Our own come first, as a suspended machine makes them late.
		if renew = mustRenew(); renew {
			lost = db.renew(streams)
			if err := db.reclaim(); err != nil {
				return err
			}
		}
		for i, s := range streams {
			s.takeTurn(db, &turns[i])
		}
		return nil
	})
	if err != nil {
		return err
	}
	for i, s := range streams {
		s.commitTurn(&turns[i], lost[s.lease])
	}
	w.committed(renew)
	return nil
}

func (w *worker) committed(renewed bool) {
	if renewed {
		w.renewedAt = time.Now()
		w.driver.filled("") // in case a notification was lost
	}
	for queue := range w.session.filled {
		w.driver.filled(queue)
	}
	if report := w.driver.dialect.Removed; report != nil && w.session.removed > 0 {
		report(w.session.removed)
	}
}

// lookAhead learns when each stream will have something to claim, without writing.
func (w *worker) lookAhead(streams []*stream) error {
	db, before := w.session, w.changes
	if query := w.driver.dialect.Changes; query != "" && len(streams) > 0 && time.Since(w.polledAt) >= pollInterval {
		db.each(query, nil, into(&w.changes))
		if err := db.sync(); err != nil {
			return err
		}
		w.polledAt = time.Now()
	}
	var unsure []*stream
	for _, s := range streams {
		if stale := s.stale.Swap(false); (stale || w.changes != before) && !s.isDue() {
			s.dueAt = time.Time{}
		}
		if s.dueAt.IsZero() && s.credit() > 0 {
			unsure = append(unsure, s)
		}
	}
	if len(unsure) == 0 {
		return nil
	}
	return db.read(func() error {
		for _, s := range unsure {
			s.askWhenDue(db)
		}
		return nil
	})
}

func (w *worker) connect(create bool) (err error) {
	if w.conn != nil {
		return nil
	}
	d := w.driver
	if w.conn, err = w.dial(d.life, create); err != nil {
		return err
	}
	w.session = newSession(d.life, d.dialect, w.conn)
	w.session.grace = w.stall.note
	if err := w.session.prepareSchema(create); err != nil {
		w.disconnect()
		return err
	}
	d.hasSchema.Store(true)
	return nil
}

// dropIfDead spares the next call a connection that a server, pooler or firewall ended while it was idle.
func (w *worker) dropIfDead() {
	if w.driver.dialect.isFile() || w.conn == nil || time.Since(w.usedAt) < TrustedIdle {
		return
	}
	if w.conn.Run(w.driver.life, []Statement{{SQL: `SELECT 1`, Script: true}}) != nil {
		w.disconnect()
	}
}

func (w *worker) disconnect() {
	if w.conn != nil {
		w.conn.Close()
		w.conn, w.session = nil, nil
	}
}

// stall remembers how long the database has lately kept a worker waiting. The
// others could not renew their leases then either, so that time does not count against them.
type stall struct {
	// began is when the worker set about its current work.
	began     time.Time
	length    time.Duration
	forgetsAt time.Time
}

func (s *stall) note() time.Duration {
	now := time.Now()
	if now.After(s.forgetsAt) {
		s.length = 0
	}
	if waited := now.Sub(s.began); waited > max(renewInterval, s.length) {
		s.length, s.forgetsAt = waited, now.Add(leaseTime)
	}
	return s.length
}
