package triage_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

// failedOrders returns a broker on which three orders have failed.
func failedOrders() *brokers.Broker {
	ctx, stop := context.WithCancel(context.Background())
	broker := memory.New()
	r, _ := router.New(broker, router.Config{Logger: slog.New(slog.DiscardHandler)})
	_ = r.Handle(router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 1}}, func(msg *message.Message) error {
		if msg.UUID == "3" {
			return middleware.Permanent(errors.New("unknown customer 77"))
		}
		return fmt.Errorf("order %s: the bank is down", msg.UUID)
	})
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()
	_ = broker.Publish("orders", message.NewMessage("1", nil), message.NewMessage("2", nil), message.NewMessage("3", nil))
	_ = memory.WaitIdle(ctx, broker)
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	return broker
}

func Example() {
	ctx, broker := context.Background(), failedOrders()
	defer broker.Close()

	causes, err := triage.Diagnose(ctx, broker, "orders.dlq", triage.Filter{}, triage.Redaction{})
	if err != nil {
		log.Panic(err)
	}
	for _, cause := range causes {
		fmt.Printf("%d %s, %q: %s\n", cause.Count, cause.Reason, cause.Pattern, cause.Remedy)
	}

	report, err := triage.Replay(ctx, broker, "orders.dlq", triage.ReplayOptions{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("replayed", report.Replayed, "and left", report.Left)
	// Output:
	// 2 exhausted, "order *: the bank is down": replay once the dependency is back
	// 1 permanent, "unknown customer *": fix the data or the code first
	// replayed 2 and left 1
}
