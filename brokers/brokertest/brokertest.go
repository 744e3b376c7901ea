// Package brokertest checks that an adapter keeps Tailrace's eight promises, and
// runs Watermill's own suite on it.
//
//	func TestMain(m *testing.M) {
//		brokertest.ServeIfChild()
//		os.Exit(m.Run())
//	}
//
//	func TestPromises(t *testing.T) {
//		brokertest.Run(t, brokertest.Harness{URL: url, DeleteQueue: deleteQueue})
//	}
package brokertest

import (
	"errors"
	"slices"
	"testing"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

// Harness gives the suite a broker. Cases run in parallel, each on its own topics.
type Harness struct {
	// URL opens the broker, in this process and in others.
	URL string
	// Open replaces URL in this process. Each call returns a new connection to the same queues.
	Open func(t *testing.T) *brokers.Broker
	// DeleteQueue deletes a queue with its messages, behind Tailrace's back.
	DeleteQueue func(t *testing.T, queue string)
	// Skip gives, by name, the reason for each case that the adapter cannot run.
	// Nothing else is skipped: a case that lacks something from the harness fails.
	Skip map[string]string
	// Short runs Watermill's suite with fewer messages and subscribers throughout.
	Short bool
}

type testCase struct {
	name string
	run  func(*testing.T, *env)
}

var cases = slices.Concat(nothingIsLost, nothingLoops, crashesAreIsolated, waitingBlocksNobody, keysKeepTheirOrder, messageIsUntouched,
	failureStaysLocal, lookingChangesNothing, shutdownIsNotFailure, unknownStaysUnknown, operatorsAreServed)

// Run runs every case.
func Run(t *testing.T, harness Harness) {
	t.Helper()
	for name, reason := range harness.Skip {
		if reason == "" || !slices.ContainsFunc(cases, func(c testCase) bool { return c.name == name }) {
			t.Errorf("Skip has %q, which is no case or has no reason", name)
		}
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			if reason, skipped := harness.Skip[c.name]; skipped {
				t.Skip(reason)
			}
			t.Parallel()
			topic := rig.Topic()
			c.run(t, &env{Harness: harness, broker: harness.open(t), topic: topic, dlq: topic + ".dlq"})
		})
	}
}

func (h Harness) open(t *testing.T) (broker *brokers.Broker) {
	t.Helper()
	if h.Open != nil {
		broker = h.Open(t)
	} else {
		var err error
		broker, err = brokers.Open(t.Context(), h.URL)
		rig.Must(t, err)
	}
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

// env is one case's corner of the broker.
type env struct {
	Harness
	broker *brokers.Broker
	topic  string
	dlq    string
}

func (e *env) route() router.Route { return router.Route{Topic: e.topic, Retry: rig.Quick} }

func (e *env) declare(t *testing.T) {
	t.Helper()
	rig.Must(t, e.broker.Declare(t.Context(), brokers.Subscription{Topic: e.topic}))
}

func (e *env) publish(t *testing.T, ids ...string) {
	t.Helper()
	rig.Publish(t, e.broker, e.topic, ids...)
}

func (e *env) awaitStats(t *testing.T, want brokers.Stats) {
	t.Helper()
	rig.AwaitStats(t, e.broker, e.topic, rig.Quick, want)
}

func (e *env) deleteQueue(t *testing.T, queue string) {
	t.Helper()
	if e.DeleteQueue == nil {
		t.Fatal("this case needs Harness.DeleteQueue")
	}
	e.DeleteQueue(t, queue)
}

var errDown = errors.New("the dependency is down")
