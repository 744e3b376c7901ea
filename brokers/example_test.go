package brokers_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
)

func ExampleOpen() {
	ctx, billing := context.Background(), brokers.Subscription{Topic: "orders", Group: "billing"}
	broker, err := brokers.Open(ctx, "memory:")
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()

	err = broker.Publish("orders", message.NewMessage("order-1", nil))
	fmt.Println("nobody would get it:", errors.Is(err, brokers.ErrNoSubscription))

	if err := broker.Declare(ctx, billing); err != nil {
		log.Panic(err)
	}
	if err := broker.Publish("orders", message.NewMessage("order-1", nil)); err != nil {
		log.Panic(err)
	}
	stats, err := broker.Stats(ctx, billing)
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%+v\n", stats)
	// Output:
	// nobody would get it: true
	// {Ready:1 Waiting:0 Parked:0}
}

func ExampleEnvelopeFrom() {
	ctx := context.Background()
	broker, err := brokers.Open(ctx, "memory:")
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
	messages, err := broker.Subscribe(ctx, "orders")
	if err != nil {
		log.Panic(err)
	}
	err = broker.Send(ctx, "orders", deadletter.Envelope{
		Key: []byte("customer-7"), Headers: deadletter.Headers{{Name: "version", Value: int32(2)}},
	})
	if err != nil {
		log.Panic(err)
	}

	msg := <-messages
	defer msg.Ack()
	envelope, _ := brokers.EnvelopeFrom(msg.Context())
	version, _ := envelope.Headers.Get("version")
	fmt.Printf("key %s; version %q in the metadata, an %T in the envelope\n", envelope.Key, msg.Metadata.Get("version"), version)
	// Output: key customer-7; version "2" in the metadata, an int32 in the envelope
}
