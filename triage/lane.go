package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	defaultBacklog = 10_000
	// blindRate is for a target whose backlog cannot be seen.
	blindRate = 500
	// A backlog is polled quickly at first, since a fast consumer empties it within milliseconds.
	quickestPoll, slowestPoll = 2 * time.Millisecond, 200 * time.Millisecond
)

// lane is a replay's way to one target.
type lane struct {
	target
	batches []*batch
	// observable is set if the target's backlog can be seen.
	observable bool
	// limiter is the replay's, or else stands in for a backlog that cannot be seen, or is nil.
	limiter *rate.Limiter
	parksIn string
	// journals are the Tailrace subscriptions that the target reaches, whose routes give receipts.
	journals []string

	// deepest is the most that the target was seen to hold, which no limit can be below.
	deepest int
	// depth is what it last held, or -1 just after a send. ahead is how many it must still
	// deliver before it has delivered all that was sent, whatever producers add meanwhile.
	depth, ahead int
	// movedAt is when it last got closer to that, or was sent to.
	movedAt time.Time
}

func newLimiter(perSecond float64) *rate.Limiter {
	if perSecond == 0 {
		return nil
	}
	const burstsPerSecond = 20
	return rate.NewLimiter(rate.Limit(perSecond), 1+int(min(perSecond/burstsPerSecond, math.MaxInt32-1)))
}

func (r *replay) openLanes(ctx context.Context) error {
	byTarget, shared := map[target]*lane{}, newLimiter(r.options.Rate)
	for _, b := range r.batches {
		l := byTarget[b.target()]
		if l == nil {
			described, err := describeQueue(ctx, r.broker, b.Target)
			// A topic may have no queue of its name. If a queue is missing, sending says so.
			if err != nil && !b.FanOut && !errors.Is(err, driver.ErrQueueNotFound) && !errors.Is(err, errors.ErrUnsupported) {
				return fmt.Errorf("cannot see the backlog of %q: %w", b.Target, err)
			}
			l = &lane{target: b.target(), observable: err == nil, limiter: shared, parksIn: described.ParksIn, depth: -1}
			if !l.observable && shared == nil {
				l.limiter = newLimiter(blindRate)
			}
			byTarget[l.target], r.lanes = l, append(r.lanes, l)
		}
		b.lane, l.batches = l, append(l.batches, b)
	}
	return nil
}

func (l *lane) stop(why Obstacle) {
	for _, b := range l.batches {
		b.stopped = cmp.Or(b.stopped, why)
	}
}

// spend notes that n letters are being sent.
func (l *lane) spend(n int) {
	if l.limiter != nil {
		l.limiter.ReserveN(time.Now(), n)
	}
	l.depth, l.movedAt = -1, time.Now()
}

// look returns the target's state, and notes whether its backlog is falling.
func (r *replay) look(ctx context.Context, l *lane) (driver.Queue, error) {
	queue, err := describeQueue(ctx, r.broker, l.name)
	if err != nil {
		return queue, fmt.Errorf("cannot see the backlog of %q: %w", l.name, err)
	}
	if l.depth < 0 {
		l.ahead, l.movedAt = queue.Depth, time.Now()
	} else if queue.Depth < l.depth && l.ahead > 0 {
		l.ahead, l.movedAt = max(0, l.ahead-(l.depth-queue.Depth)), time.Now()
	}
	l.depth, l.deepest = queue.Depth, max(l.deepest, queue.Depth)
	return queue, nil
}

// ceiling is the backlog that a replay stays below. Under a length limit it leaves room for producers.
func (r *replay) ceiling(l *lane, queue *driver.Queue) int {
	ceiling := cmp.Or(r.options.MaxBacklog, defaultBacklog)
	if queue.Limit > 0 {
		ceiling = min(ceiling, queue.Limit-queue.Limit/5)
	}
	// A full queue drops its oldest message without a word, so no higher depth can be tried safely.
	if queue.LimitUnknown && r.options.MaxBacklog == 0 {
		ceiling = min(ceiling, max(1, l.deepest-l.deepest/5))
	}
	return ceiling
}

// awaitRoom returns how many letters a target may be sent now. That is 0 if the deadline
// came first, or if its backlog does not fall, which stops the lane. A zero deadline is none.
func (r *replay) awaitRoom(ctx context.Context, l *lane, deadline time.Time) (int, error) {
	for poll := quickestPoll; ; poll = min(2*poll, slowestPoll) {
		room, wait, waiting := math.MaxInt, poll, ""
		if limiter := l.limiter; limiter != nil {
			tokens := limiter.Tokens()
			if room = max(0, int(tokens)); room == 0 {
				missing := float64(limiter.Burst()) - tokens
				wait = time.Duration(min(missing/float64(limiter.Limit()), 1)*float64(time.Second)) + time.Microsecond
			}
		}
		if room > 0 && l.observable {
			queue, err := r.look(ctx, l)
			if err != nil {
				return 0, err
			}
			room = min(room, max(0, r.ceiling(l, &queue)-queue.Depth))
			waiting = fmt.Sprintf("room in %s, which holds %d", l.name, queue.Depth)
			if room == 0 && time.Since(l.movedAt) > r.options.Patience {
				l.stop(NoRoom)
				return 0, nil
			}
		}
		if room > 0 || !deadline.IsZero() && !time.Now().Before(deadline) {
			return room, ctx.Err()
		}
		if r.progress(waiting); !intake.Sleep(ctx, wait) {
			return 0, ctx.Err()
		}
	}
}
