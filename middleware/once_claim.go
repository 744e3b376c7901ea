package middleware

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const (
	// claimLease is how long the claim of a process that has died holds up its message.
	claimLease = 15 * time.Second
	renewEvery = claimLease / 5
	// claimedWait is the time between looks at an id that another delivery has.
	claimedWait = time.Second
	// storeTimeout bounds the tries at ending a claim.
	storeTimeout = 10 * time.Second
)

// errClaimed has Retry put the message off, with no attempt spent.
var errClaimed = errors.New("another delivery of the message is being handled")

// isClaimed is safe for any error of a handler's, such as a nil pointer whose Unwrap panics.
func isClaimed(err error) (claimed bool) {
	defer func() { _ = recover() }() // Classifying it reports the panic.
	return errors.Is(err, errClaimed)
}

// claim is an id that one run has, and renews.
type claim struct {
	*OnceConfig
	onceKey
	holder string
	// values outlives the attempt, as its outputs and its mark do.
	values context.Context //nolint:containedctx // It lives as long as one run.

	// mu keeps a renewal from landing after the release.
	mu      sync.Mutex
	renewal *time.Timer
	ended   bool
}

// claim waits for an id that another delivery has, unless Retry can do that without a worker.
func (c *OnceConfig) claim(ctx context.Context, run *onceRun, underRetry bool) (handled bool, err error) {
	held := &claim{OnceConfig: c, onceKey: run.key, holder: rand.Text(), values: context.WithoutCancel(ctx)}
	for {
		claimed, handled, err := c.Store.Claim(ctx, held.subscription, held.id, held.holder, claimLease)
		switch {
		case err != nil || handled:
			return handled, err
		case claimed:
			held.mu.Lock()
			defer held.mu.Unlock()
			held.renewal, run.conclude = time.AfterFunc(renewEvery, held.renew), held.conclude
			return false, nil
		case underRetry || !intake.Sleep(ctx, claimedWait/10):
			return false, errClaimed
		}
	}
}

func (c *claim) renew() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	c.renewal.Reset(renewEvery)
	ctx, cancel := context.WithTimeout(c.values, renewEvery)
	defer cancel()
	if _, _, err := c.Store.Claim(ctx, c.subscription, c.id, c.holder, claimLease); err != nil {
		c.warn("cannot renew the claim on a message, so a duplicate of it may run", err)
	}
}

// conclude never fails the attempt, which would be certain to run the handler again.
func (c *claim) conclude(handled bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	c.renewal.Stop()
	ctx, cancel := context.WithTimeout(c.values, storeTimeout)
	defer cancel()
	if !handled {
		_ = c.Store.Release(ctx, c.subscription, c.id, c.holder) // Otherwise it expires.
		return nil
	}
	for schedule := intake.NewBackOff(); ; {
		err := c.Store.Mark(ctx, c.subscription, c.id, c.Retention)
		if err == nil {
			return nil
		}
		if !intake.Sleep(ctx, schedule.NextBackOff()) {
			c.warn("cannot mark a message as handled, so a duplicate of it would run", err)
			return nil
		}
	}
}

func (c *claim) warn(problem string, err error) {
	c.Logger.WarnContext(c.values, problem, "subscription", c.subscription, "message_id", c.id, "error", safetext.WithoutPasswords(err.Error()))
}
