package router_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func Example() {
	type Order struct{ Customer string }

	ctx, stop := context.WithCancel(context.Background())
	broker := memory.New() // or brokers.Open(ctx, url)
	defer broker.Close()
	r, err := router.New(broker, router.Config{
		Logger: slog.New(slog.DiscardHandler),
		OnPark: func(_ context.Context, letter deadletter.Letter, err error) {
			fmt.Printf("parked %s as %s on attempt %d: %v\n", letter.MessageID, letter.Reason, letter.Attempts, err)
		},
	})
	if err != nil {
		log.Panic(err)
	}
	route := router.Route{Topic: "orders", Ordered: true, Retry: middleware.RetryPolicy{MaxAttempts: 3, Initial: time.Millisecond}}
	err = r.Handle(route, router.JSON(func(_ context.Context, order Order) error {
		switch order.Customer {
		case "":
			return middleware.Permanent(errors.New("no customer"))
		case "bob":
			return errors.New("the bank is down")
		}
		fmt.Println("charged", order.Customer)
		return nil
	}))
	if err != nil {
		log.Panic(err)
	}
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()

	err = broker.Publish("orders",
		message.NewMessage("order-1", []byte(`{"customer": "ann"}`)),
		message.NewMessage("order-2", []byte(`{"customer": "bob"}`)),
		message.NewMessage("order-3", []byte(`{}`)))
	if err != nil {
		log.Panic(err)
	}
	if err := memory.WaitIdle(ctx, broker); err != nil {
		log.Panic(err)
	}
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	// Output:
	// charged ann
	// parked order-2 as exhausted on attempt 3: the bank is down
	// parked order-3 as permanent on attempt 1: no customer
}

func ExampleRouter_Pipe() {
	ctx, stop := context.WithCancel(context.Background())
	broker := memory.New()
	defer broker.Close()
	r, err := router.New(broker, router.Config{})
	if err != nil {
		log.Panic(err)
	}
	err = errors.Join(
		r.Pipe(router.Route{Topic: "orders"}, "invoices", func(order *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("invoice-for-"+order.UUID, nil)}, nil
		}),
		r.Handle(router.Route{Topic: "invoices"}, func(invoice *message.Message) error {
			fmt.Println(invoice.UUID)
			return nil
		}),
	)
	if err != nil {
		log.Panic(err)
	}
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()

	if err := errors.Join(broker.Publish("orders", message.NewMessage("order-1", nil)), memory.WaitIdle(ctx, broker)); err != nil {
		log.Panic(err)
	}
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	// Output: invoice-for-order-1
}
