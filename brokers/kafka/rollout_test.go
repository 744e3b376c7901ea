package kafka_test

import (
	"strconv"
	"testing"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

func TestARouteSharesItsGroupWithWatermillKafka(t *testing.T) {
	cluster, plain, route := setUp(t)
	route.Group, route.IgnoreKeys = rig.Topic(), true // Keys reach both partitions, and retries the retry topics.
	plain.Create(route.Topic, 2)
	fromOldest := wkafka.DefaultSaramaSubscriberConfig()
	fromOldest.Consumer.Offsets.Initial = sarama.OffsetOldest
	subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: []string{cluster.Address(0)}, ConsumerGroup: route.Group, Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: fromOldest,
	}, watermill.NopLogger{})
	rig.Must(t, err)
	defer subscriber.Close()
	stock, err := subscriber.Subscribe(t.Context(), route.Topic)
	rig.Must(t, err)
	broker := cluster.Open(t)
	rig.Publish(t, broker, route.Topic, "before")
	rig.Receive(t, "the stock subscriber's first message", stock).Ack()
	go func() {
		for msg := range stock {
			msg.Ack()
		}
	}()

	s := rig.Start(t, broker, route, func(msg *message.Message) error {
		if middleware.AttemptFrom(msg.Context()).Number == 1 {
			return errDown
		}
		return nil
	})
	sent := 0
	rig.Poll(t, "the route to handle a retry", func() bool {
		msg := message.NewMessage("during", nil)
		sent++
		brokers.SetKey(msg, strconv.Itoa(sent))
		rig.Must(t, broker.Publish(route.Topic, msg))
		return len(s.Record().Handled) > 0
	})
}
