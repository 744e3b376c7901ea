package rig

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// Call is one run of a handler.
type Call struct {
	ID       string
	At       time.Time
	Attempt  middleware.Attempt
	Metadata message.Metadata
	Envelope deadletter.Envelope
}

// Record is what a service has done so far.
type Record struct {
	Calls []Call
	// Handled has the id of each call that succeeded.
	Handled []string
	Retried []deadletter.Letter
	Parked  []deadletter.Letter
	Log     string
}

// Attempts returns the attempt numbers of one message's calls.
func (r Record) Attempts(id string) (numbers []int) {
	for _, call := range r.Calls {
		if call.ID == id {
			numbers = append(numbers, call.Attempt.Number)
		}
	}
	return numbers
}

// HandledIDs returns Handled in sorted order.
func (r Record) HandledIDs() []string { return slices.Sorted(slices.Values(r.Handled)) }

// Service is a router that records everything. It stops when its test ends.
type Service struct {
	Router *router.Router

	tb      testing.TB
	cancel  context.CancelFunc
	stopped chan struct{}
	err     error

	mu      sync.Mutex
	record  Record
	log     strings.Builder
	changed chan struct{}
}

// Succeed is a handler that always does.
func Succeed(*message.Message) error { return nil }

// Fail returns a handler that always returns err.
func Fail(err error) func(*message.Message) error { return func(*message.Message) error { return err } }

// Start runs one route.
func Start(tb testing.TB, broker *brokers.Broker, route router.Route, handler func(*message.Message) error) *Service {
	tb.Helper()
	s := New(tb, broker, router.Config{})
	Must(tb, s.Router.Handle(route, handler))
	Must(tb, s.Run())
	return s
}

// New returns a service without routes. It sets the config's hooks and logger.
func New(tb testing.TB, broker *brokers.Broker, config router.Config) *Service {
	tb.Helper()
	s := &Service{tb: tb, changed: make(chan struct{}), stopped: make(chan struct{})}
	config.Logger = slog.New(slog.NewTextHandler(s, nil))
	config.Middleware = append([]message.HandlerMiddleware{s.recordCalls}, config.Middleware...)
	config.OnRetry = func(_ context.Context, letter deadletter.Letter, _ error) {
		s.update(func(r *Record) { r.Retried = append(r.Retried, letter) })
	}
	config.OnPark = func(_ context.Context, letter deadletter.Letter, _ error) {
		s.update(func(r *Record) { r.Parked = append(r.Parked, letter) })
	}
	var err error
	s.Router, err = router.New(broker, config)
	Must(tb, err)
	return s
}

// Run returns once the routes are consuming, or with the reason why they are not.
func (s *Service) Run() error {
	ctx, cancel := context.WithCancel(context.Background())
	s.cancel = cancel
	go func() {
		defer close(s.stopped)
		s.err = s.Router.Run(ctx)
	}()
	s.tb.Cleanup(func() {
		cancel()
		Receive(s.tb, "the router to stop", s.stopped)
		if s.tb.Failed() {
			log := s.Record().Log
			s.tb.Logf("the end of the service's log:\n%s", log[max(0, len(log)-3000):])
		}
	})
	select {
	case <-s.Router.Running():
		return nil
	case <-s.stopped:
		return s.err
	}
}

// BeginShutdown is what a SIGTERM does.
func (s *Service) BeginShutdown() { s.cancel() }

// Wait returns the result of the router's Run.
func (s *Service) Wait() error {
	s.tb.Helper()
	Receive(s.tb, "the router to stop", s.stopped)
	return s.err
}

// Stop shuts down cleanly, and returns the final record.
func (s *Service) Stop() Record {
	s.tb.Helper()
	s.cancel()
	Must(s.tb, s.Wait())
	return s.Record()
}

func (s *Service) recordCalls(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		call := Call{ID: msg.UUID, At: time.Now(), Attempt: middleware.AttemptFrom(msg.Context()), Metadata: msg.Copy().Metadata}
		call.Envelope, _ = brokers.EnvelopeFrom(msg.Context())
		s.update(func(r *Record) { r.Calls = append(r.Calls, call) })
		outputs, err := h(msg)
		if err == nil {
			s.update(func(r *Record) { r.Handled = append(r.Handled, call.ID) })
		}
		return outputs, err
	}
}

// Write takes the router's log.
func (s *Service) Write(line []byte) (int, error) {
	s.update(func(r *Record) {
		s.log.Write(line)
		r.Log = s.log.String()
	})
	return len(line), nil
}

func (s *Service) update(change func(*Record)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.record)
	close(s.changed)
	s.changed = make(chan struct{})
}

// Record returns what has happened so far.
func (s *Service) Record() Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record
}

// Await waits until the record meets a condition.
func (s *Service) Await(what string, reached func(Record) bool) Record {
	s.tb.Helper()
	return s.AwaitFor(Patience, what, reached)
}

// AwaitFor is Await for a story that is longer than Patience, on a fake clock.
func (s *Service) AwaitFor(patience time.Duration, what string, reached func(Record) bool) Record {
	s.tb.Helper()
	deadline := time.After(patience)
	for {
		s.mu.Lock()
		record, changed := s.record, s.changed
		s.mu.Unlock()
		if reached(record) {
			return record
		}
		select {
		case <-changed:
		case <-deadline:
			s.tb.Fatalf("timed out waiting for %s, after %d calls, %d handled, %d retried and %d parked",
				what, len(record.Calls), len(record.Handled), len(record.Retried), len(record.Parked))
		}
	}
}

// AwaitCalls waits until the handler has started n times.
func (s *Service) AwaitCalls(n int) Record {
	s.tb.Helper()
	return s.Await("calls", func(r Record) bool { return len(r.Calls) >= n })
}

// AwaitHandled waits until the handler has succeeded n times.
func (s *Service) AwaitHandled(n int) Record {
	s.tb.Helper()
	return s.Await("handled messages", func(r Record) bool { return len(r.Handled) >= n })
}

// AwaitRetried waits until n retries are stored.
func (s *Service) AwaitRetried(n int) Record {
	s.tb.Helper()
	return s.Await("retries", func(r Record) bool { return len(r.Retried) >= n })
}

// AwaitParked waits until n letters are stored.
func (s *Service) AwaitParked(n int) Record {
	s.tb.Helper()
	return s.Await("parked messages", func(r Record) bool { return len(r.Parked) >= n })
}

// AwaitLog waits until the log has held some text n times.
func (s *Service) AwaitLog(text string, n int) Record {
	s.tb.Helper()
	return s.Await("the log to say "+text, func(r Record) bool { return strings.Count(r.Log, text) >= n })
}
