package rabbitmq_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var orders = router.Route{Topic: "orders", Retry: rig.Quick}

func stockPublisher(t *testing.T, config wamqp.Config) message.Publisher {
	t.Helper()
	config.Publish.ConfirmDelivery = true
	publisher, err := wamqp.NewPublisher(config, watermill.NopLogger{})
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, publisher.Close()) })
	return publisher
}

func stockSubscribe(t *testing.T, config wamqp.Config, topic string) <-chan *message.Message {
	t.Helper()
	subscriber, err := wamqp.NewSubscriber(config, watermill.NopLogger{})
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, subscriber.Close()) })
	messages, err := subscriber.Subscribe(context.Background(), topic)
	rig.Must(t, err)
	return messages
}

func failUntilReplayed(msg *message.Message) error {
	if middleware.AttemptFrom(msg.Context()).Replays == 0 {
		return errDown
	}
	return nil
}

func TestStockAndPlainProducersFeedARoute(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		s := rig.Start(t, host.Open(t), orders, rig.Succeed)
		tagged := message.NewMessage("pubsub", []byte("x"))
		tagged.Metadata.Set("tenant", "acme")
		rig.Must(t, stockPublisher(t, wamqp.NewDurablePubSubConfig(host.URL, nil)).Publish("orders", tagged))
		rig.Publish(t, stockPublisher(t, wamqp.NewDurableQueueConfig(host.URL)), "orders", "queue")
		plain := host.Dial(t)
		plain.Send("orders", "", amqp.Publishing{MessageId: "plain", Headers: amqp.Table{"n": int32(7), "list": []any{"a", true}}})
		plain.Send("", "orders", amqp.Publishing{Headers: amqp.Table{"_watermill_message_uuid": int32(1)}})

		metadata := map[string]message.Metadata{}
		for _, call := range s.AwaitHandled(4).Calls {
			metadata[call.ID] = call.Metadata
		}
		rig.Equal(t, "metadata by id", metadata, map[string]message.Metadata{
			"pubsub": {"tenant": "acme"}, "queue": {}, "plain": {"n": "7", "list": `["a",true]`}, "": {"_watermill_message_uuid": "1"},
		})
	})
}

func TestStockSubscribersReadWhatTailracePublishes(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.Open(t)
		for topic, config := range map[string]wamqp.Config{
			"by-exchange": wamqp.NewDurablePubSubConfig(host.URL, wamqp.GenerateQueueNameTopicNameWithSuffix("audit")),
			"by-queue":    wamqp.NewDurableQueueConfig(host.URL),
		} {
			messages := stockSubscribe(t, config, topic)
			sent := message.NewMessage("m", []byte("payload"))
			sent.Metadata.Set("tenant", "acme")
			for range 2 { // The second finds the way remembered.
				rig.Must(t, broker.Publish(topic, sent))
				got := rig.Receive(t, "a message", messages)
				rig.Equal(t, topic+": the message is the same", got.Equals(sent), true)
				got.Ack()
			}
		}

		// A new group gives the topic an exchange, which must not cut the bare queue off.
		host.Dial(t).Queue("legacy", nil)
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "legacy", Group: "audit"}))
		rig.Publish(t, broker, "legacy", "m")
		rig.Equal(t, "messages in the bare queue", host.Dial(t).Depth("legacy"), 1)
	})
}

