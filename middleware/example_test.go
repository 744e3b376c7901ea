package middleware_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/tailrace-go/tailrace/middleware"
)

func ExampleClassify() {
	down := errors.New("the bank is down")
	for _, err := range []error{
		down,
		middleware.RetryAfter(down, time.Minute),
		fmt.Errorf("charge: %w", middleware.Permanent(errors.New("the card is stolen"))),
		fmt.Errorf("load the customer: %w", sql.ErrNoRows),
		errors.Join(down, sql.ErrNoRows),
	} {
		verdict := middleware.Classify(err, middleware.PermanentIf(sql.ErrNoRows))
		fmt.Println(verdict.Class, verdict.RetryAfter)
	}
	// Output:
	// transient 0s
	// transient 1m0s
	// permanent 0s
	// permanent 0s
	// transient 0s
}

func ExampleRetryPolicy_Ranges() {
	for _, wait := range (middleware.RetryPolicy{MaxAttempts: 4, Initial: 4 * time.Second, Multiplier: 2}).Ranges() {
		fmt.Println(wait.Shortest, "to", wait.Longest)
	}
	// Output:
	// 3s to 5s
	// 6s to 10s
	// 12s to 20s
}

// Stack gives a stock Watermill router retries and parking.
func ExampleStack() {
	ctx, stop := context.WithCancel(context.Background())
	transport := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
	letters, err := transport.Subscribe(ctx, "orders.dlq")
	if err != nil {
		log.Panic(err)
	}
	stack, err := middleware.Stack(middleware.Config{
		Publisher: transport,
		Retry:     middleware.RetryPolicy{MaxAttempts: 2, Initial: time.Millisecond},
		Logger:    slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Panic(err)
	}
	r := message.NewDefaultRouter(watermill.NopLogger{})
	r.AddMiddleware(stack)
	r.AddConsumerHandler("billing", "orders", transport, func(msg *message.Message) error {
		fmt.Println("attempt", middleware.AttemptFrom(msg.Context()).Number)
		return errors.New("the bank is down")
	})
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()

	if err := transport.Publish("orders", message.NewMessage("order-1", nil)); err != nil {
		log.Panic(err)
	}
	letter := <-letters
	letter.Ack()
	fmt.Println(letter.UUID, "is parked as", letter.Metadata.Get("tailrace-reason"))
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	// Output:
	// attempt 1
	// attempt 2
	// order-1 is parked as exhausted
}
