package router

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// parallelStarts bounds how many routes declare their queues at once.
const parallelStarts = 8

// Run declares every route's queues and consumes them until ctx ends. It then
// stops intake, lets running handlers finish for up to DrainTimeout, and returns
// nil. Work that was interrupted goes back to the broker and spends no attempt.
//
// A route that cannot start fails Run before any handler has run. After that,
// routes reconnect by themselves; only closing their broker fails Run.
func (r *Router) Run(ctx context.Context) error {
	r.mu.Lock()
	routes, again := r.routes, r.started
	r.started = true
	r.mu.Unlock()
	switch {
	case again:
		return errors.New("router: Run was already called")
	case len(routes) == 0:
		return errors.New("router: there are no routes; call Handle first")
	}

	// Intake ends with ctx. Handlers keep its values, but outlive it by the drain.
	intakeCtx, stopIntake := context.WithCancelCause(ctx)
	defer stopIntake(nil)
	handlerCtx, interrupt := context.WithCancel(telemetry.WithoutSpan(context.WithoutCancel(ctx)))
	defer interrupt()

	feeds, err := startFeeds(intakeCtx, routes, stopIntake)
	if err != nil {
		return unlessShutdown(ctx, err)
	}

	// Watermill's own log lines can hold payloads, so it gets no logger.
	inner := message.NewDefaultRouter(watermill.NopLogger{})
	for i, route := range routes {
		inner.AddHandler(route.name, route.sub.Topic, feeds[i], route.outputTopic, nil, feeds[i].serve)
	}
	stopped := make(chan error, 1)
	go func() { stopped <- inner.Run(handlerCtx) }() // It returns once every feed has drained.
	<-inner.Running()
	close(r.running)

	<-intakeCtx.Done()
	deadline := time.AfterFunc(r.config.DrainTimeout, func() {
		r.config.Logger.Warn("the drain timed out; interrupting handlers", "drain_timeout", r.config.DrainTimeout)
		interrupt()
	})
	defer deadline.Stop()
	return errors.Join(<-stopped, unlessShutdown(ctx, context.Cause(intakeCtx)))
}

func unlessShutdown(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("router: %w", err)
}

func startFeeds(ctx context.Context, routes []*route, stop context.CancelCauseFunc) ([]*feed, error) {
	feeds := make([]*feed, len(routes))
	var starts errgroup.Group
	starts.SetLimit(parallelStarts)
	for i, route := range routes {
		starts.Go(func() (err error) {
			if feeds[i], err = startFeed(ctx, route, stop); err != nil {
				stop(err)
			}
			return err
		})
	}
	if starts.Wait() == nil {
		return feeds, nil
	}
	for i, started := range feeds {
		if routes[i].stopped.Store(true); started != nil {
			started.drain()
		}
	}
	return nil, context.Cause(ctx)
}
