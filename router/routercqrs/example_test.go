package routercqrs_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"

	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routercqrs"
)

func ExampleProcessors() {
	type RoomBooked struct{ Room int }

	ctx, stop := context.WithCancel(context.Background())
	broker := memory.New()
	defer broker.Close()
	r, err := router.New(broker, router.Config{})
	if err != nil {
		log.Panic(err)
	}
	err = routercqrs.Processors{Router: r}.AddEventHandlers(cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "events", nil },
		Marshaler:              cqrs.JSONMarshaler{},
	}, cqrs.NewEventHandler("send-email", func(_ context.Context, event *RoomBooked) error {
		fmt.Println("confirming room", event.Room)
		return nil
	}))
	if err != nil {
		log.Panic(err)
	}
	stopped := make(chan error)
	go func() { stopped <- r.Run(ctx) }()
	<-r.Running()

	bus, err := cqrs.NewEventBusWithConfig(broker, cqrs.EventBusConfig{
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return "events", nil },
		Marshaler:            cqrs.JSONMarshaler{},
	})
	if err != nil {
		log.Panic(err)
	}
	if err := errors.Join(bus.Publish(ctx, RoomBooked{Room: 12}), memory.WaitIdle(ctx, broker)); err != nil {
		log.Panic(err)
	}
	stop()
	if err := <-stopped; err != nil {
		log.Panic(err)
	}
	// Output: confirming room 12
}
