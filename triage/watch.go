package triage

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// Reading is the state of a parking queue.
type Reading struct {
	Queue string `json:"queue"`
	Depth int    `json:"depth"`
	// Oldest is the earliest time that a letter was parked, as of ScannedAt. It is zero if none says.
	Oldest time.Time `json:"oldest,omitzero"`
	// Undated counts the letters that do not say when they were parked.
	Undated   int       `json:"undated"`
	ScannedAt time.Time `json:"scanned_at,omitzero"`
}

func (r *Reading) see(parkedAt time.Time) {
	if parkedAt.IsZero() {
		r.Undated++
	} else if r.Oldest.IsZero() || parkedAt.Before(r.Oldest) {
		r.Oldest = parkedAt
	}
}

// Depth counts a parking queue's letters, and reads none. Where someone's scan hides
// them from the count, it waits a few seconds, and then wraps [brokers.ErrIncomplete].
func Depth(ctx context.Context, broker *brokers.Broker, queue string) (int, error) {
	const tries, pause = 10, 500 * time.Millisecond
	for try := 1; ; try++ {
		switch described, err := describeQueue(ctx, broker, queue); {
		case err != nil:
			return 0, err
		case !described.Parking && described.ParksIn == queue+".dlq":
			return 0, driver.NotParkingError(queue)
		case !described.Partial:
			return described.Depth, nil
		case try == tries || !intake.Sleep(ctx, pause):
			return 0, fmt.Errorf("%w: someone is reading %q, and its letters cannot be counted meanwhile", brokers.ErrIncomplete, queue)
		}
	}
}

// Watcher keeps track of parking queues. Depth is cheap to ask for, but finding the
// oldest letter takes a scan, so it scans only when that letter may have changed, and
// spends at most 2% of its time on a queue. It is safe for concurrent use.
type Watcher struct {
	broker *brokers.Broker
	queues sync.Map // of *watched, by name
}

// NewWatcher returns a Watcher that has read nothing yet.
func NewWatcher(broker *brokers.Broker) *Watcher { return &Watcher{broker: broker} }

const (
	// restRatio is how much longer a watcher rests than its last scan took.
	restRatio = 50
	// rescanAfter catches a queue that lost as many letters as it gained between two readings.
	rescanAfter = time.Hour
)

type watched struct {
	mu sync.Mutex
	Reading
	// stale is set once the oldest letter may have changed.
	stale     bool
	restUntil time.Time
	// failure is that of the last scan.
	failure error
}

// Read returns a queue's present depth, and its oldest letter. With an error it returns what it last knew.
func (w *Watcher) Read(ctx context.Context, queue string) (Reading, error) {
	depth, err := Depth(ctx, w.broker, queue)
	found, _ := w.queues.LoadOrStore(queue, &watched{Reading: Reading{Queue: queue}})
	q := found.(*watched)
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		return q.Reading, err
	}

	// New letters are younger than those that are there. While letters leave, someone is at work on the queue.
	falling, now := depth < q.Depth, time.Now()
	q.stale = q.stale || falling || depth > q.Depth && q.Oldest.IsZero() || now.Sub(q.ScannedAt) > rescanAfter
	switch q.Depth = depth; {
	case depth == 0:
		q.Reading, q.stale, q.failure = Reading{Queue: queue, ScannedAt: now}, false, nil
	case q.stale && !falling && !now.Before(q.restUntil):
		q.failure = q.scan(ctx, w.broker)
		q.restUntil = time.Now().Add(min(restRatio*time.Since(now), rescanAfter))
	}
	return q.Reading, q.failure
}

// Learn takes the times at which all of a queue's letters were parked from the caller's own scan, which spares the watcher one.
func (w *Watcher) Learn(queue string, scannedAt time.Time, parkedAt []time.Time) {
	reading := Reading{Queue: queue, Depth: len(parkedAt), ScannedAt: scannedAt}
	for _, at := range parkedAt {
		reading.see(at)
	}
	w.queues.Store(queue, &watched{Reading: reading})
}

func (q *watched) scan(ctx context.Context, broker *brokers.Broker) error {
	fresh := Reading{Queue: q.Queue, Depth: q.Depth, ScannedAt: time.Now()}
	err := browse(ctx, broker, q.Queue, Filter{}, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
		fresh.see(letter.LastFailedAt)
		return nil
	})
	if err == nil {
		q.Reading, q.stale = fresh, false
	}
	return err
}
