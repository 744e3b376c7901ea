package brokertest

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var shutdownIsNotFailure = []testCase{
	{"ShutdownIsNotFailure/RunningHandlersFinish", func(t *testing.T, e *env) {
		route, finish := e.route(), make(chan struct{})
		route.Concurrency = 4
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			<-finish
			return msg.Context().Err()
		})
		e.publish(t, rig.IDs("m", 30)...)
		s.AwaitCalls(4)
		s.BeginShutdown()
		e.awaitStats(t, brokers.Stats{Ready: 26}) // Other replicas need not wait for the drain.
		close(finish)
		rig.Equal(t, "handled", len(s.Stop().Handled), 4)
		e.awaitStats(t, brokers.Stats{Ready: 26})
	}},

	{"ShutdownIsNotFailure/InterruptedWorkSpendsNoAttempt", func(t *testing.T, e *env) {
		route, testOver := e.route(), t.Context().Done()
		route.Retry = middleware.RetryPolicy{MaxAttempts: 1}
		s := rig.New(t, e.broker, router.Config{DrainTimeout: 50 * time.Millisecond})
		rig.Must(t, s.Router.Handle(route, func(msg *message.Message) error {
			if msg.UUID == "deaf" {
				<-testOver
			}
			<-msg.Context().Done()
			return middleware.Permanent(errors.New("terminated signal received"))
		}))
		rig.Must(t, s.Run())
		e.publish(t, "deaf", "obedient")
		s.AwaitCalls(2)
		s.Stop()
		e.awaitStats(t, brokers.Stats{Ready: 2})

		for _, call := range rig.Start(t, e.broker, route, rig.Succeed).AwaitHandled(2).Calls {
			rig.Equal(t, "the attempt after a restart", call.Attempt, middleware.Attempt{Number: 1, Max: 1})
		}
	}},

	{"ShutdownIsNotFailure/PauseGivesTheBacklogBack", func(t *testing.T, e *env) {
		route, finish := e.route(), make(chan struct{})
		route.Concurrency = 4
		s := rig.Start(t, e.broker, route, func(*message.Message) error {
			<-finish
			return nil
		})
		ids := rig.IDs("m", 30)
		e.publish(t, ids...)
		s.AwaitCalls(4)
		rig.Must(t, s.Router.Pause(e.topic))
		e.awaitStats(t, brokers.Stats{Ready: 26})
		close(finish)
		s.AwaitHandled(4)
		e.publish(t, "sent meanwhile")
		e.awaitStats(t, brokers.Stats{Ready: 27})
		rig.Equal(t, "calls while paused", len(s.Record().Calls), 4)

		rig.Must(t, s.Router.Resume(e.topic))
		rig.Equal(t, "handled", s.AwaitHandled(31).HandledIDs(), append(ids, "sent meanwhile"))
	}},

	{"ShutdownIsNotFailure/WaitingRetrySurvives", func(t *testing.T, e *env) {
		route := e.route()
		route.Retry = middleware.RetryPolicy{MaxAttempts: 1000, Waits: []time.Duration{time.Second}, NoJitter: true}
		before := rig.Start(t, e.broker, route, rig.Fail(errDown))
		e.publish(t, "m")
		before.AwaitRetried(1)
		spent := len(before.Stop().Retried)

		after := rig.Start(t, e.open(t), route, rig.Succeed)
		rig.Equal(t, "attempts after a restart", after.AwaitHandled(1).Attempts("m"), []int{spent + 1})
		rig.Equal(t, "letters", len(rig.Letters(t, e.broker, e.dlq)), 0)
	}},
}