func TestRestrictedUserOnExistingQueueBehindTopicExchange(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Exchange("events", amqp.ExchangeTopic)
		for _, queue := range []string{"billing", "audit"} {
			owner.Queue(queue, amqp.Table{"x-max-priority": int32(5)})
			owner.Bind(queue, "order.*", "events")
		}
		const own = `^billing(\..*)?$`
		restricted := host.As(t, `^billing\..*$`, own, own)
		withConfig, err := rabbitmq.OpenWatermill(t.Context(), wamqp.NewDurableTopicConfig(restricted.URL, "events", "billing"))
		rig.Must(t, err)
		defer withConfig.Close()

		broker := restricted.Open(t)
		for i, route := range []router.Route{
			{Topic: "events", Queue: "billing", Retry: rig.Quick},
			{Topic: "order.*", Broker: withConfig, Retry: rig.Quick},
		} {
			s := rig.Start(t, broker, route, failUntilReplayed)
			owner.Send("events", "invoice.sent", amqp.Publishing{MessageId: "not bound"})
			owner.Send("events", "order.created", amqp.Publishing{MessageId: "m"})
			s.AwaitParked(1)
			letter := rig.OnlyLetter(t, broker, "billing.dlq")
			rig.Equal(t, "origin", [3]string{letter.Origin.Queue, letter.Origin.Exchange, letter.Origin.RoutingKeys[0]},
				[3]string{"billing", "events", "order.created"})
			rig.Replay(t, broker, "billing.dlq", deadletter.Exhausted, 1)
			s.AwaitHandled(1)
			calls := s.Stop().Calls
			rig.Equal(t, "calls", len(calls), 4)
			for _, call := range calls {
				rig.Equal(t, "routing key", call.Envelope.Properties.RoutingKey, "order.created")
			}
			rig.Equal(t, "the other subscriber's messages", owner.Depth("audit"), i+1)
		}
	})
}

func TestOwnTopologyNeedsNoOtherRights(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		const own = `^orders(\.billing(\..*)?)?$`
		broker := host.As(t, own, own, own).Open(t)
		s := rig.Start(t, broker, router.Route{Topic: "orders", Group: "billing", Retry: rig.Quick}, failUntilReplayed)
		rig.Publish(t, broker, "orders", "m")
		s.AwaitParked(1)
		for range 5 {
			rig.OnlyLetter(t, broker, "orders.billing.dlq")
		}
		rig.Replay(t, broker, "orders.billing.dlq", deadletter.Exhausted, 1)
		rig.Equal(t, "warnings", strings.Count(s.AwaitHandled(1).Log, "weakens"), 0)
		rig.Equal(t, "queues", host.Names(t, "queues"),
			[]string{"orders.billing", "orders.billing.audit-trail", "orders.billing.dlq", "orders.billing.pause", "orders.billing.retry.20ms"})
		rig.Equal(t, "exchanges", host.Names(t, "exchanges"), []string{"orders", "orders.billing.dlx", "orders.billing.retry.hub"})
	})
}

func TestNewQueueOnExistingExchange(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Exchange("events", amqp.ExchangeTopic)
		s := rig.Start(t, broker, router.Route{Topic: "events", Group: "all", Retry: rig.Quick}, rig.Succeed)
		owner.Send("events", "any.key.at.all", amqp.Publishing{})
		s.AwaitHandled(1)

		owner.Exchange("commands", amqp.ExchangeDirect)
		rig.ErrorHas(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "commands"}), "direct", "OpenWatermill")
	})
}

func TestLockedDownBroker(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		locked := host.As(t, "^$", `^orders(\.retry\.hub)?$`, `^orders(\..*)?$`)
		start := func(host *rabbittest.Host) (*rig.Service, error) {
			s := rig.New(t, host.Open(t), router.Config{})
			rig.Must(t, s.Router.Handle(orders, func(msg *message.Message) error {
				switch middleware.AttemptFrom(msg.Context()).Number {
				case 1:
					return errDown
				case 2:
					return middleware.RetryAfter(errDown, 700*time.Millisecond)
				}
				return errDown
			}))
			return s, s.Run()
		}
		_, err := start(locked)
		rig.ErrorHas(t, err, "ACCESS_REFUSED", "declare=false")
		_, err = start(locked.With("declare=false"))
		rig.ErrorHas(t, err, "declaring is off", `"orders"`)

		admin := host.Open(t)
		rig.Must(t, admin.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
		_, err = start(locked.With("declare=false"))
		rig.ErrorHas(t, err, "orders.retry.20ms")
		slow := middleware.RetryPolicy{Waits: []time.Duration{200 * time.Millisecond}, NoJitter: true}
		rig.Must(t, admin.Declare(t.Context(), brokers.Subscription{Topic: "orders", RetryWaits: slow.Ranges()}))
		_, err = start(host.As(t, "^$", "^$", ".*").With("declare=false"))
		rig.ErrorHas(t, err, "ACCESS_REFUSED", "orders.retry.hub")

		// Its one slot serves the shorter wait once, and the longer one in several rounds.
		before := host.Names(t, "queues")
		s, err := start(locked.With("declare=false"))
		rig.Must(t, err)
		rig.Publish(t, admin, "orders", "m")
		calls := s.AwaitParked(1).Calls
		rig.Equal(t, "calls", len(calls), 3)
		for i, least := range []time.Duration{200 * time.Millisecond, 700 * time.Millisecond} {
			if waited := calls[i+1].At.Sub(calls[i].At); waited < least {
				t.Errorf("retry %d came after %v, before %v", i+1, waited, least)
			}
		}
		rig.Equal(t, "queues", host.Names(t, "queues"), before)
	})
}

