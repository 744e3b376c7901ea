// Package flow decides how fast a route takes messages: paused, at its rate
// limit, or at the pace of its outage guard.
package flow

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// Valve sits between a route's consumer and its handlers. Next is for one
// goroutine; everything else is safe for concurrent use.
type Valve struct {
	rateLimit float64
	log       *slog.Logger

	mu     sync.Mutex
	paused bool
	guard  guard
	// interrupt wakes Next, which then takes up the new setting.
	interrupt context.CancelFunc

	// These belong to Next.
	setting setting
	limiter *rate.Limiter
	// held is a delivery whose wait for its turn was interrupted.
	held      *intake.Delivery
	lastProbe time.Time
}

// setting lasts until its context ends.
type setting struct {
	ctx     context.Context //nolint:containedctx // It is the setting's lifetime.
	paused  bool
	probing bool
}

// New takes a rate limit in messages a second, or zero for none.
func New(rateLimit float64, guardConfig GuardConfig, log *slog.Logger) *Valve {
	if rateLimit == 0 {
		rateLimit = math.Inf(1)
	}
	return &Valve{rateLimit: rateLimit, log: log, guard: guard{GuardConfig: guardConfig, state: Watching}, interrupt: func() {}}
}

// SetPaused stops or resumes intake.
func (v *Valve) SetPaused(paused bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.paused == paused {
		return
	}
	v.paused = paused
	v.interrupt()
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
	v.mu.Lock()
	defer v.mu.Unlock()
	state, step := v.guard.state, v.guard.step
	v.guard.observe(time.Now(), func() string { return identity(&delivery.Message) }, attempt, class)
	if v.guard.state != state || v.guard.step != step {
		v.interrupt()
	}
	switch v.guard.state {
	case state:
	case Probing:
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

// Next waits for a delivery whose turn has come. It fails only when ctx ends, or the broker is closed.
func (v *Valve) Next(ctx context.Context, consumer *intake.Consumer) (*intake.Delivery, error) {
	for ctx.Err() == nil {
		if v.setting.ctx == nil || v.setting.ctx.Err() != nil {
			v.adjust(ctx, consumer)
		}
		current := v.setting.ctx
		if v.setting.paused {
			<-current.Done()
			continue
		}
		if v.held == nil {
			var err error
			if v.held, err = consumer.Next(current); err != nil && current.Err() == nil {
				return nil, err
			} else if err != nil {
				continue
			}
		}
		if delivery := v.held; v.awaitTurn(current, delivery) {
			if v.held = nil; !delivery.Interrupted() {
				return delivery, nil
			}
			delivery.Settle(false)
		}
	}
	v.giveBack()
	return nil, ctx.Err()
}

func (v *Valve) giveBack() {
	if v.held != nil {
		v.held.Settle(false)
		v.held = nil
	}
}

// adjust takes up the current setting.
func (v *Valve) adjust(ctx context.Context, consumer *intake.Consumer) {
	v.mu.Lock()
	next := setting{paused: v.paused, probing: v.guard.state == Probing}
	next.ctx, v.interrupt = context.WithCancel(ctx)
	perSecond := v.rateLimit
	if v.guard.state == Recovering {
		perSecond = min(perSecond, v.guard.rampRate())
	}
	v.mu.Unlock()

	if next.probing && !v.setting.probing {
		v.lastProbe = time.Now()
	}
	v.setting = next
	v.setRate(perSecond)
	switch {
	case next.paused:
		consumer.Limit(0)
		v.giveBack()
	case next.probing: // The backlog waits in the broker, where no consumer timeout runs.
		consumer.Limit(1)
	default:
		consumer.Limit(intake.Unlimited)
	}
}

func (v *Valve) setRate(perSecond float64) {
	// A burst of 20 ms makes up for timers that wake late.
	const burstsPerSecond = 50
	switch {
	case math.IsInf(perSecond, 1):
		v.limiter = nil
	case v.limiter == nil || v.limiter.Limit() != rate.Limit(perSecond):
		v.limiter = rate.NewLimiter(rate.Limit(perSecond), 1+int(min(perSecond/burstsPerSecond, math.MaxInt32-1)))
	}
}

// awaitTurn reports whether the turn came before the setting changed.
func (v *Valve) awaitTurn(ctx context.Context, delivery *intake.Delivery) bool {
	if v.setting.probing {
		// A probe spends an attempt, so new messages make the best ones. Retries go
		// back to wait, which also uncovers them; they serve only when none comes.
		isRetry := deadletter.Resume(delivery.Message, delivery.Subscription().Queue).Attempts > 0
		if after := v.guard.After; isRetry && time.Since(v.lastProbe) < after {
			delivery.Postpone = after/2 + rand.N(after/2+1) //nolint:gosec // Jitter is no secret.
			return true
		}
		if !intake.Sleep(ctx, time.Until(v.lastProbe.Add(v.guard.ProbeInterval))) {
			return false
		}
		v.lastProbe = time.Now()
	}
	if v.limiter == nil {
		return true
	}
	// Not Wait, which refuses at once when the turn lies past a deadline of ctx.
	turn := v.limiter.Reserve()
	if delay := turn.Delay(); delay > 0 && !intake.Sleep(ctx, delay) {
		turn.Cancel()
		return false
	}
	return true
}
