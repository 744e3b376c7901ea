package brokertest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// offers returns the driver as one of its optional interfaces.
func offers[T any](t *testing.T, broker *brokers.Broker) T {
	t.Helper()
	capability, ok := broker.Driver().(T)
	if !ok {
		t.Fatalf("this case needs a driver that is a %T", (*T)(nil))
	}
	return capability
}

// leaveWork gives the group "billing" two retries that wait for an hour, and then three ready messages.
func (e *env) leaveWork(t *testing.T) brokers.Subscription {
	t.Helper()
	s := rig.Start(t, e.broker, router.Route{Topic: e.topic, Group: "billing", Retry: rig.Quick}, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
	e.publish(t, rig.IDs("waiting", 2)...)
	s.AwaitRetried(2)
	s.Stop()
	e.publish(t, rig.IDs("ready", 3)...)
	sub, err := brokers.Subscription{Topic: e.topic, Group: "billing"}.Resolve(e.broker.Driver())
	rig.Must(t, err)
	return sub
}

var operatorsAreServed = []testCase{
	{"Operating/QueuesAreDescribed", func(t *testing.T, e *env) {
		sub, inspector := e.leaveWork(t), offers[driver.Inspector](t, e.open(t))
		rig.Park(t, e.broker, sub.Queue, deadletter.Envelope{ID: "letter"})
		want := []driver.Queue{
			{Name: sub.Queue, Depth: 3, Waiting: 2, ParksIn: sub.DeadLetterQueue},
			{Name: sub.DeadLetterQueue, Parking: true, Depth: 1},
		}
		var got []driver.Queue
		defer func() { rig.Equal(t, "queues", got, want) }()
		rig.Poll(t, "the queues to be listed", func() bool {
			all, err := inspector.Queues(t.Context())
			rig.Must(t, err)
			got = slices.DeleteFunc(all, func(q driver.Queue) bool { return !strings.HasPrefix(q.Name, e.topic) })
			slices.SortFunc(got, func(a, b driver.Queue) int { return strings.Compare(a.Name, b.Name) })
			return slices.Equal(got, want)
		})
		for _, q := range want {
			one, err := inspector.Queue(t.Context(), q.Name)
			rig.Must(t, err)
			one.Waiting = q.Waiting
			rig.Equal(t, "queue", one, q)
		}
		if _, err := inspector.Queue(t.Context(), e.topic+"-missing"); !errors.Is(err, brokers.ErrQueueNotFound) {
			t.Errorf("got %v, want ErrQueueNotFound", err)
		}
	}},

	{"Operating/ParkingQueueNeedsOnlyItsName", func(t *testing.T, e *env) {
		name := e.topic + ".audit-trail"
		to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: name}}
		rig.Must(t, intake.Send(t.Context(), e.broker.Driver(), to, deadletter.Envelope{ID: "m", Payload: []byte("x")}))
		rig.Equal(t, "letter", rig.OnlyLetter(t, e.open(t), name).MessageID, "m")
		all, err := offers[driver.Inspector](t, e.broker).Queues(t.Context())
		rig.Must(t, err)
		rig.Equal(t, "listed", slices.ContainsFunc(all, func(q driver.Queue) bool { return q.Name == name }), true)
	}},

	{"Operating/PauseSwitchLasts", func(t *testing.T, e *env) {
		e.declare(t)
		operator, replica := offers[driver.Pauser](t, e.open(t)), offers[driver.Pauser](t, e.broker)
		was := false
		for _, set := range []bool{false, true, true, false, true} {
			paused, err := replica.Paused(t.Context(), e.topic)
			rig.Must(t, err)
			rig.Equal(t, "paused", paused, was)
			rig.Must(t, operator.SetPaused(t.Context(), e.topic, set))
			e.declare(t)
			was = set
		}
		for _, name := range []string{e.topic + "-missing", e.dlq} {
			if err := operator.SetPaused(t.Context(), name, true); !errors.Is(err, brokers.ErrQueueNotFound) {
				t.Errorf("pausing %s: got %v, want ErrQueueNotFound", name, err)
			}
		}
	}},

	{"Operating/DrainDeliversWaitingRetries", func(t *testing.T, e *env) {
		sub := e.leaveWork(t)
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		defer cancel()
		stream, err := offers[driver.Drainer](t, e.open(t)).Drain(ctx, sub, 100)
		rig.Must(t, err)
		var ids []string
		for range 5 {
			delivery, err := stream.Next(ctx)
			rig.Must(t, err)
			ids = append(ids, delivery.Message.ID)
			due := deadletter.Resume(delivery.Message, sub.Queue).RetryAt
			rig.Equal(t, delivery.Message.ID+" is due later", time.Until(due) > time.Minute, strings.HasPrefix(delivery.Message.ID, "waiting"))
			stream.Ack(delivery.Tag)
		}
		rig.Must(t, stream.Close())
		slices.Sort(ids)
		rig.Equal(t, "drained", ids, slices.Concat(rig.IDs("ready", 3), rig.IDs("waiting", 2)))
		rig.Poll(t, "the subscription to be empty", func() bool {
			stats, err := e.broker.Stats(ctx, sub)
			rig.Must(t, err)
			return stats == brokers.Stats{}
		})
	}},
}
