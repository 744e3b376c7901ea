// Package flow decides how fast a route takes messages: paused, at its rate
// limit, or at the pace of its outage guard.
package flow

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// Valve sits between a route's consumer and its handlers. Calls to Next must not
// overlap; everything else is safe for concurrent use.
type Valve struct {
	rateLimit float64
	log       *slog.Logger

	// open is set while nothing holds the route back, and calm while a success would
	// tell the guard nothing. They spare most deliveries the mutex and the clock.
	open, calm atomic.Bool

	mu        sync.Mutex
	paused    bool
	guard     guard
	lastProbe time.Time
	// limiter is nil at full speed.
	limiter *rate.Limiter
	// setting ends when any of the above changes, which wakes whoever waits for a turn.
	setting   context.Context //nolint:containedctx // It is the setting's lifetime.
	interrupt context.CancelFunc

	// These belong to Next. current ends with the setting, or at shutdown.
	current context.Context //nolint:containedctx // See above.
	// held is a delivery whose wait for its turn was interrupted.
	held *intake.Delivery
}

// New takes a rate limit in messages a second, or zero for none.
func New(rateLimit float64, guardConfig GuardConfig, log *slog.Logger) *Valve {
	v := &Valve{rateLimit: cmp.Or(rateLimit, math.Inf(1)), log: log, guard: guard{GuardConfig: guardConfig, state: Watching}, interrupt: func() {}}
	v.changeSetting()
	return v
}

// changeSetting needs the mutex.
func (v *Valve) changeSetting() {
	v.interrupt()
	v.setting, v.interrupt = context.WithCancel(context.Background())
	perSecond := v.rateLimit
	if v.guard.state == Recovering {
		perSecond = min(perSecond, v.guard.rampRate())
	}
	// A burst of 20 ms makes up for timers that wake late.
	const burstsPerSecond = 50
	switch {
	case math.IsInf(perSecond, 1):
		v.limiter = nil
	case v.limiter == nil || v.limiter.Limit() != rate.Limit(perSecond):
		v.limiter = rate.NewLimiter(rate.Limit(perSecond), 1+int(min(perSecond/burstsPerSecond, math.MaxInt32-1)))
	}
	v.open.Store(!v.paused && v.guard.state == Watching && v.limiter == nil)
}

// SetPaused stops or resumes intake.
func (v *Valve) SetPaused(paused bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.paused == paused {
		return
	}
	v.paused = paused
	v.changeSetting()
	if paused {
		v.log.Info("paused")
	} else {
		v.log.Info("resumed")
	}
}

// State reports what holds the route back.
func (v *Valve) State() (paused bool, guard GuardState) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.paused, v.guard.state
}