func TestAdoptedQueuesThatBreakAPromiseSaySo(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		byDefault := "delivery limit"
		if host.IsV3() {
			byDefault = ""
		}
		for queue, adopted := range map[string]struct {
			args    amqp.Table
			warning string
		}{
			"classic": {nil, ""},
			"quorum":  {amqp.Table{"x-queue-type": "quorum"}, byDefault},
			"limited": {amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(3)}, "delivery limit"},
			"ttl":     {amqp.Table{"x-message-ttl": int32(60_000)}, "message TTL"},
			"bounded": {amqp.Table{"x-max-length": int32(5)}, "length limit"},
			"refuses": {amqp.Table{"x-max-length": int32(5), "x-overflow": "reject-publish"}, ""},
			"has-dlx": {amqp.Table{"x-message-ttl": int32(60_000), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "7"}, ""},
			"expires": {amqp.Table{"x-expires": int32(600_000)}, "set to expire"},
		} {
			owner.Queue(queue, adopted.args)
			log := rig.Start(t, broker, router.Route{Topic: queue, Retry: rig.Quick}, rig.Succeed).Stop().Log
			if adopted.warning == "" && log != "" || !strings.Contains(log, adopted.warning) {
				t.Errorf("%s: the log is %q, want a warning of %q", queue, log, adopted.warning)
			}
		}

		owner.Queue("orders.dlq", amqp.Table{"x-message-ttl": int32(60_000)})
		rig.Start(t, broker, orders, rig.Succeed).AwaitLog("removes letters by its message TTL", 1)
	})
}

func TestOldAndNewReplicasShareAQueueAndRollBack(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		config := wamqp.NewDurableQueueConfig(host.URL)
		config.Marshaler = rabbitmq.Marshaler{}
		fromOld := stockSubscribe(t, config, "orders")

		broker := host.Open(t)
		route := router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 100, Waits: []time.Duration{2 * time.Second}}}
		replica := rig.Start(t, broker, route, rig.Fail(errDown))
		ids := rig.IDs("m", 40)
		rig.Publish(t, stockPublisher(t, config), "orders", ids...)

		// The old replica holds one message at a time, so the new one gets all the rest.
		held := rig.Receive(t, "the old replica's share", fromOld)
		replica.Await("a retry of each", func(r rig.Record) bool { // On a slow machine, some are retried twice by then.
			retried := map[string]bool{held.UUID: true}
			for _, letter := range r.Retried {
				retried[letter.MessageID] = true
			}
			return len(retried) == len(ids)
		})
		replica.Stop()

		handled, retries := []string{held.UUID}, 0
		for held.Ack(); len(handled) < len(ids); held.Ack() {
			held = rig.Receive(t, "a retry after the rollback", fromOld)
			handled = append(handled, held.UUID)
			if held.Metadata["tailrace-attempts"] != "" {
				retries++
			}
		}
		slices.Sort(handled)
		rig.Equal(t, "handled by the old replica", handled, ids)
		rig.Equal(t, "retries among them", retries, len(ids)-1)
	})
}

