package kafka_test

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/IBM/sarama"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/kafkatest"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// setUp gives a test the cluster, a plain client, and a route on a topic of its own.
func setUp(t *testing.T) (*kafkatest.Cluster, *kafkatest.Client, router.Route) {
	t.Helper()
	cluster := kafkatest.Require(t)
	t.Parallel()
	return cluster, cluster.Dial(t), router.Route{Topic: rig.Topic(), Retry: rig.Quick}
}

func failUntilReplayed(msg *message.Message) error {
	if middleware.AttemptFrom(msg.Context()).Replays == 0 {
		return errDown
	}
	return nil
}

func TestTakingOverFromWatermillKafka(t *testing.T) {
	cluster, plain, route := setUp(t)
	route.Group = rig.Topic()
	plain.Create(route.Topic, 1)
	seeds, fromOldest := []string{cluster.Address(0)}, wkafka.DefaultSaramaSubscriberConfig()
	fromOldest.Consumer.Offsets.Initial = sarama.OffsetOldest
	stockReads := func(id string) *message.Message {
		subscriber, err := wkafka.NewSubscriber(
			wkafka.SubscriberConfig{Brokers: seeds, ConsumerGroup: route.Group, Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: fromOldest}, watermill.NopLogger{})
		rig.Must(t, err)
		defer subscriber.Close()
		messages, err := subscriber.Subscribe(t.Context(), route.Topic)
		rig.Must(t, err)
		msg := rig.Receive(t, "a message", messages)
		rig.Equal(t, "the stock subscriber's message", msg.UUID, id)
		msg.Ack()
		rig.Receive(t, "its acknowledgement", msg.Context().Done())
		return msg
	}
	publisher, err := wkafka.NewPublisher(wkafka.PublisherConfig{Brokers: seeds, Marshaler: wkafka.DefaultMarshaler{}}, watermill.NopLogger{})
	rig.Must(t, err)
	defer publisher.Close()
	tagged := func(id string) *message.Message {
		msg := message.NewMessage(id, []byte(id))
		msg.Metadata.Set("tenant", "acme")
		return msg
	}

	rig.Must(t, publisher.Publish(route.Topic, tagged("before")))
	stockReads("before")
	rig.Must(t, publisher.Publish(route.Topic, tagged("during")))
	broker := cluster.Open(t)
	s := rig.Start(t, broker, route, rig.Succeed)
	s.AwaitHandled(1)
	record := s.Stop()
	rig.Equal(t, "handled, from the group's own offset", record.Handled, []string{"during"})
	rig.Equal(t, "metadata", record.Calls[0].Metadata, message.Metadata{"tenant": "acme"})

	rig.Must(t, broker.Publish(route.Topic, tagged("after")))
	rig.Equal(t, "the message is the same after a rollback", stockReads("after").Equals(tagged("after")), true)
}

func TestKeysLandWhereOtherProducersPutThem(t *testing.T) {
	cluster, plain, _ := setUp(t)
	const partitions = 7
	// What murmur2 gives for these keys in Kafka's Java client.
	javaHashes := map[string]int32{"21": -973932308, "foobar": -790332482, "abc": 479470107}
	for _, partitioner := range []string{"java", "sarama"} {
		topic := rig.Topic()
		plain.Create(topic, partitions)
		broker, want := cluster.With("partitioner="+partitioner).Open(t), map[string]int32{}
		for key, hash := range javaHashes {
			if want[key] = (hash & 0x7fffffff) % partitions; partitioner == "sarama" {
				var err error
				want[key], err = sarama.NewHashPartitioner(topic).Partition(&sarama.ProducerMessage{Key: sarama.StringEncoder(key)}, partitions)
				rig.Must(t, err)
			}
			msg := message.NewMessage("m", nil)
			brokers.SetKey(msg, key)
			rig.Must(t, broker.Publish(topic, msg))
		}
		got := map[string]int32{}
		for reader := cluster.Dial(t, kgo.ConsumeTopics(topic)); len(got) < len(want); {
			reader.PollFetches(t.Context()).EachRecord(func(r *kgo.Record) { got[string(r.Key)] = r.Partition })
		}
		rig.Equal(t, partitioner, got, want)
	}
}

func TestWhereANewGroupStarts(t *testing.T) {
	cluster, plain, route := setUp(t)
	plain.Create(route.Topic, 2)
	record := func(id string, age time.Duration) *kgo.Record {
		return &kgo.Record{Topic: route.Topic, Key: []byte("k"), Timestamp: time.Now().Add(-age),
			Headers: []kgo.RecordHeader{{Key: "_watermill_message_uuid", Value: []byte(id)}}}
	}
	plain.Send(record("old", 2*time.Hour), record("recent", time.Minute))
	anHourAgo := url.QueryEscape(time.Now().Add(-time.Hour).Format(time.RFC3339))
	for start, want := range map[string][]string{"earliest": {"old", "recent", "new"}, anHourAgo: {"recent", "new"}, "end": {"new"}} {
		route.Group = rig.Topic()
		s := rig.Start(t, cluster.With("start="+start).Open(t), route, rig.Succeed)
		defer func() { rig.Equal(t, start, s.AwaitHandled(len(want)).Handled, want) }()
	}
	plain.Send(record("new", 0))
}

func secureURL(cluster *kafkatest.Cluster, credentials, options string) string {
	return fmt.Sprintf("kafka://%s@%s?cacertfile=%s%s", credentials, cluster.Address(1), url.QueryEscape(filepath.Join(cluster.Dir, "cert.pem")), options)
}

