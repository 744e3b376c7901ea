package nats_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wjetstream "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/jetstream"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	adapter "github.com/tailrace-go/tailrace/brokers/nats"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestWatermillNATSInBothDirections(t *testing.T) {
	url, broker, _ := setUp(t)
	s := rig.Start(t, broker, orders, rig.Succeed)
	publisher, err := wjetstream.NewPublisher(wjetstream.PublisherConfig{Conn: natstest.Dial(t, url).Conn, Logger: watermill.NopLogger{}})
	rig.Must(t, err)
	subscriber, err := wjetstream.NewSubscriber(wjetstream.SubscriberConfig{
		Conn: natstest.Dial(t, url).Conn, Logger: watermill.NopLogger{}, ResourceInitializer: wjetstream.GroupedConsumer("stock"),
	})
	rig.Must(t, err)
	stock, err := subscriber.Subscribe(t.Context(), "orders")
	rig.Must(t, err)

	for i, from := range []message.Publisher{publisher, broker} {
		sent := message.NewMessage("m", []byte("payload"))
		sent.Metadata = message.Metadata{"Zone": "eu", "empty": "", "accent": "é"}
		brokers.SetKey(sent, "k")
		rig.Must(t, from.Publish("orders", sent))
		got := rig.Receive(t, "a message for watermill-nats", stock)
		rig.Equal(t, "watermill-nats got the same", got.Equals(sent), true)
		got.Ack()
		rig.Equal(t, "Tailrace got", s.AwaitHandled(i + 1).Calls[i].Envelope, deadletter.Envelope{
			ID: "m", Key: []byte("k"), Payload: []byte("payload"),
			Headers: deadletter.Headers{{Name: "Zone", Value: "eu"}, {Name: "accent", Value: "é"}, {Name: "empty", Value: ""}},
		})
	}
}

func TestAStreamThatCoversTheSubjectIsAdopted(t *testing.T) {
	_, broker, plain := setUp(t)
	before := plain.Create(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"orders.>"}, MaxAge: time.Hour}).CachedInfo().Config
	plain.Store("orders.eu", nats.Header{"twice": {"1", "2"}}, []byte("plain"))
	plain.Store("orders.us", nil, nil)
	one := rig.Start(t, broker, router.Route{Topic: "orders.eu", Retry: rig.Quick}, failUntilReplayed)
	every := rig.Start(t, broker, router.Route{Topic: "orders.>", Retry: rig.Quick}, failUntilReplayed)
	record := one.AwaitParked(1)
	rig.Equal(t, "message", record.Calls[0].Envelope, deadletter.Envelope{
		Payload: []byte("plain"), Headers: deadletter.Headers{{Name: "twice", Value: "1"}, {Name: "twice", Value: "2"}},
	})
	one.AwaitLog("--max-age=0", 1)

	every.AwaitParked(2)
	rig.Replay(t, broker, "orders.>.dlq", deadletter.Exhausted, 2)
	subjects := map[string]int{}
	for _, call := range every.AwaitHandled(2).Calls {
		subjects[call.Envelope.Properties.RoutingKey]++
	}
	rig.Equal(t, "subjects", subjects, map[string]int{"orders.eu": 4, "orders.us": 4})
	rig.Equal(t, "the stream's settings", plain.Info("SHOP").Config, before)
	rig.Equal(t, "its messages, with no copy or letter among them", plain.Info("SHOP").State.Msgs, 2)

	rig.ErrorHas(t, broker.Publish("orders.*", message.NewMessage("m", nil)), "wildcard")
	_, err := triage.List(t.Context(), broker, "orders.us", triage.Filter{})
	rig.ErrorHas(t, err, "work queue")
}

func TestAnExistingConsumerCarriesOn(t *testing.T) {
	url, broker, plain := setUp(t)
	stream := plain.Create(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"orders"}})
	rig.Publish(t, broker, "orders", "done", "next")
	consumer, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "billing"})
	rig.Must(t, err)
	done, err := consumer.Next()
	rig.Must(t, err)
	rig.Must(t, done.DoubleAck(t.Context()))

	adopting := orders
	adopting.Queue = "billing"
	old, fresh := rig.Start(t, broker, adopting, rig.Succeed), rig.Start(t, rig.Open(t, url+"?start=end"), orders, rig.Succeed)
	rig.Publish(t, broker, "orders", "new")
	rig.Equal(t, "the adopted consumer's", old.AwaitHandled(2).HandledIDs(), []string{"new", "next"})
	rig.Equal(t, "those of one that starts at the end", fresh.AwaitHandled(1).Handled, []string{"new"})
}

func TestWhatCannotBeAdoptedIsRefused(t *testing.T) {
	_, broker, plain := setUp(t)
	stream := plain.Create(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"orders.eu", "orders.us"}})
	_, err := stream.CreatePushConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "push", DeliverSubject: "pushed"})
	rig.Must(t, err)
	for _, config := range []jetstream.ConsumerConfig{
		{Durable: "all", AckPolicy: jetstream.AckAllPolicy}, {Durable: "us", FilterSubject: "orders.us"}, {Durable: "bare", HeadersOnly: true},
	} {
		_, err := stream.CreateConsumer(t.Context(), config)
		rig.Must(t, err)
	}
	for cause, sub := range map[string]brokers.Subscription{
		"push consumer":    {Topic: "orders.eu", Queue: "push"},
		"one by one":       {Topic: "orders.eu", Queue: "all"},
		"does not receive": {Topic: "orders.eu", Queue: "us"},
		"no payloads":      {Topic: "orders.eu", Queue: "bare"},
		"only a part":      {Topic: "orders.*"},
		"does not hold":    {Topic: "SHOP"},
		"would loop":       {Topic: "orders.eu", Group: "g", DeadLetterQueue: "orders.eu"},
	} {
		rig.ErrorHas(t, broker.Declare(t.Context(), sub), cause)
	}
	if err := broker.Declare(t.Context(), brokers.Subscription{Topic: "t", Limits: brokers.Limits{MaxLength: 1}}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v, want ErrUnsupported", err)
	}
}

