package pubsub_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/pubsub"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/kafkatest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, kafkatest.SaramaMetrics) }

var errDown = errors.New("the dependency is down")

func wrap(t *testing.T, config pubsub.Config) *brokers.Broker {
	t.Helper()
	broker, err := pubsub.New(config)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

func goChannel(t *testing.T, config gochannel.Config) (*gochannel.GoChannel, *brokers.Broker) {
	t.Helper()
	channel := gochannel.NewGoChannel(config, nil)
	t.Cleanup(func() { rig.Must(t, channel.Close()) })
	return channel, wrap(t, pubsub.Config{Publisher: channel, Subscriber: channel})
}

func fates(msg *message.Message) error {
	if msg.UUID == "bad" || msg.UUID == "flaky" && middleware.AttemptFrom(msg.Context()).Number == 1 {
		return errDown
	}
	return nil
}

func TestGoChannel(t *testing.T) {
	for _, config := range []gochannel.Config{{}, {PreserveContext: true, OutputChannelBuffer: 10}} {
		synctest.Test(t, func(t *testing.T) {
			channel, broker := goChannel(t, config)
			parked, err := channel.Subscribe(t.Context(), "orders.dlq")
			rig.Must(t, err)
			s := rig.Start(t, broker, router.Route{Topic: "orders", Concurrency: 1}, fates)
			began := time.Now()
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			bad := message.NewMessageWithContext(ended, "bad", []byte("x"))
			brokers.SetKey(bad, "k")
			rig.Must(t, channel.Publish("orders", bad))
			rig.Publish(t, broker, "orders", "flaky")
			record := s.AwaitHandled(1)
			if time.Since(began) > 2*time.Second {
				t.Error("one message's wait held the only worker")
			}
			rig.ErrorHas(t, errors.New(record.Log), "a restart resets")

			msg := <-parked
			msg.Ack()
			letter := deadletter.Read(convert.ToEnvelope(msg), "orders.dlq")
			rig.Equal(t, "letter", []any{letter.MessageID, letter.Reason, letter.Attempts, letter.Origin.Broker, string(letter.Message.Key)},
				[]any{"bad", deadletter.Exhausted, deadletter.Count(5), "watermill:", "k"})
			rig.Equal(t, "attempts", s.Stop().Attempts("bad"), []int{1, 2, 3, 4, 5})
		})
	}
}

func TestWhatItCannotDoIsRefusedByName(t *testing.T) {
	_, broker := goChannel(t, gochannel.Config{})
	orders := brokers.Subscription{Topic: "orders"}
	_, listErr := triage.List(t.Context(), broker, "orders.dlq", triage.Filter{})
	_, statsErr := broker.Stats(t.Context(), orders)
	for name, err := range map[string]error{
		"list or replay": listErr,
		"count messages": statsErr,
		"Limits":         broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Limits: brokers.Limits{MaxLength: 1}}),
		"typed headers":  broker.Send(t.Context(), "orders", deadletter.Envelope{Headers: deadletter.Headers{{Name: "n", Value: 1}}}),
		"properties":     broker.Send(t.Context(), "orders", deadletter.Envelope{Properties: deadletter.Properties{Priority: 1}}),
	} {
		rig.ErrorHas(t, err, name)
		rig.Equal(t, name+" is unsupported", errors.Is(err, errors.ErrUnsupported), true)
	}
	rig.ErrorHas(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Group: "billing"}), "Groups", `"billing"`)
}

func TestWatermillKafka(t *testing.T) {
	cluster, topic := kafkatest.Require(t), rig.Topic()
	cluster.Dial(t).Create(topic, 1)
	seeds := []string{cluster.Address(0)}
	publisher, err := wkafka.NewPublisher(wkafka.PublisherConfig{Brokers: seeds, Marshaler: wkafka.DefaultMarshaler{}}, watermill.NopLogger{})
	rig.Must(t, err)
	defer publisher.Close()

	start := func(handler func(*message.Message) error) (s *rig.Service, stop func() rig.Record) {
		fromOldest := wkafka.DefaultSaramaSubscriberConfig()
		fromOldest.Consumer.Offsets.Initial = sarama.OffsetOldest
		subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{
			Brokers: seeds, ConsumerGroup: topic, Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: fromOldest,
			InitializeTopicDetails: &sarama.TopicDetail{NumPartitions: 1, ReplicationFactor: 1},
		}, watermill.NopLogger{})
		rig.Must(t, err)
		broker := wrap(t, pubsub.Config{Name: "kafka", Publisher: publisher, Groups: map[string]message.Subscriber{"billing": subscriber}})
		s = rig.Start(t, broker, router.Route{Topic: topic, Group: "billing", Retry: rig.Quick}, handler)
		return s, func() rig.Record {
			defer subscriber.Close()
			return s.Stop()
		}
	}
	rig.Publish(t, publisher, topic, "flaky", "bad", "good", "waiting")
	s, stop := start(func(msg *message.Message) error {
		if msg.UUID == "waiting" {
			return middleware.RetryAfter(errDown, time.Hour)
		}
		return fates(msg)
	})
	s.AwaitRetried(4)
	rig.Equal(t, "handled", stop().Handled, []string{"flaky", "good"})

	// Shutdown parked nothing and lost nothing, and the native adapter reads the letter.
	s, stop = start(fates)
	s.Await("the one that was waiting", func(r rig.Record) bool { return len(r.Attempts("waiting")) > 0 })
	stop()
	letter := rig.Letters(t, cluster.Open(t), topic+".billing.dlq")[0]
	rig.Equal(t, "letter", []any{letter.MessageID, letter.Reason, letter.Attempts}, []any{"bad", deadletter.Exhausted, deadletter.Count(3)})
}

// impatient takes its one message back after an acknowledgement deadline, as watermill-sql does.
type impatient struct{ message.Publisher }

func (impatient) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	out := make(chan *message.Message)
	deliver := func() (acked bool) {
		lease, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		msg := message.NewMessageWithContext(lease, "m", nil)
		select {
		case out <- msg:
		case <-lease.Done():
		}
		select {
		case <-msg.Acked():
			return true
		case <-lease.Done():
			return false
		}
	}
	go func() {
		for ctx.Err() == nil && !deliver() {
			continue
		}
	}()
	return out, nil
}

func TestAnAcknowledgementDeadlineDoesNotResetTheCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := impatient{gochannel.NewGoChannel(gochannel.Config{}, nil)}
		broker := wrap(t, pubsub.Config{Publisher: transport, Subscriber: transport})
		s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Fail(errDown))
		record := s.AwaitFor(time.Hour, "a letter", func(r rig.Record) bool { return len(r.Parked) > 0 })
		rig.Equal(t, "attempts", record.Attempts("m"), []int{1, 2, 3, 4, 5})
	})
}
