package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/tailrace-go/tailrace/brokers/pubsub"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func ExampleNew() {
	ctx, stop := context.WithCancel(context.Background())
	transport := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
	defer transport.Close()
	letters, err := transport.Subscribe(ctx, "orders.dlq")
	if err != nil {
		log.Panic(err)
	}

	broker, err := pubsub.New(pubsub.Config{Name: "gochannel", Publisher: transport, Subscriber: transport})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
	r, err := router.New(broker, router.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Panic(err)
	}
	err = r.Handle(router.Route{Topic: "orders"}, func(*message.Message) error {
		return middleware.Permanent(errors.New("unknown customer"))
	})
	if err != nil {
		log.Panic(err)
	}
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()

	if err := transport.Publish("orders", message.NewMessage("order-1", nil)); err != nil {
		log.Panic(err)
	}
	letter := <-letters
	letter.Ack()
	fmt.Println(letter.UUID, letter.Metadata.Get("tailrace-reason"), letter.Metadata.Get("tailrace-error"))
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	// Output: order-1 permanent unknown customer
}
