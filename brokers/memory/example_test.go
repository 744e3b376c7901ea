package memory_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
)

// Messages outlive a broker, as they outlive a restart of the service.
func ExampleServer() {
	var server memory.Server
	ctx, orders := context.Background(), brokers.Subscription{Topic: "orders"}

	first := server.Connect()
	if err := errors.Join(first.Declare(ctx, orders), first.Publish("orders", message.NewMessage("order-1", nil)), first.Close()); err != nil {
		log.Panic(err)
	}

	second := server.Connect()
	defer second.Close()
	messages, err := second.Subscribe(ctx, "orders")
	if err != nil {
		log.Panic(err)
	}
	msg := <-messages
	fmt.Println(msg.UUID)
	msg.Ack()
	fmt.Println("idle:", memory.WaitIdle(ctx, second) == nil)
	// Output:
	// order-1
	// idle: true
}
