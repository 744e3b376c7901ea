package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	scanPageRows = 1000
	// maxMessageBytes is RabbitMQ's largest default, and far below what a database refuses.
	maxMessageBytes = 128 << 20
)

// Driver is a [driver.Driver] on a SQL database.
type Driver struct {
	dialect *Dialect
	woken   chan struct{}
	stop    chan struct{}
	stopped chan struct{}

	mu      sync.Mutex
	jobs    []*job
	streams []*stream
	// appended is closed, and replaced, at each append to a journal.
	appended chan struct{}
}

// Open checks that the database is usable. The first Declare creates its schema.
func Open(ctx context.Context, dialect Dialect) (*Driver, error) {
	d := &Driver{
		dialect: &dialect, woken: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan struct{}), appended: make(chan struct{}),
	}
	go (&worker{Driver: d}).run()
	_, err := call(ctx, d, reads, func(*session) (struct{}, error) { return struct{}{}, nil })
	if err != nil && !isEmpty(err) {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Driver) wake() { wake.Up(d.woken) }

func (d *Driver) String() string { return d.dialect.Name }

// Declare implements [driver.Driver].
func (d *Driver) Declare(ctx context.Context, sub driver.Subscription) ([]string, error) {
	if err := sub.RefuseLimits(d.String()); err != nil {
		return nil, err
	}
	return call(ctx, d, creates, func(db *session) ([]string, error) { return nil, db.declare(sub) })
}

// Send implements [driver.Driver]. The messages are stored all or none.
func (d *Driver) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	if err := d.send(ctx, to, messages); err != nil {
		return driver.FailAll(len(messages), err)
	}
	return nil
}

func (d *Driver) send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) (err error) {
	bodies := make([]body, len(messages))
	for i, message := range messages {
		if bodies[i], err = encodeBody(message); err != nil {
			return err
		}
		// Only new messages are refused: whatever got in can be retried and parked.
		if size := len(message.Payload) + len(bodies[i].envelope); to.Kind == driver.ToTopic && size > maxMessageBytes {
			return fmt.Errorf("the message is %d bytes; the limit is %d", size, maxMessageBytes)
		}
	}
	access := writes
	if to.Kind == driver.ToParking {
		access = creates
	}
	routed, err := call(ctx, d, access, func(db *session) (bool, error) {
		targets, err := db.targets(to)
		for _, target := range targets {
			for _, b := range bodies {
				if err := db.insert(target, b); err != nil {
					return false, err
				}
			}
		}
		return len(targets) > 0, err
	})
	switch {
	case err != nil && !isEmpty(err):
		return err
	case routed:
		return nil
	case to.Kind == driver.ToTopic:
		return driver.ErrNoSubscription
	default:
		return notFound(to.Subscription.Queue, err)
	}
}

func notFound(queue string, why error) error {
	if why != nil {
		return fmt.Errorf("%w: %q (%w)", driver.ErrQueueNotFound, queue, why)
	}
	return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue)
}

func (d *Driver) kindOf(ctx context.Context, queue string) (queueKind, error) {
	kind, err := call(ctx, d, reads, func(db *session) (queueKind, error) { return db.kindOf(queue) })
	if isEmpty(err) || err == nil && kind == noQueue {
		return noQueue, notFound(queue, err)
	}
	return kind, err
}

// Consume implements [driver.Driver].
func (d *Driver) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	if _, err := d.kindOf(ctx, sub.Queue); err != nil {
		return nil, err
	}
	return d.lease(ctx, sub.Queue, window)
}

func (d *Driver) lease(ctx context.Context, queue string, window int) (*stream, error) {
	owner, err := call(ctx, d, writes, func(db *session) (int64, error) {
		if err := db.reclaim(); err != nil {
			return 0, err
		}
		return db.newLease()
	})
	if err != nil {
		return nil, err
	}
	s := &stream{driver: d, queue: queue, owner: owner, window: window, arrived: make(chan struct{}, 1)}
	d.mu.Lock()
	d.streams = append(d.streams, s)
	d.mu.Unlock()
	d.wake()
	return s, nil
}

// Scan implements [driver.Driver].
func (d *Driver) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) (err error) {
	kind, err := d.kindOf(ctx, queue)
	if err != nil {
		return err
	}
	if kind != parkingQueue {
		return driver.NotParkingError(queue)
	}
	scan := scan{driver: d, queue: queue}
	scan.last, err = call(ctx, d, reads, func(db *session) (last int64, err error) {
		err = db.row(`SELECT coalesce(max(id), 0) FROM tailrace_messages`).into(&last)
		return last, err
	})
	if err != nil {
		return err
	}
	if mode == driver.Take {
		if scan.lease, err = d.lease(ctx, queue, 0); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, scan.lease.Close()) }()
	}
	for {
		if more, err := scan.visitPage(ctx, visit); err != nil || !more {
			return err
		}
	}
}

type scan struct {
	driver      *Driver
	queue       string
	after, last int64
	// lease holds the pages of a scan that takes.
	lease *stream
}

func (s *scan) visitPage(ctx context.Context, visit driver.Visitor) (more bool, err error) {
	access, after := reads, s.after
	if s.lease != nil {
		access = writes
	}
	page, err := call(ctx, s.driver, access, func(db *session) ([]row, error) {
		page, err := db.page(selectParked, s.queue, after, s.last, s.lease == nil, scanPageRows)
		if err == nil && s.lease != nil {
			err = db.lend(page, s.lease.owner)
		}
		return page, err
	})
	if err != nil || len(page) == 0 {
		return false, err
	}
	s.after = page[len(page)-1].id
	messages := make([]deadletter.Envelope, len(page))
	for i := range page {
		messages[i] = page[i].decode()
	}
	remove, err := visit(messages)
	if s.lease == nil {
		return true, err
	}
	removed := make([]bool, len(page))
	for _, i := range remove {
		removed[i] = true
	}
	for i, r := range page {
		if removed[i] {
			s.lease.Ack(uint64(r.id)) //nolint:gosec // Ids are positive.
		} else {
			s.lease.Release(uint64(r.id)) //nolint:gosec // Ids are positive.
		}
	}
	if err == nil && s.lease.Lost() {
		err = fmt.Errorf("lost hold of %q during the scan; letters that were sent on may still be parked", s.queue)
	}
	return true, err
}

// Stats implements [driver.Driver].
func (d *Driver) Stats(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	if _, err := d.kindOf(ctx, sub.Queue); err != nil {
		return driver.Stats{}, err
	}
	return call(ctx, d, reads, func(db *session) (driver.Stats, error) { return db.stats(sub) })
}

// Close implements [driver.Driver].
func (d *Driver) Close() error {
	d.mu.Lock()
	streams := slices.Clone(d.streams)
	d.mu.Unlock()
	var closing sync.WaitGroup
	for _, s := range streams {
		closing.Go(func() { _ = s.Close() }) // Failing that, its lease runs out.
	}
	closing.Wait()
	close(d.stop)
	<-d.stopped
	return d.dialect.Close()
}
