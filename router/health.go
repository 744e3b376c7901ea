package router

import (
	"encoding/json"
	"net/http"
	"slices"

	"github.com/tailrace-go/tailrace/internal/flow"
)

// State is what a route is doing.
type State string

// The states. Where several apply, the first one here is reported.
const (
	Stopped      State = "stopped"      // shutdown has begun
	Starting     State = "starting"     // Run has not yet got this far
	CannotPark   State = "cannot_park"  // it holds messages whose letter or retry the broker does not store
	Paused       State = "paused"       // by Pause, or by an operator
	Reconnecting State = "reconnecting" // it has lost its broker or its queue
	Stalled      State = "stalled"      // messages that wait in place fill its window
	Consuming    State = "consuming"
)

// GuardState is what a route's outage guard is doing.
type GuardState string

// The guard's states.
const (
	GuardWatching   = GuardState(flow.Watching)   // full speed
	GuardProbing    = GuardState(flow.Probing)    // a dependency seems to be down
	GuardRecovering = GuardState(flow.Recovering) // speeding up again
)

// Health is a router's state.
type Health struct {
	// OK is set if every route is consuming, paused or stalled. Failing handlers do not
	// clear it, as restarting the service would not help.
	OK     bool          `json:"ok"`
	Routes []RouteHealth `json:"routes"`
}

// RouteHealth is a route's state.
type RouteHealth struct {
	Name  string     `json:"name"`
	State State      `json:"state"`
	Guard GuardState `json:"guard"`
	// Holding counts the messages behind CannotPark.
	Holding int `json:"holding"`
}

// Health returns the routes' states, without asking the broker.
func (r *Router) Health() Health {
	r.mu.Lock()
	defer r.mu.Unlock()
	health := Health{OK: len(r.routes) > 0, Routes: make([]RouteHealth, len(r.routes))}
	for i, route := range r.routes {
		health.Routes[i] = route.health()
		health.OK = health.OK && slices.Contains([]State{Consuming, Paused, Stalled}, health.Routes[i].State)
	}
	return health
}

func (r *route) health() RouteHealth {
	paused, guard := r.valve.State()
	health := RouteHealth{Name: r.name, State: Consuming, Guard: GuardState(guard)}
	consumer := r.consumer.Load()
	if consumer != nil {
		health.Holding = consumer.Holding()
	}
	switch {
	case r.stopped.Load():
		health.State = Stopped
	case consumer == nil:
		health.State = Starting
	case health.Holding > 0:
		health.State = CannotPark
	case paused:
		health.State = Paused
	case !consumer.Connected():
		health.State = Reconnecting
	case consumer.Stalled():
		health.State = Stalled
	}
	return health
}

// HealthHandler serves Health as JSON, with status 200 if it is OK and 503 if not.
func (r *Router) HealthHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		health := r.Health()
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		if !health.OK {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_ = json.NewEncoder(w).Encode(health) // It fails only if the prober has gone.
	})
}