func TestOddNamesStayApart(t *testing.T) {
	_, broker, _ := setUp(t)
	long := strings.Repeat("/", 215)
	topics := []string{"a.b", "a~b", "a_b", "a b", "a%20b", "a..b", "../é", "a>", ">.a", "$JS.API.INFO", "_tailrace.due.a_b", "a.b+retry", long + "1", long + "2"}
	s := rig.New(t, broker, router.Config{})
	for _, topic := range topics {
		rig.Must(t, s.Router.Handle(router.Route{Topic: topic, Retry: rig.Quick}, rig.Fail(errDown)))
	}
	rig.Must(t, s.Run())
	for _, topic := range topics {
		rig.Publish(t, broker, topic, topic)
	}
	s.AwaitParked(len(topics))
	queues, err := broker.Driver().(driver.Inspector).Queues(t.Context())
	rig.Must(t, err)
	rig.Equal(t, "queues", len(queues), 2*len(topics))
	for _, topic := range topics {
		rig.Equal(t, "letter", rig.OnlyLetter(t, broker, topic+".dlq").MessageID, topic)
		rig.Equal(t, topic+" is listed", slices.ContainsFunc(queues, func(q driver.Queue) bool { return q.Name == topic }), true)
	}
}

func examine(t *testing.T, broker *brokers.Broker) (found []string) {
	t.Helper()
	findings, err := broker.Driver().(driver.Examiner).Examine(t.Context())
	rig.Must(t, err)
	for _, f := range findings {
		found = append(found, strings.Join([]string{string(f.Severity), f.Check, f.Subject}, " "))
	}
	slices.Sort(found)
	return found
}

func TestExamineFindsEachHole(t *testing.T) {
	_, broker, plain := setUp(t)
	declare(t, broker, brokers.Subscription{Topic: "sound"})
	rig.Equal(t, "findings on one server", examine(t, broker), []string{"note sync-interval sync_interval"})

	stream := plain.Create(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"orders"}, Storage: jetstream.MemoryStorage, MaxBytes: 1 << 20})
	_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "orders", MaxDeliver: 3, AckWait: time.Hour, InactiveThreshold: time.Hour})
	rig.Must(t, err)
	plain.Create(jetstream.StreamConfig{Name: "DEAD", Subjects: []string{"orders.dlq"}, MaxAge: time.Hour, MaxMsgs: 9, MaxMsgSize: 999, DenyDelete: true})
	plain.Create(jetstream.StreamConfig{Name: "POISON", Subjects: []string{"poison"}, Retention: jetstream.InterestPolicy, PersistMode: jetstream.AsyncPersistMode})
	plain.Create(jetstream.StreamConfig{Name: "UNRELATED", Subjects: []string{"metrics"}, MaxAge: time.Hour})
	warnings, err := broker.Driver().Declare(t.Context(), declare(t, broker, brokers.Subscription{Topic: "orders"}))
	rig.Must(t, err)
	rig.Equal(t, "warnings at start-up", len(warnings), 9)
	plain.DeleteQueue("sound")
	rig.Equal(t, "findings", examine(t, broker), []string{
		"error limits DEAD", "error max-deliver SHOP/orders", "error missing-consumer sound", "error retention DEAD", "error retention POISON",
		"note sync-interval sync_interval",
		"warning ack-wait SHOP/orders", "warning deny-delete DEAD", "warning inactive-threshold SHOP/orders", "warning limits SHOP",
		"warning memory-storage SHOP", "warning message-size DEAD", "warning persist-mode POISON",
	})
}

// Consumers of different streams may share a name, but their retries would then share a stream.
func TestAQueueServesOneStream(t *testing.T) {
	_, broker, plain := setUp(t)
	declare(t, broker, brokers.Subscription{Topic: "orders", Queue: "worker"})
	payments := brokers.Subscription{Topic: "payments", Queue: "worker"}
	rig.ErrorHas(t, broker.Declare(t.Context(), payments), "already", `"orders"`)
	rig.Equal(t, "consumers left behind", plain.Info("payments").State.Consumers, 0)
	rig.Must(t, plain.DeleteConsumer(t.Context(), "orders", "worker"))
	declare(t, broker, payments)
}

func TestSubjectsThatAreNoLongerUsedAreForgotten(t *testing.T) {
	_, other, plain := setUp(t)
	broker, err := adapter.New(t.Context(), plain.Conn, adapter.Config{})
	rig.Must(t, err)
	defer broker.Close()
	declare(t, other, brokers.Subscription{Topic: "orders.*"})
	const subjects = 50
	for _, id := range rig.IDs("m", subjects) {
		rig.Publish(t, broker, "orders."+id, id)
	}
	rig.Poll(t, "their subscriptions to end", func() bool {
		rig.Publish(t, broker, "orders.other", "m")
		return plain.Conn.NumSubscriptions() < subjects/5
	})
}
