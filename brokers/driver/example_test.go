package driver_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
)

func ExampleSubscription_Resolve() {
	broker := memory.New()
	defer broker.Close()
	sub, err := driver.Subscription{Topic: "orders", Group: "billing"}.Resolve(broker.Driver())
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(sub.Queue, sub.RetryQueue, sub.DeadLetterQueue)
	// Output: orders.billing orders.billing.retry orders.billing.dlq
}

// A retry is a send with a delay, and then an acknowledgement.
func ExampleDriver() {
	ctx, d := context.Background(), memory.New().Driver()
	defer d.Close()
	sub, err := driver.Subscription{Topic: "orders"}.Resolve(d)
	if err != nil {
		log.Panic(err)
	}
	if _, err := d.Declare(ctx, sub); err != nil {
		log.Panic(err)
	}
	if err := errors.Join(d.Send(ctx, driver.Destination{Kind: driver.ToTopic, Subscription: sub}, []deadletter.Envelope{{ID: "order-1"}})...); err != nil {
		log.Panic(err)
	}

	stream, err := d.Consume(ctx, sub, 1)
	if err != nil {
		log.Panic(err)
	}
	defer stream.Close()
	delivery, err := stream.Next(ctx)
	if err != nil {
		log.Panic(err)
	}
	later := driver.Destination{Kind: driver.ToQueue, Subscription: sub, Delay: time.Hour}
	if err := errors.Join(d.Send(ctx, later, []deadletter.Envelope{delivery.Message})...); err != nil {
		log.Panic(err)
	}
	stream.Ack(delivery.Tag)

	stats, err := d.Stats(ctx, sub)
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%+v\n", stats)
	// Output: {Ready:0 Waiting:1 Parked:0}
}
