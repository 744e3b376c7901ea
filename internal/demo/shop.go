// Package demo is a small web shop that has had a bad morning, for the console to show.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

const topic = "orders"

var errUnknownCustomer = errors.New("unknown customer")

// bill still has its bugs. Only the gateway's outage is over.
func bill(ctx context.Context, o order) error {
	const slowOneIn, work = 5, 60 * time.Millisecond
	if o.Customer.ID >= firstStranger {
		return fmt.Errorf("look up customer %d: %w", o.Customer.ID, errUnknownCustomer)
	}
	if o.Coupon != nil {
		o.Cents -= o.Coupon.Discounts[0]
	}
	if o.Live && o.Cents%slowOneIn == 0 && middleware.AttemptFrom(ctx).Number < 3 {
		return errors.New("charge card: the gateway is busy")
	}
	intake.Sleep(ctx, work) // A replay can then be watched.
	return ctx.Err()
}

func ship(_ context.Context, o order) error {
	if o.Country == "AQ" {
		return middleware.Permanent(fmt.Errorf("no carrier delivers to %q", o.Country))
	}
	return nil
}

var (
	billing  = subscriber{"billing", router.JSON(bill)}
	shipping = subscriber{"shipping", router.JSON(ship)}
	receipts = subscriber{"receipts", func(*message.Message) error { return nil }}

	rules = []middleware.Rule{middleware.PermanentIf(errUnknownCustomer)}
	retry = middleware.RetryPolicy{MaxAttempts: 4, Initial: time.Second, Multiplier: 5}
)

type subscriber struct {
	group  string
	handle func(*message.Message) error
}

func (s subscriber) queue() string { return topic + "." + s.group }

// Start fills the parking queues with the letters of the past hours, and then takes
// orders until ctx ends. wait returns once it has stopped.
func Start(ctx context.Context, broker *brokers.Broker) (wait func() error, err error) {
	r, err := router.New(broker, router.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	for _, s := range []subscriber{billing, shipping, receipts} {
		route := router.Route{Topic: topic, Group: s.group, Retry: retry, Rules: rules, BusinessID: orderNumber}
		if err := r.Handle(route, s.handle); err != nil {
			return nil, err
		}
	}
	ctx, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() {
		defer stop()
		stopped <- r.Run(ctx)
	}()
	select {
	case <-r.Running():
	case <-ctx.Done():
	}
	customers := &customers{Rand: rand.New(rand.NewPCG(1, 2))} //nolint:gosec // The story is the same at every start.
	if err := parkThePast(ctx, broker, customers, time.Now()); err != nil {
		stop()
		return nil, cmp.Or(<-stopped, err)
	}
	sold := make(chan error, 1)
	go func() {
		defer stop()
		sold <- sell(ctx, broker, customers)
	}()
	return func() error { return cmp.Or(<-sold, <-stopped) }, nil
}

func sell(ctx context.Context, broker *brokers.Broker, customers *customers) error {
	const pace, strangerOneIn = 600 * time.Millisecond, 100
	for intake.Sleep(ctx, pace) {
		o := customers.order()
		if o.Live = true; customers.IntN(strangerOneIn) == 0 {
			o.Customer.ID += firstStranger
		}
		if err := broker.Send(ctx, topic, customers.message(o)); err != nil && ctx.Err() == nil {
			return err
		}
	}
	return nil
}
