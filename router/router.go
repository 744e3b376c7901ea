// Package router runs handlers on a broker, with bounded concurrency, durable
// retries, parking and a graceful drain.
package router

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/middleware"
)

// Config configures a Router. The zero value is valid.
type Config struct {
	// DrainTimeout is how long running handlers may take to finish at shutdown,
	// before their contexts are cancelled. The default is 25 s.
	DrainTimeout time.Duration
	// Middleware runs inside each attempt of every route, outermost first.
	Middleware []message.HandlerMiddleware
	// OnRetry is called once a message's retry is stored.
	OnRetry middleware.Hook
	// OnPark is called once a message's letter is stored.
	OnPark middleware.Hook
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Router runs routes. Add them all, then call Run once. It is safe for concurrent use.
type Router struct {
	broker  *brokers.Broker
	config  Config
	running chan struct{}

	mu      sync.Mutex
	routes  []*route
	started bool
}

// New returns a router on a broker, which stays the caller's to close.
func New(broker *brokers.Broker, config Config) (*Router, error) {
	if broker == nil {
		return nil, errors.New("router: the broker is nil")
	}
	if config.DrainTimeout < 0 {
		return nil, fmt.Errorf("router: DrainTimeout is %v; it must not be negative", config.DrainTimeout)
	}
	config.DrainTimeout = cmp.Or(config.DrainTimeout, 25*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Router{broker: broker, config: config, running: make(chan struct{})}, nil
}

// Handle adds a route. The handler's result decides the message's fate; calling
// Ack on the message settles nothing. It can publish with [middleware.Emit].
func (r *Router) Handle(route Route, handler func(*message.Message) error) error {
	var adapted message.HandlerFunc
	if handler != nil {
		adapted = func(msg *message.Message) ([]*message.Message, error) { return nil, handler(msg) }
	}
	return routeError(route, r.register(route, "", adapted))
}

// Pipe adds a route whose handler returns messages for outputTopic. They are
// published only if it succeeds, and failing to publish them fails the attempt.
func (r *Router) Pipe(route Route, outputTopic string, handler message.HandlerFunc) error {
	if outputTopic == "" {
		return routeError(route, errors.New("the output topic is empty"))
	}
	return routeError(route, r.register(route, outputTopic, handler))
}

func routeError(route Route, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("route for topic %q: %w", route.Topic, err)
}

func (r *Router) register(spec Route, outputTopic string, handler message.HandlerFunc) error {
	if handler == nil {
		return errors.New("the handler is nil")
	}
	added, err := r.newRoute(spec, handler)
	if err != nil {
		return err
	}
	added.outputTopic = outputTopic

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started {
		return errors.New("the router has already started")
	}
	for _, other := range r.routes {
		if other.broker == added.broker {
			if err := driver.Collision(&added.sub, &other.sub); err != nil {
				return err
			}
		}
	}
	taken := func(name string) bool {
		return slices.ContainsFunc(r.routes, func(other *route) bool { return other.name == name })
	}
	if taken(added.name) {
		return fmt.Errorf("another route has the Name %q", added.name)
	}
	// The same queue name may be in use on another broker, as during a migration.
	for n := 1; added.name == "" || taken(added.name); n++ {
		if added.name = added.sub.Queue; n > 1 {
			added.name = fmt.Sprintf("%s#%d", added.sub.Queue, n)
		}
	}
	r.routes = append(r.routes, added)
	return nil
}

// Running is closed once every route is consuming. If Run fails, it stays open.
func (r *Router) Running() <-chan struct{} { return r.running }
