package routercqrs_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routercqrs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type Order struct {
	Broken bool `json:"broken"`
}

var marshaler = cqrs.JSONMarshaler{GenerateName: cqrs.StructName}

func topic[Params any](name string) func(Params) (string, error) {
	return func(Params) (string, error) { return name, nil }
}

func handle(ctx context.Context, order *Order) error {
	if cqrs.OriginalMessageFromCtx(ctx) == nil {
		return middleware.Permanent(errors.New("the context lacks its message"))
	}
	if order.Broken && middleware.AttemptFrom(ctx).Replays == 0 {
		return errors.New("the dependency is down")
	}
	return nil
}

func TestOnSQLite(t *testing.T) {
	broker, err := sqlite.Open(t.Context(), filepath.Join(t.TempDir(), "tailrace.db"))
	rig.Must(t, err)
	defer broker.Close()
	testProcessors(t, broker)
}

func TestOnRabbitMQ(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { testProcessors(t, host.Open(t)) })
}

func testProcessors(t *testing.T, broker *brokers.Broker) {
	t.Helper()
	s := rig.New(t, broker, router.Config{})
	processors := routercqrs.Processors{Router: s.Router, Route: func(string) router.Route { return router.Route{Retry: rig.Quick} }}
	rig.Must(t, processors.AddCommandHandlers(cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: topic[cqrs.CommandProcessorGenerateSubscribeTopicParams]("orders"), Marshaler: marshaler,
	}, cqrs.NewCommandHandler("command", handle)))
	rig.Must(t, processors.AddEventHandlers(cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: topic[cqrs.EventProcessorGenerateSubscribeTopicParams]("orders"), Marshaler: marshaler,
		OnHandle: func(params cqrs.EventProcessorOnHandleParams) error {
			return params.Handler.Handle(params.Message.Context(), params.Event)
		},
	}, cqrs.NewEventHandler("event", handle)))
	rig.Must(t, processors.AddEventGroup(cqrs.EventGroupProcessorConfig{
		GenerateSubscribeTopic: topic[cqrs.EventGroupProcessorGenerateSubscribeTopicParams]("orders"), Marshaler: marshaler,
	}, "group", cqrs.NewGroupEventHandler(handle)))
	rig.Must(t, s.Run())

	bus, err := cqrs.NewEventBusWithConfig(broker, cqrs.EventBusConfig{
		GeneratePublishTopic: topic[cqrs.GenerateEventPublishTopicParams]("orders"), Marshaler: marshaler,
	})
	rig.Must(t, err)
	rig.Must(t, errors.Join(bus.Publish(t.Context(), Order{}), bus.Publish(t.Context(), Order{Broken: true})))
	for _, name := range []string{"Order", "Stranger"} {
		undecodable := message.NewMessage(name, []byte("{"))
		undecodable.Metadata.Set("name", name)
		rig.Must(t, broker.Publish("orders", undecodable))
	}
	s.AwaitParked(8)
	s.AwaitHandled(4)

	const exhausted, permanent = "exhausted after 3", "permanent after 1"
	for handler, want := range map[string][]string{
		"command": {exhausted, permanent}, // Watermill acknowledges another handler's command.
		"event":   {exhausted, permanent, permanent},
		"group":   {exhausted, permanent, permanent},
	} {
		var got []string
		for _, letter := range rig.Letters(t, broker, "orders."+handler+".dlq") {
			rig.Equal(t, "handler", letter.Origin.Handler, handler)
			got = append(got, fmt.Sprint(letter.Reason, " after ", letter.Attempts))
		}
		slices.Sort(got)
		rig.Equal(t, handler, got, want)
	}

	calls := len(s.Record().Calls)
	rig.Replay(t, broker, "orders.event.dlq", deadletter.Exhausted, 1)
	s.AwaitHandled(5)
	rig.Equal(t, "calls for one handler's replay", len(s.Stop().Calls), calls+1)
}

func TestConfigsThatWouldBreakAPromiseAreRefused(t *testing.T) {
	broker := memory.New()
	defer broker.Close()
	processors := routercqrs.Processors{Router: rig.New(t, broker, router.Config{}).Router}
	handler := cqrs.NewEventHandler("event", handle)
	config := cqrs.EventProcessorConfig{GenerateSubscribeTopic: topic[cqrs.EventProcessorGenerateSubscribeTopicParams]("orders"), Marshaler: marshaler}

	rig.ErrorHas(t, processors.AddEventHandlers(config, handler, handler), "another handler has that name")
	config.SubscriberConstructor = func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) { return broker, nil }
	rig.ErrorHas(t, processors.AddEventHandlers(config, handler), "SubscriberConstructor")
	rig.ErrorHas(t, processors.AddCommandHandlers(cqrs.CommandProcessorConfig{AckCommandHandlingErrors: true}), "would drop")
}
