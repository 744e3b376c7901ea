package router_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errDown = errors.New("the dependency is down")

func newBroker(t *testing.T) *brokers.Broker {
	t.Helper()
	broker := memory.New()
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

func TestHandleRefusesInvalidRoutes(t *testing.T) {
	r, err := router.New(newBroker(t), router.Config{})
	rig.Must(t, err)
	rig.Must(t, r.Handle(router.Route{Topic: "orders", Group: "billing", Name: "charge"}, rig.Succeed))
	for cause, route := range map[string]router.Route{
		"Topic is empty":              {},
		"Topic is 300 bytes":          {Topic: strings.Repeat("x", 300)},
		"Group \"a\\nb\" holds":       {Topic: "t", Group: "a\nb"},
		"Concurrency is -1":           {Topic: "t", Concurrency: -1},
		"Window.Messages is 3":        {Topic: "t", Window: router.Window{Messages: 3}},
		"Window.Bytes":                {Topic: "t", Window: router.Window{Bytes: -1}},
		"IgnoreKeys cannot":           {Topic: "t", IgnoreKeys: true, Ordered: true},
		"Ordered takes":               {Topic: "t", Ordered: true, Concurrency: 2},
		"RateLimit":                   {Topic: "t", RateLimit: -1},
		"Guard.After":                 {Topic: "t", Guard: router.OutageGuard{After: -1}},
		"Timeout":                     {Topic: "t", Timeout: -1},
		"Retry.MaxAttempts":           {Topic: "t", Retry: middleware.RetryPolicy{MaxAttempts: -1}},
		"Limits.MaxLength":            {Topic: "t", Limits: brokers.Limits{MaxLength: -1}},
		"Middleware":                  {Topic: "t", Middleware: []message.HandlerMiddleware{nil}},
		"would loop":                  {Topic: "t", DeadLetterQueue: "t"},
		`Name "charge"`:               {Topic: "t", Name: "charge"},
		`queue "orders.billing" is`:   {Topic: "orders.billing"},
		`"orders.billing.dlq" colli`:  {Topic: "orders", Group: "billing.dlq"},
		`"orders.billing" collides`:   {Topic: "t", DeadLetterQueue: "orders.billing"},
		`"orders.billing.retry.x" co`: {Topic: "orders.billing.retry", Group: "x"},
		"RetryQueue":                  {Topic: "t", RetryQueue: "orders.billing.retry"},
	} {
		rig.ErrorHas(t, r.Handle(route, rig.Succeed), cause)
	}
	rig.ErrorHas(t, r.Handle(router.Route{Topic: "t"}, nil), "handler is nil")
	rig.ErrorHas(t, r.Pipe(router.Route{Topic: "t"}, "", nil), "output topic")
}

func TestMisuseOfARouter(t *testing.T) {
	_, err := router.New(nil, router.Config{})
	rig.ErrorHas(t, err, "broker is nil")
	_, err = router.New(newBroker(t), router.Config{DrainTimeout: -1})
	rig.ErrorHas(t, err, "DrainTimeout")
	rig.ErrorHas(t, rig.New(t, newBroker(t), router.Config{}).Run(), "no routes")

	s := rig.Start(t, newBroker(t), router.Route{Topic: "orders"}, rig.Succeed)
	rig.ErrorHas(t, s.Router.Handle(router.Route{Topic: "late"}, rig.Succeed), "already started")
	rig.ErrorHas(t, s.Router.Run(t.Context()), "already called")
}

func TestOneRouteThatCannotStartStopsAll(t *testing.T) {
	broker := newBroker(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "good"}))
	rig.Publish(t, broker, "good", "m")
	s := rig.New(t, broker, router.Config{})
	rig.Must(t, s.Router.Handle(router.Route{Topic: "good"}, rig.Succeed))
	rig.Must(t, s.Router.Handle(router.Route{Topic: "bad", Limits: brokers.Limits{TTL: time.Hour}}, rig.Succeed))
	rig.ErrorHas(t, s.Run(), `"bad"`, "Limits")
	rig.Equal(t, "calls", len(s.Record().Calls), 0)
	rig.AwaitStats(t, broker, "good", rig.Quick, brokers.Stats{Ready: 1})
}

func TestOneTopicOnTwoBrokers(t *testing.T) {
	old, current := newBroker(t), newBroker(t)
	s := rig.New(t, current, router.Config{})
	for _, broker := range []*brokers.Broker{nil, old} {
		rig.Must(t, s.Router.Handle(router.Route{Topic: "orders", Broker: broker}, rig.Fail(middleware.Permanent(errDown))))
	}
	rig.Must(t, s.Run())
	rig.Publish(t, old, "orders", "old")
	rig.Publish(t, current, "orders", "current")
	s.AwaitParked(2)
	rig.Equal(t, "each is parked at home", [2]string{rig.OnlyLetter(t, old, "orders.dlq").MessageID, rig.OnlyLetter(t, current, "orders.dlq").MessageID},
		[2]string{"old", "current"})
}