// The adoption guide has services deploy the marshaler first because of this.
func TestOnlyOurMarshalerReadsXDeath(t *testing.T) {
	delivery := amqp.Delivery{Headers: amqp.Table{
		"_watermill_message_uuid": "m", "x-death": []any{amqp.Table{"count": int64(1)}}, "x-first-death-queue": "q",
		"x-delivery-count": int64(1), "n": int16(3), "CC": []any{"other"},
	}}
	_, err := wamqp.DefaultMarshaler{}.Unmarshal(delivery)
	rig.ErrorHas(t, err, "not a string")
	msg, err := rabbitmq.Marshaler{}.Unmarshal(delivery)
	rig.Must(t, err)
	rig.Equal(t, "id", msg.UUID, "m")
	rig.Equal(t, "metadata", msg.Metadata, message.Metadata{"n": "3"})
}

type pickyMarshaler struct{ wamqp.CorrelatingMarshaler }

func (m pickyMarshaler) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
	if string(delivery.Body) == "unreadable" {
		return nil, errors.New("cannot decrypt")
	}
	return m.CorrelatingMarshaler.Unmarshal(delivery)
}

func TestServicesOwnMarshaler(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		config := wamqp.NewDurablePubSubConfig(host.URL, wamqp.GenerateQueueNameTopicNameWithSuffix("billing"))
		config.Marshaler, config.Consume.Exclusive = pickyMarshaler{}, true
		broker, err := rabbitmq.OpenWatermill(t.Context(), config)
		rig.Must(t, err)
		defer broker.Close()
		s := rig.Start(t, broker, orders, rig.Fail(errDown))
		rig.Publish(t, broker, "orders", "m", "unreadable")
		s.AwaitParked(2)
		rig.Equal(t, "attempts", s.Stop().Attempts("m"), []int{1, 2, 3})

		messages, err := broker.Subscribe(t.Context(), "orders")
		rig.Must(t, err)
		rig.Publish(t, broker, "orders", "unreadable", "readable")
		rig.Equal(t, "a plain subscriber's message", rig.Receive(t, "a message", messages).UUID, "readable")

		var got []string
		for _, letter := range rig.Letters(t, broker, "orders_billing.dlq") {
			got = append(got, letter.Message.Properties.CorrelationID+" "+string(letter.Reason))
		}
		slices.Sort(got)
		rig.Equal(t, "letters", got, []string{"m exhausted", "unreadable permanent", "unreadable permanent"})
	})
}

func TestMiddlewareOnAStockSubscriberParksInTailrace(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		config := wamqp.NewDurablePubSubConfig(host.URL, wamqp.GenerateQueueNameTopicNameWithSuffix("billing"))
		config.Marshaler = rabbitmq.Marshaler{}
		subscriber, err := wamqp.NewSubscriber(config, watermill.NopLogger{})
		rig.Must(t, err)
		broker, parked, handled := host.Open(t), make(chan struct{}, 1), make(chan middleware.Attempt, 1)
		stack, err := middleware.Stack(middleware.Config{
			Publisher: broker, Queue: config.Queue.GenerateName, Retry: rig.Quick, Logger: rig.NoLog,
			OnPark: func(context.Context, deadletter.Letter, error) { parked <- struct{}{} },
		})
		rig.Must(t, err)
		rig.RunStock(t, stack, subscriber, "orders", func(msg *message.Message) error {
			err := failUntilReplayed(msg)
			if err == nil {
				handled <- middleware.AttemptFrom(msg.Context())
			}
			return err
		})
		rig.Publish(t, broker, "orders", "m")
		rig.Receive(t, "parking", parked)
		rig.Replay(t, broker, "orders_billing.dlq", deadletter.Exhausted, 1)
		rig.Equal(t, "the replay's attempt", rig.Receive(t, "the replay", handled).Number, 1)
	})
}
