package router

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	// switchInterval is about how often a route reads the switch that `tailrace pause` sets.
	switchInterval = 2 * time.Second
	switchTimeout  = 10 * time.Second
)

// Pause stops the named route's intake, in this process. Running handlers
// finish, and prefetched messages go back to the broker. It may precede Run.
func (r *Router) Pause(name string) error { return r.setPaused(name, true) }

// Resume undoes Pause. It does not lift an operator's pause of the whole subscription.
func (r *Router) Resume(name string) error { return r.setPaused(name, false) }

func (r *Router) setPaused(name string, paused bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	names := make([]string, len(r.routes))
	for i, route := range r.routes {
		if names[i] = route.name; route.name == name {
			route.setPause(&route.pauses.here, paused)
			return nil
		}
	}
	return fmt.Errorf("router: no route is named %q; there are %q", name, names)
}

// pauses has the two reasons for a route to be paused.
type pauses struct {
	mu               sync.Mutex
	here, everywhere bool
}

func (r *route) setPause(reason *bool, paused bool) {
	r.pauses.mu.Lock()
	defer r.pauses.mu.Unlock()
	*reason = paused
	r.valve.SetPaused(r.pauses.here || r.pauses.everywhere)
}

// switchReader keeps a route in step with its subscription's switch in the broker.
type switchReader struct {
	*route
	pauser  driver.Pauser
	failing bool
}

// obeySwitch reads the switch before it returns, so that a replica that starts during
// a pause handles nothing, and then until ctx ends. wait follows that end.
func (r *route) obeySwitch(ctx context.Context) (wait func()) {
	pauser, ok := r.broker.Driver().(driver.Pauser)
	if !ok {
		return func() {}
	}
	reader := switchReader{route: r, pauser: pauser}
	const firstTries = 3
	for range firstTries {
		if reader.read(ctx); !reader.failing {
			break
		}
	}
	var reading sync.WaitGroup
	reading.Go(func() {
		for intake.Sleep(ctx, switchInterval*3/4+rand.N(switchInterval/2)) { //nolint:gosec // Jitter is no secret.
			reader.read(ctx)
		}
	})
	return reading.Wait
}

// read leaves the route as it is on a failure.
func (s *switchReader) read(ctx context.Context) {
	asking, cancel := context.WithTimeout(ctx, switchTimeout)
	defer cancel()
	paused, err := s.pauser.Paused(asking, s.sub.Queue)
	if err == nil {
		s.setPause(&s.pauses.everywhere, paused)
	} else if !s.failing && ctx.Err() == nil && s.consumer.Load().Connected() { // A lost connection is already in the log.
		s.log.Warn("cannot tell whether an operator has paused the subscription", "error", err)
	}
	s.failing = err != nil
}
