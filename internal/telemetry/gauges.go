package telemetry

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	// depthMaxAge keeps several readers, or frequent scrapes, from each asking the broker.
	depthMaxAge  = 5 * time.Second
	depthTimeout = 2 * time.Second
)

// Gauges are the readings of a running route.
type Gauges struct {
	// RouteStates and GuardStates list every state, so that those not in force read zero.
	RouteStates, GuardStates []string
	State                    func() (route, guard string)
	Depth                    func(context.Context) (driver.Stats, error)
}

// Observe reports the gauges until stop. They are read only when a meter provider collects.
func (s *Subscription) Observe(gauges Gauges) (stop func()) {
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		return instrument(s.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description)))
	}
	route := gauge("tailrace.route.state", "{route}", "1 for the state that the route is in.")
	guard := gauge("tailrace.guard.state", "{route}", "1 for the state that the route's outage guard is in.")
	depth := gauge("tailrace.queue.depth", "{message}", "Messages in the broker that are ready, waiting for a retry, or parked.")
	cache := depthCache{read: gauges.Depth}

	registration, err := s.meter.RegisterCallback(func(ctx context.Context, observer metric.Observer) error {
		oneOf := func(gauge metric.Int64Observable, states []string, current string) {
			for _, state := range states {
				var value int64
				if state == current {
					value = 1
				}
				observer.ObserveInt64(gauge, value, s.labels(keyState.String(state)))
			}
		}
		routeState, guardState := gauges.State()
		oneOf(route, gauges.RouteStates, routeState)
		oneOf(guard, gauges.GuardStates, guardState)
		if stats, known := cache.get(ctx); known {
			for state, count := range map[string]int{"ready": stats.Ready, "waiting": stats.Waiting, "parked": stats.Parked} {
				observer.ObserveInt64(depth, int64(count), s.labels(keyState.String(state)))
			}
		}
		return nil
	}, route, guard, depth)
	if err != nil {
		otel.Handle(err)
		return func() {}
	}
	return func() { _ = registration.Unregister() } // It fails only for a provider that is shut down.
}

// depthCache reports an unreadable depth as unknown, never as zero.
type depthCache struct {
	read func(context.Context) (driver.Stats, error)

	mu      sync.Mutex
	askedAt time.Time
	stats   driver.Stats
	known   bool
}

func (c *depthCache) get(ctx context.Context) (driver.Stats, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.askedAt) > depthMaxAge {
		ctx, cancel := context.WithTimeout(ctx, depthTimeout)
		defer cancel()
		stats, err := c.read(ctx)
		c.askedAt, c.stats, c.known = time.Now(), stats, err == nil
	}
	return c.stats, c.known
}
