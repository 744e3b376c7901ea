// Command orders is a small billing service on a bad day. It publishes six
// orders to itself, and shows what becomes of each.
//
// It runs on the broker in TAILRACE_BROKER, or else on sqlite:tailrace.db.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func main() {
	recovered := flag.Bool("recovered", false, "publish nothing; handle replayed orders, with the bank back up")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *recovered)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, recovered bool) error {
	broker, err := brokers.Open(ctx, cmp.Or(os.Getenv("TAILRACE_BROKER"), "sqlite:tailrace.db"))
	if err != nil {
		return err
	}
	defer broker.Close()

	var before brokers.Stats
	if recovered {
		before, err = broker.Stats(ctx, brokers.Subscription{Topic: ordersRoute.Topic, RetryWaits: ordersRoute.Retry.Ranges()})
		if err != nil && !errors.Is(err, brokers.ErrQueueNotFound) {
			return err
		}
	}

	story := newStory()
	service := &billing{
		customers: map[string]bool{"c-17": true, "c-23": true, "c-42": true},
		gateway:   &gateway{recovered: recovered, calls: map[string]int{}},
		charged: func(ctx context.Context, order Order) {
			story.end(order.ID, "handled", fmt.Sprint("on attempt ", middleware.AttemptFrom(ctx).Number))
		},
	}
	r, err := router.New(broker, router.Config{
		OnRetry: func(_ context.Context, letter deadletter.Letter, err error) {
			wait := letter.RetryAt.Sub(letter.LastFailedAt).Round(10 * time.Millisecond)
			story.tell(letter.MessageID, "retrying", fmt.Sprintf("in %v, after attempt %d: %v", wait, letter.Attempts, err))
		},
		OnPark: func(_ context.Context, letter deadletter.Letter, err error) {
			story.end(letter.MessageID, "parked", fmt.Sprintf("as %s, after attempt %d: %v", letter.Reason, letter.Attempts, err))
		},
		Logger: slog.New(troubleOnly{slog.Default().Handler()}),
	})
	if err != nil {
		return err
	}
	if err := r.Handle(ordersRoute, router.JSON(service.handle)); err != nil {
		return err
	}

	ctx, shutDown := context.WithCancel(ctx)
	defer shutDown()
	stopped := make(chan error, 1)
	fmt.Printf("Billing orders on %s\n\n", broker)
	go func() { stopped <- r.Run(ctx) }()
	select {
	case <-r.Running():
	case err := <-stopped:
		return err
	}

	if recovered {
		story.awaitQuiet(ctx, before.Ready)
	} else {
		orders := todaysOrders()
		if err = broker.Publish("orders", orders...); err == nil {
			story.awaitEnds(ctx, orders)
			fmt.Print(whatNext)
		}
	}
	shutDown()
	return cmp.Or(err, <-stopped)
}

func todaysOrders() []*message.Message {
	return []*message.Message{
		message.NewMessage("order-1", []byte(`{"id":"order-1","customer":"c-17","card":"good-bank","cents":1999}`)),
		message.NewMessage("order-2", []byte(`{"id":"order-2","customer":"c-23","card":"flaky-bank","cents":4500}`)),
		message.NewMessage("order-3", []byte(`{"id":"order-3","customer":"c-42","card":"offline-bank","cents":12000}`)),
		message.NewMessage("order-4", []byte(`{"id":"order-4","customer":"c-99","card":"good-bank","cents":750}`)),
		message.NewMessage("order-5", []byte(`{"id":"order-5","customer":"c-17","cents":`)),
		message.NewMessage("order-6", []byte(`{"id":"order-6","customer":"c-23","card":"good-bank","cents":300}`)),
	}
}

const whatNext = `
The parked orders are in orders.dlq. Try next, with the same TAILRACE_BROKER:

  go install ./cmd/tailrace
  tailrace triage orders.dlq
  tailrace list orders.dlq
  tailrace show orders.dlq order-3
  tailrace replay orders.dlq --reason exhausted --yes
  go run ./examples/orders -recovered
`
