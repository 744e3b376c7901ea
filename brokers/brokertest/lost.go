package brokertest

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var nothingIsLost = []testCase{
	{"NothingIsLost/EveryMessageEndsHandledOrParked", func(t *testing.T, e *env) {
		good, flaky, bad := rig.IDs("good", 300), rig.IDs("flaky", 100), rig.IDs("bad", 100)
		s := rig.Start(t, e.broker, e.route(), func(msg *message.Message) error {
			if msg.UUID[0] == 'b' || msg.UUID[0] == 'f' && middleware.AttemptFrom(msg.Context()).Number == 1 {
				return errDown
			}
			return nil
		})
		e.publish(t, append(append(bad, flaky...), good...)...)
		s.AwaitParked(100)
		s.AwaitHandled(400)
		rig.Equal(t, "handled", s.Stop().HandledIDs(), append(flaky, good...))
		rig.Equal(t, "parked", messageIDs(rig.Letters(t, e.broker, e.dlq)), bad)
		e.awaitStats(t, brokers.Stats{Parked: 100})
	}},

	{"NothingIsLost/PublishWithoutSubscriptionFails", func(t *testing.T, e *env) {
		err := e.broker.Publish(e.topic, message.NewMessage("m", nil))
		if !errors.Is(err, brokers.ErrNoSubscription) {
			t.Fatalf("got %v, want ErrNoSubscription", err)
		}
		e.declare(t)
		e.publish(t, "m")
		e.awaitStats(t, brokers.Stats{Ready: 1})
	}},

	{"NothingIsLost/UnstoredCopyIsNotAcknowledged", func(t *testing.T, e *env) {
		refusing, _ := e.refusingBroker(t)
		s := rig.Start(t, refusing, e.route(), func(msg *message.Message) error {
			if msg.UUID == "to-park" {
				return middleware.Permanent(errDown)
			}
			return errDown
		})
		e.publish(t, "to-park", "to-retry")
		s.AwaitLog("cannot park", 1)
		s.AwaitLog("cannot store a retry", 1)
		s.Stop()
		e.awaitStats(t, brokers.Stats{Ready: 2})
	}},

	{"NothingIsLost/ParkingQueueIsDeleted", func(t *testing.T, e *env) {
		s := rig.Start(t, e.broker, e.route(), rig.Fail(middleware.Permanent(errDown)))
		e.deleteQueue(t, e.dlq)
		ids := rig.IDs("m", 20)
		e.publish(t, ids...)
		rig.Equal(t, "calls", len(s.AwaitParked(20).Calls), 20)
		rig.Equal(t, "parked", messageIDs(rig.Letters(t, e.broker, e.dlq)), ids)
	}},

	{"NothingIsLost/ConsumerIsKilledHoldingMessages", func(t *testing.T, e *env) {
		e.declare(t)
		ids := rig.IDs("m", 5)
		e.publish(t, ids...)
		events := newEvents()
		victim := e.startService(t, serviceSpec{Handler: hangs, Retry: rig.Quick}, events)
		for range ids {
			rig.Receive(t, "a call", events)
		}
		victim.Kill()
		record := rig.Start(t, e.broker, e.route(), rig.Succeed).AwaitHandled(5)
		rig.Equal(t, "handled", record.HandledIDs(), ids)
		rig.Equal(t, "attempts", record.Attempts(ids[0]), []int{1})
	}},

	{"NothingIsLost/LaterAcknowledgementsPassUnfinishedWork", func(t *testing.T, e *env) {
		// Far more than a window must finish behind it, and none of them may settle it.
		other := e.open(t)
		s := rig.New(t, other, router.Config{})
		release := make(chan struct{})
		rig.Must(t, s.Router.Handle(e.route(), func(msg *message.Message) error {
			if msg.UUID == "slow" {
				<-release
			}
			return nil
		}))
		rig.Must(t, s.Run())
		e.publish(t, append([]string{"slow"}, rig.IDs("quick", 500)...)...)
		s.AwaitHandled(500)
		rig.Must(t, other.Close())
		close(release)
		if err := s.Wait(); !errors.Is(err, brokers.ErrClosed) {
			t.Errorf("Run returned %v, want ErrClosed", err)
		}
		rig.Start(t, e.broker, e.route(), rig.Succeed).Await("the slow message", func(r rig.Record) bool { return len(r.Attempts("slow")) > 0 })
	}},

	{"NothingIsLost/OutputsOnlyOfSuccess", func(t *testing.T, e *env) {
		outputTopic := rig.Topic()
		downstream := rig.Start(t, e.broker, router.Route{Topic: outputTopic, Concurrency: 1, Retry: rig.Quick}, rig.Succeed)
		s := rig.New(t, e.broker, router.Config{})
		rig.Must(t, s.Router.Pipe(e.route(), outputTopic, func(msg *message.Message) ([]*message.Message, error) {
			if !middleware.AttemptFrom(msg.Context()).IsLast() {
				rig.Must(t, middleware.Emit(msg.Context(), outputTopic, message.NewMessage("emitted by a failure", nil)))
				return []*message.Message{message.NewMessage("returned by a failure", nil)}, errDown
			}
			return []*message.Message{message.NewMessageWithContext(msg.Context(), "good", nil)}, nil
		}))
		rig.Must(t, s.Run())
		e.publish(t, "m")
		rig.Equal(t, "outputs", downstream.AwaitHandled(1).Handled, []string{"good"})
	}},

	{"NothingIsLost/WorkQueueIsDeleted", func(t *testing.T, e *env) {
		s := rig.Start(t, e.broker, e.route(), rig.Succeed)
		e.deleteQueue(t, e.topic)
		rig.Poll(t, "the route to declare its queue again", func() bool {
			return e.broker.Publish(e.topic, message.NewMessage("after", []byte("x"))) == nil
		})
		s.AwaitHandled(1)
		rig.Equal(t, "calls, with no phantom", s.Stop().Handled, []string{"after"})
	}},
}

// refusingDriver refuses retries and letters while told to.
type refusingDriver struct {
	driver.Driver
	refuse *atomic.Bool
}

func (d refusingDriver) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	if d.refuse.Load() && to.Kind != driver.ToTopic {
		return driver.FailAll(len(messages), errors.New("the queue is full"))
	}
	return d.Driver.Send(ctx, to, messages)
}

func (e *env) refusingBroker(t *testing.T) (broker *brokers.Broker, refuse *atomic.Bool) {
	t.Helper()
	refuse = new(atomic.Bool)
	refuse.Store(true)
	return brokers.New(refusingDriver{e.open(t).Driver(), refuse}), refuse
}
