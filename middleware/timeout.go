package middleware

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	// abandonAfter is how long a handler has to notice that its context has ended.
	abandonAfter = time.Second
	// unwatchedTime is how long an attempt may run before anything waits for its context to end.
	unwatchedTime = 250 * time.Millisecond
)

// Timeout ends the handler's context after limit. A handler that has not
// returned a second later is abandoned: the attempt fails, and its goroutine is
// left to finish by itself. Timeout recovers panics, as [Recover] does, and
// belongs inside Retry.
func Timeout(limit time.Duration) message.HandlerMiddleware {
	return func(h message.HandlerFunc) message.HandlerFunc {
		h = Recover(h)
		return func(msg *message.Message) ([]*message.Message, error) {
			waiter := &waiter{}
			waiter.ended.Add(1)
			bound := newBound(msg, limit, waiter)
			alarm := time.AfterFunc(min(limit, unwatchedTime), bound.Linger)
			defer alarm.Stop()
			go func() {
				if outputs, err := bound.run(h, msg); !bound.abandoned {
					waiter.outputs, waiter.err = outputs, err
					waiter.ended.Done()
				}
			}()
			waiter.ended.Wait()
			return waiter.outputs, waiter.err
		}
	}
}

// waiter stands by for a handler that runs on another goroutine.
type waiter struct {
	ended   sync.WaitGroup
	outputs []*message.Message
	err     error
}

func (w *waiter) abandon(_ context.Context, err error) {
	w.err = err
	w.ended.Done()
}

// timeAttempt is Timeout for Stack, where it also frees the worker while outputs,
// a retry or a letter wait for their confirm. Under a route the handler runs on the
// goroutine that it was called on, and it is the journey that moves if it is abandoned.
func timeAttempt(limit time.Duration, h message.HandlerFunc) message.HandlerFunc {
	apart, inline := Timeout(limit)(h), Recover(h)
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		j := msg.Context().Value(attemptKey{}).(*attemptContext).journey
		delivery := j.delivery
		switch {
		case delivery == nil:
			return apart(msg)
		case delivery.Runner == nil:
			outputs, err = apart(msg)
		default:
			runner, bound := delivery.Runner, newBound(msg, limit, j)
			runner.Watch(bound, min(limit, unwatchedTime))
			if outputs, err = bound.run(inline, msg); bound.abandoned {
				runtime.Goexit()
			}
			runner.Watch(nil, 0)
		}
		delivery.FreeWorker()
		return outputs, err
	}
}

// abandoner goes on without a handler that will not return.
type abandoner interface {
	abandon(attempt context.Context, err error)
}

// bound is an attempt's context. Most handlers return without having waited on it,
// so the timer and the link to its parent are made only when they are needed.
type bound struct {
	parent    context.Context //nolint:containedctx // It is a context.
	deadline  time.Time
	abandoner abandoner
	// decided is set by the first of the handler's return and its abandonment.
	decided atomic.Bool
	// abandoned belongs to the handler's goroutine.
	abandoned bool

	timed  atomic.Pointer[timed]
	mu     sync.Mutex
	ended  bool
	unlink func() bool
}

type timed struct {
	context.Context //nolint:containedctx // It is a context.
	cancel          context.CancelFunc
}

func newBound(msg *message.Message, limit time.Duration, abandoner abandoner) *bound {
	b := &bound{parent: msg.Context(), deadline: time.Now().Add(limit), abandoner: abandoner}
	msg.SetContext(b)
	return b
}

func (b *bound) Done() <-chan struct{} { return b.start().Done() }
func (b *bound) Err() error            { return b.start().Err() }

func (b *bound) Deadline() (time.Time, bool) {
	if outer, bounded := b.parent.Deadline(); bounded && outer.Before(b.deadline) {
		return outer, true
	}
	return b.deadline, true
}

func (b *bound) Value(key any) any {
	if started := b.timed.Load(); started != nil { // That lets contexts derive from it without a goroutine.
		return started.Value(key)
	}
	return b.parent.Value(key)
}

func (b *bound) start() *timed {
	if started := b.timed.Load(); started != nil {
		return started
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.timed.Load() == nil {
		t := &timed{}
		if b.ended { // Its end came first, whatever has passed since.
			t.Context, t.cancel = context.WithCancel(context.WithoutCancel(b.parent))
			t.cancel()
		} else {
			t.Context, t.cancel = context.WithDeadline(b.parent, b.deadline)
		}
		b.timed.Store(t)
	}
	return b.timed.Load()
}

// Linger has the handler abandoned if it outlasts its context.
func (b *bound) Linger() {
	ctx := b.start()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return
	}
	b.unlink = context.AfterFunc(ctx, func() {
		time.AfterFunc(abandonAfter, func() {
			b.abandon(fmt.Errorf("the handler ignored its context and was abandoned: %w", ctx.Err()))
		})
	})
}

func (b *bound) abandon(err error) {
	if b.decided.CompareAndSwap(false, true) {
		b.abandoner.abandon(b, err)
	}
}

func (b *bound) end() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended = true; b.unlink != nil {
		b.unlink()
	}
	if started := b.timed.Load(); started != nil {
		started.cancel()
	}
}

// run calls a handler that does not panic. Its result counts unless b.abandoned is then set.
func (b *bound) run(h message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	returned := false
	defer func() {
		if b.end(); !returned {
			b.abandon(newPanicError("the handler called runtime.Goexit"))
		}
	}()
	outputs, err := h(msg)
	if returned, b.abandoned = true, b.decided.Swap(true); b.abandoned {
		return nil, nil // The message is someone else's by now.
	}
	msg.SetContext(b.parent)
	for _, output := range outputs {
		if output != nil && output != msg {
			outliveAttempt(output)
		}
	}
	return outputs, err
}

// outliveAttempt keeps an output publishable after the attempt's context, which
// handlers commonly pass on, has ended.
func outliveAttempt(output *message.Message) {
	if ctx := output.Context(); ctx.Done() != nil {
		output.SetContext(context.WithoutCancel(ctx))
	}
}