func TestOneWorkerKeepsTheOrder(t *testing.T) {
	broker, ids := newBroker(t), rig.IDs("m", 500)
	s := rig.Start(t, broker, router.Route{Topic: "orders", Concurrency: 1}, rig.Succeed)
	rig.Publish(t, broker, "orders", ids...)
	rig.Equal(t, "order", s.AwaitHandled(len(ids)).Handled, ids)
}

func TestMiddlewareRunsInsideEachAttempt(t *testing.T) {
	var order []string
	named := func(name string) []message.HandlerMiddleware {
		return []message.HandlerMiddleware{func(h message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				order = append(order, name+" in "+message.HandlerNameFromCtx(msg.Context()))
				return h(msg)
			}
		}}
	}
	broker := newBroker(t)
	s := rig.New(t, broker, router.Config{Middleware: named("router")})
	rig.Must(t, s.Router.Handle(router.Route{Topic: "orders", Retry: rig.Quick, Middleware: named("route")}, rig.Fail(errDown)))
	rig.Must(t, s.Run())
	rig.Publish(t, broker, "orders", "m")
	s.AwaitParked(1)
	rig.Equal(t, "order", order, slices.Repeat([]string{"router in orders", "route in orders"}, 3))
}

func TestLogHoldsNoPayloadOrPassword(t *testing.T) {
	broker := newBroker(t)
	s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, func(msg *message.Message) error {
		switch middleware.AttemptFrom(msg.Context()).Number {
		case 1:
			return fmt.Errorf("cannot store %q in postgres://app:hunter2@db/orders", msg.Payload)
		case 2:
			return middleware.Emit(msg.Context(), "nowhere", msg)
		default:
			panic(string(msg.Payload))
		}
	})
	rig.Must(t, broker.Publish("orders", message.NewMessage("m", []byte(`{"password":"hunter2","card":"4111111111111111"}`))))
	s.AwaitParked(1)
	log := s.Stop().Log
	if strings.Contains(log, "4111") || strings.Contains(log, "hunter2") || strings.Count(log, "message_id=m") != 3 {
		t.Errorf("want three lines without secrets:\n%s", log)
	}
}

func TestPanickingHookDoesNotRerunTheHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, calls := newBroker(t), 0
		hook := func(context.Context, deadletter.Letter, error) { panic("in a hook") }
		r, err := router.New(broker, router.Config{OnRetry: hook, OnPark: hook, Logger: rig.NoLog})
		rig.Must(t, err)
		rig.Must(t, r.Handle(router.Route{Topic: "orders"}, func(*message.Message) error {
			calls++
			return errDown
		}))
		go func() { _ = r.Run(t.Context()) }()
		<-r.Running()
		rig.Publish(t, broker, "orders", "m")
		rig.Must(t, memory.WaitIdle(t.Context(), broker))
		rig.Equal(t, "calls", calls, 5)
	})
}

func TestDrainEndsOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, stuck := newBroker(t), make(chan struct{})
		defer close(stuck)
		s := rig.Start(t, broker, router.Route{Topic: "orders"}, func(*message.Message) error {
			<-stuck
			return nil
		})
		rig.Publish(t, broker, "orders", "m")
		s.AwaitCalls(1)
		began := time.Now()
		s.Stop()
		rig.Equal(t, "the drain, and a second for the handler to notice", time.Since(began), 26*time.Second)
	})
}

type order struct {
	Cents int `json:"cents"`
}

func (o *order) Validate() error {
	if o.Cents < 0 {
		return errors.Join(errors.New("cents is negative"), errors.New("and more"))
	}
	return nil
}

func TestJSON(t *testing.T) {
	byValue := router.JSON(func(_ context.Context, o order) error { return middleware.Permanent(fmt.Errorf("got %d", o.Cents)) })
	byPointer := router.JSON(func(_ context.Context, o *order) error { return middleware.Permanent(fmt.Errorf("got %d", o.Cents)) })
	for payload, want := range map[string]string{
		`{"cents":5,"new":true}`:    "got 5",
		"\uFEFF{\"cents\":5}\r\n":   "got 5",
		`{"cents":-5}`:              "invalid payload: cents is negative",
		`{"cents":"5"}`:             "cannot decode",
		`{"cents":5} {"cents":6}`:   "cannot decode",
		" null\n":                   "it is null",
		"":                          "cannot decode",
		"\xff\xfe{\x00}\x00":        "cannot decode",
		strings.Repeat("[", 50_000): "cannot decode",
	} {
		for _, handler := range []func(*message.Message) error{byValue, byPointer} {
			result := routertest.Deliver(t, router.Route{}, handler, message.NewMessage("m", []byte(payload)))
			rig.Equal(t, "attempts", result.Attempts, 1)
			rig.ErrorHas(t, result.Errors[0], want)
		}
	}
}
