package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// Driver is a [driver.Driver] on a SQL database.
type Driver struct {
	dialect *Dialect
	// lender serves the streams, sender stores messages, counter reads whole queues, and clerk does the rest.
	// One worker may be several of them.
	lender, sender, counter, clerk *worker

	life      context.Context //nolint:containedctx // It is the driver's lifetime.
	stop      context.CancelFunc
	running   sync.WaitGroup
	watch     sync.Once
	hasSchema atomic.Bool

	mu      sync.Mutex
	streams []*stream
	// abandoned has the streams whose Close failed, for the next start to finish.
	abandoned []*stream
	// appended is closed, and replaced, at each append to a journal.
	appended chan struct{}
}

// Open checks that the database is usable. The first Declare creates its schema.
func Open(ctx context.Context, dialect Dialect) (*Driver, error) {
	d := &Driver{dialect: &dialect, appended: make(chan struct{})}
	d.life, d.stop = context.WithCancel(context.Background())
	d.lender = d.startWorker(dialect.Connect, true)
	d.sender, d.clerk = d.lender, d.lender
	if !dialect.isFile() {
		d.sender, d.clerk = d.startWorker(dialect.Connect, false), d.startWorker(dialect.Connect, false)
	}
	if d.counter = d.clerk; dialect.ConnectToCount != nil {
		d.counter = d.startWorker(dialect.ConnectToCount, false)
	}
	if err := do(ctx, d.clerk, reads, func(*session) {}); err != nil && !isEmpty(err) {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Driver) String() string { return d.dialect.Name }

func (d *Driver) scheme() string {
	scheme, _, _ := strings.Cut(d.dialect.Name, ":")
	return scheme
}

// checkName refuses what a database would, since that would fail everything in the same commit.
func checkName(name string) error {
	const longest = 1000
	if len(name) > longest || !utf8.ValidString(name) || strings.ContainsRune(name, 0) {
		return fmt.Errorf("%w: the name %.60q is too long, or holds NUL or invalid UTF-8", driver.ErrQueueNotFound, name)
	}
	return nil
}

func notFound(queue string, why error) error {
	if why != nil {
		return fmt.Errorf("%w: %q (%w)", driver.ErrQueueNotFound, queue, why)
	}
	return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue)
}

// Declare implements [driver.Driver].
func (d *Driver) Declare(ctx context.Context, sub driver.Subscription) ([]string, error) {
	if err := sub.RefuseLimits(d.String()); err != nil {
		return nil, err
	}
	otherTopic, err := call(ctx, d.clerk, creates, func(db *session, otherTopic *string) error {
		db.serialize()
		db.each(`SELECT topic FROM tailrace_bindings WHERE queue = $1 AND topic <> $2`, []any{sub.Queue, sub.Topic}, into(otherTopic))
		if err := db.sync(); err != nil || *otherTopic != "" {
			return err
		}
		db.exec(`INSERT INTO tailrace_queues (name, kind, parks_in) VALUES ($1, 'work', $2)
			ON CONFLICT (name) DO UPDATE SET parks_in = excluded.parks_in`, sub.Queue, sub.DeadLetterQueue)
		db.ensureParking(sub.DeadLetterQueue, true)
		db.exec(`INSERT INTO tailrace_bindings (topic, queue) VALUES ($1, $2) ON CONFLICT DO NOTHING`, sub.Topic, sub.Queue)
		return nil
	})
	if otherTopic != "" { // Two services would handle each other's messages.
		return nil, fmt.Errorf("the queue %q already receives the topic %q; choose another Group or Queue, or delete that row of tailrace_bindings",
			sub.Queue, otherTopic)
	}
	return nil, err
}

// askAbout selects one row about the queue $1, which must exist.
func askAbout[T any](ctx context.Context, w *worker, access access, query string, args []any, columns func(*T) []any) (zero T, err error) {
	queue, _ := args[0].(string)
	if err := checkName(queue); err != nil {
		return zero, err
	}
	answer, err := call(ctx, w, access, func(db *session, answer **T) error {
		db.each(query, args, func(r Row) error {
			*answer = new(T)
			return r.Scan(columns(*answer)...)
		})
		return nil
	})
	switch {
	case isEmpty(err) || err == nil && answer == nil:
		return zero, notFound(queue, err)
	case err != nil:
		return zero, err
	}
	return *answer, nil
}

func oneColumn[T any](value *T) []any { return []any{value} }

func (d *Driver) isParking(ctx context.Context, queue string) (bool, error) {
	return askAbout(ctx, d.clerk, reads, `SELECT kind = 'parking' FROM tailrace_queues WHERE name = $1`, []any{queue}, oneColumn[bool])
}

// Consume implements [driver.Driver].
func (d *Driver) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return d.consume(ctx, &stream{queue: sub.Queue, window: window})
}

func (d *Driver) consume(ctx context.Context, s *stream) (driver.Stream, error) {
	if _, err := d.isParking(ctx, s.queue); err != nil {
		return nil, err
	}
	if err := d.start(ctx, s); err != nil {
		return nil, err
	}
	if d.dialect.Watch != nil {
		d.watch.Do(func() { d.running.Go(func() { d.dialect.Watch(d.life, d.filled) }) })
	}
	return s, nil
}

// start gets a stream its lease, and has it served.
func (d *Driver) start(ctx context.Context, s *stream) (err error) {
	s.driver, s.arrived = d, make(chan struct{}, 1)
	if err := d.awaitLateRenewals(ctx); err != nil {
		return err
	}
	var abandoned []*stream
	s.lease, err = call(ctx, d.lender, writes, func(db *session, lease *int64) error {
		d.mu.Lock()
		abandoned = slices.Clone(d.abandoned)
		d.mu.Unlock()
		for _, earlier := range abandoned {
			earlier.leave(db)
		}
		if err := db.reclaim(); err != nil {
			return err
		}
		db.each(`INSERT INTO tailrace_leases (queue, expires_at) VALUES ($1, {now} + $2) RETURNING id`,
			[]any{s.queue, leaseTime.Milliseconds()}, into(lease))
		return nil
	})
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.streams = append(d.streams, s)
	d.abandoned = slices.DeleteFunc(d.abandoned, func(earlier *stream) bool { return slices.Contains(abandoned, earlier) })
	d.mu.Unlock()
	d.lender.wake()
	return nil
}

// abandon lets the next stream begin with what s held, which later messages would overtake while its lease ran out.
func (d *Driver) abandon(s *stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.abandoned = append(d.abandoned, s)
}

func (d *Driver) openStreams() []*stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.streams)
}

// filled has a queue's streams look at it again, or for "" all streams.
func (d *Driver) filled(queue string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.streams {
		if queue == "" || s.queue == queue {
			s.stale.Store(true)
			d.lender.wake()
		}
	}
}

// Close implements [driver.Driver].
func (d *Driver) Close() error {
	var closing sync.WaitGroup
	for _, s := range d.openStreams() {
		closing.Go(func() { _ = s.Close() }) // Failing that, its lease runs out.
	}
	closing.Wait()
	d.watch.Do(func() {}) // None starts from here on.
	d.stop()
	d.running.Wait()
	return d.dialect.Close()
}