func TestTLSAndSASL(t *testing.T) {
	cluster, _, _ := setUp(t)
	for _, options := range []string{"", "&sasl=scram-sha-512"} {
		secure := *cluster
		secure.URL = secureURL(cluster, "admin:secret", options+"&partitions=1")
		broker, topic := secure.Open(t), rig.Topic()
		s := rig.Start(t, broker, router.Route{Topic: topic, Retry: rig.Quick}, rig.Fail(errDown))
		rig.Publish(t, broker, topic, "m")
		s.AwaitParked(1)
		rig.Equal(t, "the broker's name", rig.OnlyLetter(t, broker, topic+".dlq").Origin.Broker, "kafka://"+cluster.Address(1))
		rig.Refused(t, secureURL(cluster, "admin:hunter2", options), "SASL_AUTHENTICATION_FAILED")
	}
	rig.Refused(t, "kafka://admin:hunter2@"+cluster.Address(1)+"?tls=true", "certificate")
	rig.Refused(t, "kafka://"+cluster.Address(1), "cannot connect")
}

func TestTopicsThatOperatorsCreated(t *testing.T) {
	cluster, admin, route := setUp(t)
	topic, app := route.Topic, *cluster
	app.URL = secureURL(cluster, "app:secret", "")
	allow := func(acls *kadm.ACLBuilder, operations ...kadm.ACLOperation) {
		t.Helper()
		created, err := admin.Admin.CreateACLs(context.Background(), acls.Allow("User:app").ResourcePatternType(kadm.ACLPatternPrefixed).Operations(operations...))
		rig.Must(t, err)
		rig.Must(t, created[0].Err)
	}
	var s *rig.Service
	var broker *brokers.Broker
	startFails := func(cause string) {
		t.Helper()
		rig.Poll(t, "the start-up to say: "+cause, func() bool { // ACLs take a moment to apply.
			broker = app.Open(t)
			s = rig.New(t, broker, router.Config{})
			rig.Must(t, s.Router.Handle(route, failUntilReplayed))
			err := s.Run()
			return err == nil && cause == "" || err != nil && cause != "" && strings.Contains(err.Error(), cause)
		})
	}
	admin.Create(topic, 4)
	startFails("may not describe")
	allow(kadm.NewACLs().Topics(topic), kadm.OpRead)
	startFails("is missing, and cannot be created")
	for _, suffix := range []string{".retry.short", ".retry.medium", ".retry.long", ".replay", ".dlq", ".journal"} {
		admin.Create(topic+suffix, 1) // with fewer partitions than the source
	}
	admin.Create(topic+".tailrace", 3, "cleanup.policy=compact")
	admin.Create(topic+".audit-trail", 1, "retention.ms=-1")
	admin.Create(topic+".dlq.removed", 1, "retention.ms=-1")
	startFails("may not write")
	allow(kadm.NewACLs().Topics(topic), kadm.OpWrite, kadm.OpDescribeConfigs)
	startFails("GROUP_AUTHORIZATION_FAILED")
	allow(kadm.NewACLs().Groups(topic), kadm.OpRead)
	startFails("")
	s.AwaitLog("discards unhandled records by its retention", 5)

	for _, id := range rig.IDs("m", 12) {
		admin.Send(&kgo.Record{Topic: topic, Key: []byte(id)}) // tombstones
	}
	rig.Publish(t, broker, topic, "without a key")
	s.AwaitParked(13)
	rig.Replay(t, broker, topic+".dlq", deadletter.Exhausted, 13)
	s.AwaitHandled(13)
	rig.Equal(t, "letters, as another operator sees them", len(rig.Letters(t, cluster.Open(t), topic+".dlq")), 0)

	operator := app.Open(t).Driver().(operations)
	for _, paused := range []bool{true, false} {
		rig.Must(t, operator.SetPaused(t.Context(), topic, paused))
		got, err := broker.Driver().(operations).Paused(t.Context(), topic)
		rig.Must(t, err)
		rig.Equal(t, "paused", got, paused)
	}
	rig.Equal(t, "the queues that this user sees", len(queuesOf(t, operator, topic)), 3)
}

func TestOneServiceOnRabbitMQAndKafka(t *testing.T) {
	cluster, _, route := setUp(t)
	old, current := rabbittest.NewHost(t, rabbittest.Require(t), "rabbitmq").Open(t), cluster.Open(t)
	s := rig.New(t, current, router.Config{})
	for _, route.Broker = range []*brokers.Broker{old, current} {
		rig.Must(t, s.Router.Handle(route, failUntilReplayed))
	}
	rig.Must(t, s.Run())
	rig.Publish(t, old, route.Topic, "old")
	rig.Publish(t, current, route.Topic, "current")
	s.AwaitParked(2)
	for id, broker := range map[string]*brokers.Broker{"old": old, "current": current} {
		letter := rig.OnlyLetter(t, broker, route.Topic+".dlq")
		rig.Equal(t, "letter", []any{letter.MessageID, letter.Attempts, letter.Origin.Broker}, []any{id, deadletter.Count(3), broker.String()})
		rig.Replay(t, broker, route.Topic+".dlq", deadletter.Exhausted, 1)
	}
	rig.Equal(t, "handled", s.AwaitHandled(2).HandledIDs(), []string{"current", "old"})
}
