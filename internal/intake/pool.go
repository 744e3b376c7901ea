package intake

import (
	"sync"
	"time"
)

// maxIdleRunners bounds what a pool keeps of a burst.
const maxIdleRunners = 2048

// pool handles deliveries on goroutines that last, and so keep their grown stacks.
// They take turns to lead: the leader waits for a delivery, passes the lead on and
// handles what it got. A quick handler takes the lead back before anyone else wakes,
// so most deliveries change no goroutine. The window bounds their number.
type pool struct {
	next   func() *Delivery
	handle func(*Delivery) (done bool)
	ended  chan struct{}

	mu sync.Mutex
	// Unless one leads, one is waking to do so.
	led, waking, closed bool
	idle                []*Runner
}

// Serve handles and settles each delivery that next gives, and returns when that is
// nil, with handlers still running. It makes one call to next at a time.
func Serve(next func() *Delivery, handle func(*Delivery) (done bool)) {
	p := &pool{next: next, handle: handle, ended: make(chan struct{}), waking: true}
	go p.run(nil)
	<-p.ended
}

// Runner is the goroutine that handles a delivery under [Serve]. It can be
// replaced, so an attempt needs no goroutine of its own to be abandoned.
type Runner struct {
	pool *pool
	wake chan struct{}

	mu      sync.Mutex
	watched Lingerer
	// alarm is left to ring when an attempt ends, as most end long before it.
	alarm *time.Timer
	armed bool
}

// Lingerer is an attempt that costs nothing to time unless it is told that it lingers.
type Lingerer interface{ Linger() }

// run starts with a delivery that another runner has left, or else as the one who is waking.
func (p *pool) run(inherited *Delivery) {
	r := &Runner{pool: p, wake: make(chan struct{}, 1)}
	if inherited != nil {
		r.handle(inherited)
	}
	for woken := inherited == nil; p.lead(r, woken); woken = false {
		delivery := p.next()
		if delivery == nil {
			p.close()
			return
		}
		p.passLead()
		r.handle(delivery)
	}
}

// lead waits for the lead, and reports false if the runner is no longer needed.
func (p *pool) lead(r *Runner, woken bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; ; woken = true {
		p.waking = p.waking && !woken
		switch {
		case p.closed || p.led && len(p.idle) >= maxIdleRunners:
			return false
		case !p.led:
			p.led = true
			return true
		}
		p.idle = append(p.idle, r)
		p.mu.Unlock()
		<-r.wake
		p.mu.Lock()
	}
}

func (p *pool) passLead() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.led = false; p.waking {
		return
	}
	p.waking = true
	if last := len(p.idle) - 1; last >= 0 {
		p.idle[last].wake <- struct{}{}
		p.idle = p.idle[:last]
	} else {
		go p.run(nil)
	}
}

func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, r := range p.idle {
		close(r.wake)
	}
	close(p.ended)
}

func (r *Runner) handle(delivery *Delivery) {
	done := false
	defer func() {
		_ = recover() // As on Watermill's router, a panic around the handler gives the message back.
		if r.watched == nil {
			delivery.Settle(done)
		}
	}()
	delivery.Runner = r
	done = r.pool.handle(delivery)
}

// Replace handles the delivery again, on another runner. This one must end by
// runtime.Goexit with its attempt still watched, which keeps it from settling.
func (r *Runner) Replace(delivery *Delivery) { go r.pool.run(delivery) }

// Watch tells an attempt that it lingers, within patience, unless Watch is first
// called with nil. Every call has the same patience.
func (r *Runner) Watch(attempt Lingerer, patience time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.watched = attempt; attempt == nil || r.armed {
		return
	}
	if r.armed = true; r.alarm == nil {
		r.alarm = time.AfterFunc(patience, r.ring)
	} else {
		r.alarm.Reset(patience)
	}
}

func (r *Runner) ring() {
	r.mu.Lock()
	attempt := r.watched
	r.armed = false
	r.mu.Unlock()
	if attempt != nil {
		attempt.Linger()
	}
}
