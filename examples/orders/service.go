package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// Order is the message's payload.
type Order struct {
	ID       string `json:"id"`
	Customer string `json:"customer"`
	Card     string `json:"card"`
	Cents    int    `json:"cents"`
}

// Validate is called by router.JSON. An order that fails it is parked at once.
func (o Order) Validate() error {
	if o.Cents <= 0 {
		return errors.New("cents must be positive")
	}
	return nil
}

var errUnknownCustomer = errors.New("unknown customer")

// ordersRoute has short waits, so that the story is soon told. The defaults start at 1 s and grow fivefold.
var ordersRoute = router.Route{
	Topic: "orders",
	Retry: middleware.RetryPolicy{MaxAttempts: 4, Initial: 300 * time.Millisecond, Multiplier: 2},
	Rules: []middleware.Rule{middleware.PermanentIf(errUnknownCustomer)},
}

// billing charges orders. It only returns errors: what they mean is the route's business.
type billing struct {
	customers map[string]bool
	gateway   *gateway
	charged   func(ctx context.Context, order Order)
}

func (b *billing) handle(ctx context.Context, order Order) error {
	if !b.customers[order.Customer] {
		return fmt.Errorf("%w %s", errUnknownCustomer, order.Customer)
	}
	if err := b.gateway.charge(order); err != nil {
		return fmt.Errorf("charge card: %w", err)
	}
	b.charged(ctx, order)
	return nil
}

// gateway stands in for a payment provider on a bad day.
type gateway struct {
	recovered bool

	mu    sync.Mutex
	calls map[string]int
}

func (g *gateway) charge(order Order) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.calls[order.ID]++
	switch {
	case g.recovered:
		return nil
	case order.Card == "flaky-bank" && g.calls[order.ID] <= 2:
		return errors.New("the gateway timed out")
	case order.Card == "offline-bank":
		return errors.New("the issuing bank is unavailable")
	default:
		return nil
	}
}