// Observe takes an attempt's result. The class of a success is empty.
func (v *Valve) Observe(delivery *intake.Delivery, attempt int, class deadletter.Class) {
	if class == deadletter.ClassPermanent || class == "" && v.calm.Load() {
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	state, step := v.guard.state, v.guard.step
	v.guard.observe(time.Now(), func() string { return identity(&delivery.Message) }, attempt, class)
	v.calm.Store(v.guard.state == Watching && v.guard.failing == nil)
	if v.guard.state != state || v.guard.step != step {
		v.changeSetting()
	}
	switch v.guard.state {
	case state:
	case Probing:
		v.lastProbe = time.Now()
		v.log.Warn("every message is failing; slowing to probes until one succeeds", "probe_interval", v.guard.ProbeInterval)
	case Recovering:
		v.log.Info("a probe succeeded; resuming gradually")
	case Watching:
		v.log.Info("recovered; back at full speed")
	}
}

// identity is the same for each attempt of a message.
func identity(message *deadletter.Envelope) string {
	if id := message.MessageID(); id != "" {
		return id
	}
	return (&deadletter.Envelope{Payload: message.Payload}).Fingerprint()
}

// Next waits for a delivery whose turn has come, and gives it a worker. It fails
// only when ctx ends, or the broker is closed. prepare sees each delivery first, in
// order; one that it says must wait is returned at once, and calls Pace later.
func (v *Valve) Next(ctx context.Context, consumer *intake.Consumer, prepare func(*intake.Delivery) (waits bool)) (*intake.Delivery, error) {
	for ctx.Err() == nil {
		if v.current == nil || v.current.Err() != nil {
			v.adjust(ctx, consumer)
		}
		if v.isPaused() {
			<-v.current.Done()
			continue
		}
		if v.held == nil {
			delivery, err := consumer.Next(v.current)
			switch {
			case err != nil && v.current.Err() == nil:
				return nil, err
			case err != nil:
				continue
			case prepare(delivery):
				return delivery, nil
			}
			v.held = delivery
		}
		if delivery := v.held; v.awaitFirstTurn(delivery) && delivery.TakeWorker(v.current) {
			if v.held = nil; !delivery.Interrupted() {
				return delivery, nil
			}
			delivery.Settle(false)
		}
	}
	v.giveBack()
	return nil, ctx.Err()
}

func (v *Valve) isPaused() bool {
	if v.open.Load() {
		return false
	}
	paused, _ := v.State()
	return paused
}

func (v *Valve) giveBack() {
	if v.held != nil {
		v.held.Settle(false)
		v.held = nil
	}
}

// during returns a context that ends with ctx, or with the present setting.
func (v *Valve) during(ctx context.Context) (context.Context, context.CancelFunc) {
	v.mu.Lock()
	defer v.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(v.setting, cancel)
	return ctx, func() {
		unlink()
		cancel()
	}
}

// adjust takes up the present setting.
func (v *Valve) adjust(ctx context.Context, consumer *intake.Consumer) {
	v.current, _ = v.during(ctx) // It is replaced only once it has ended.
	switch paused, guard := v.State(); {
	case paused:
		consumer.Limit(0)
		if v.held != nil && !v.held.InPlace() {
			v.giveBack()
		}
	case guard == Probing: // The backlog waits in the broker, where no consumer timeout runs.
		consumer.Limit(1)
	default:
		consumer.Limit(intake.Unlimited)
	}
}

func (v *Valve) awaitFirstTurn(delivery *intake.Delivery) bool {
	if v.open.Load() {
		return true
	}
	v.mu.Lock()
	probing, sinceProbe, after := v.guard.state == Probing, time.Since(v.lastProbe), v.guard.After
	v.mu.Unlock()
	// A probe spends an attempt, so new messages make the best ones. Retries go
	// back to wait, which also uncovers them; they serve only when none comes.
	if probing && sinceProbe < after && !delivery.InPlace() && deadletter.Resume(delivery.Message, delivery.Subscription().Queue).Attempts > 0 {
		delivery.Postpone = after/2 + rand.N(after/2+1) //nolint:gosec // Jitter is no secret.
		return true
	}
	return v.awaitTurn(v.current, 0)
}

// Pace is that of [intake.Supervisor].
func (v *Valve) Pace(ctx context.Context, attemptsSpent int) bool {
	for ctx.Err() == nil {
		if v.open.Load() {
			return true
		}
		current, cancel := v.during(ctx)
		came := v.awaitTurn(current, attemptsSpent)
		if cancel(); came {
			return true
		}
	}
	return false
}

// awaitTurn reports whether the turn came before ctx ended, which it must with the setting.
func (v *Valve) awaitTurn(ctx context.Context, attemptsSpent int) bool {
	wait, limiter := v.claimTurn(attemptsSpent)
	for ; wait > 0; wait, limiter = v.claimTurn(attemptsSpent) {
		if !intake.Sleep(ctx, wait) {
			return false
		}
	}
	if limiter == nil {
		return true
	}
	// Not Wait, which refuses at once when the turn lies past a deadline of ctx.
	turn := limiter.Reserve()
	if delay := turn.Delay(); delay > 0 && !intake.Sleep(ctx, delay) {
		turn.Cancel()
		return false
	}
	return true
}

// claimTurn returns how long to wait before asking again, or else the limiter to pass.
func (v *Valve) claimTurn(attemptsSpent int) (wait time.Duration, limiter *rate.Limiter) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.paused {
		return time.Hour, nil
	}
	if v.guard.state != Probing {
		return 0, v.limiter
	}
	interval := v.guard.ProbeInterval
	if attemptsSpent > 0 { // Of the retries that wait in place, the one that can best spare an attempt comes first.
		interval = max(interval, v.guard.After)
		interval += interval * time.Duration(min(attemptsSpent, 10)) / 100
	}
	if wait = time.Until(v.lastProbe.Add(interval)); wait <= 0 {
		v.lastProbe = time.Now()
	}
	return wait, v.limiter
}
