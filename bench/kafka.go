package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/kafka"
)

func kafkaSeeds() []string { return get(kafka.ParseURL(*kafkaURL)).Seeds }

func kafkaClient(options ...kgo.Opt) *kgo.Client {
	return get(kgo.NewClient(append(options, kgo.SeedBrokers(kafkaSeeds()...))...))
}

// newKafkaTopic has a partition for each handler, since watermill-kafka handles one message at a time on each.
func newKafkaTopic(settings map[string]*string) string {
	admin, topic := kadm.NewClient(kafkaClient(kgo.MetadataMinAge(50*time.Millisecond))), "bench-"+rand.Text()[:8]
	defer admin.Close()
	get(admin.CreateTopic(context.Background(), int32(*workers), 1, settings, topic)) //nolint:gosec // It is small.
	for poll := time.Tick(50 * time.Millisecond); ; <-poll {                          // Its partitions take a moment to open.
		if ends, err := admin.ListEndOffsets(context.Background(), topic); err == nil && ends.Error() == nil {
			return topic
		}
	}
}

func deleteKafkaTopics(prefix string) {
	admin, ctx := kadm.NewClient(kafkaClient()), context.Background()
	defer admin.Close()
	var own []string
	for name := range get(admin.ListTopics(ctx)) {
		if strings.HasPrefix(name, prefix) {
			own = append(own, name)
		}
	}
	get(admin.DeleteTopics(ctx, own...))
	get(admin.DeleteGroups(ctx, strings.TrimSuffix(prefix, ".")))
}

// onKafka gives an entrant a fresh topic and subscription.
func onKafka(settings map[string]*string, measure measure) float64 {
	topic := newKafkaTopic(settings)
	defer deleteKafkaTopics(topic)
	return subscribed(topic, nil, measure)
}

func onRoomyKafka(m measure) float64 {
	return onKafka(map[string]*string{"max.message.bytes": new(strconv.Itoa(largestPayload + 1<<20))}, m)
}

func subscribed(topic string, options []kgo.Opt, measure measure) float64 {
	broker := get(kafka.Open(context.Background(), kafka.Config{Seeds: kafkaSeeds(), Client: options}))
	defer broker.Close()
	must(broker.Declare(context.Background(), brokers.Subscription{Topic: topic}))
	return measure(broker, topic)
}

// kafkaBacklogs are filled topics, by their depth. Consuming leaves them as they are, so entrants share them.
var kafkaBacklogs = map[int]string{}

func deleteKafkaBacklogs() {
	for _, topic := range kafkaBacklogs {
		deleteKafkaTopics(topic)
	}
}

// kafkaBacklog spreads records without a key over all partitions, so that the peer can use them all.
func kafkaBacklog(n int) string {
	if kafkaBacklogs[n] == "" {
		kafkaBacklogs[n] = newKafkaTopic(nil)
		client := kafkaClient(kgo.RecordPartitioner(kgo.RoundRobinPartitioner()))
		defer client.Close()
		must(client.ProduceSync(context.Background(), kafkaRecords(kafkaBacklogs[n], n)...).FirstErr())
	}
	return kafkaBacklogs[n]
}

func kafkaRecords(topic string, n int) []*kgo.Record {
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Topic: topic, Value: noise(i, *payloadSize), Headers: []kgo.RecordHeader{{Key: idHeader, Value: []byte(strconv.Itoa(i))}}}
	}
	return records
}

// fetchClock dials for an entrant, and starts its trial's clock at the first fetch that brings
// some of the backlog. One fetch can bring half of it, before any handler is called.
type fetchClock struct{ *trial }

func (c fetchClock) Dial(network, address string) (net.Conn, error) {
	return c.DialContext(context.Background(), network, address)
}

func (c fetchClock) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	return &clockedConn{Conn: conn, trial: c.trial}, err
}

type clockedConn struct {
	net.Conn
	trial *trial
	// askedAt is set while the last request is a fetch.
	askedAt  atomic.Pointer[time.Time]
	answered atomic.Int64
}

func (c *clockedConn) Write(request []byte) (int, error) {
	const keyAt, fetchKey = 4, 1
	c.answered.Store(0)
	if c.askedAt.Store(nil); len(request) >= keyAt+2 && binary.BigEndian.Uint16(request[keyAt:]) == fetchKey {
		c.askedAt.Store(new(time.Now()))
	}
	return c.Conn.Write(request)
}

func (c *clockedConn) Read(answer []byte) (int, error) {
	const moreThanAnEmptyAnswer = 32 << 10
	n, err := c.Conn.Read(answer)
	if at := c.askedAt.Load(); at != nil && c.answered.Add(int64(n)) > moreThanAnEmptyAnswer {
		c.trial.begin.Do(func() { c.trial.began <- *at })
	}
	return n, err
}

func watermillKafkaPublisher() message.Publisher {
	config := wkafka.DefaultSaramaSyncPublisherConfig()
	config.Producer.RequiredAcks, config.Producer.Compression = sarama.WaitForAll, sarama.CompressionSnappy
	return get(wkafka.NewPublisher(
		wkafka.PublisherConfig{Brokers: kafkaSeeds(), Marshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config}, watermill.NopLogger{}))
}

func (t *trial) runWatermillKafka(_ *brokers.Broker, topic string) float64 {
	publisher, config := watermillKafkaPublisher(), wkafka.DefaultSaramaSubscriberConfig()
	defer publisher.Close()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Net.Proxy.Enable, config.Net.Proxy.Dialer = true, fetchClock{t}
	subscriber := get(wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: kafkaSeeds(), ConsumerGroup: rand.Text(), Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
	}, watermill.NopLogger{}))
	return t.runStockRouter(publisher, subscriber, topic, 1)
}

func drainsKafka(run func(*trial, *brokers.Broker, string) float64) func(workload) float64 {
	return func(w workload) float64 {
		t := newTrial(w)
		topic := kafkaBacklog(t.messages)
		defer deleteKafkaTopics(topic + ".")
		return subscribed(topic, []kgo.Opt{kgo.Dialer(fetchClock{t}.DialContext)}, func(broker *brokers.Broker, topic string) float64 {
			return run(t, broker, topic)
		})
	}
}

func kafkaContests() []contest {
	fresh := venue(func(m measure) float64 { return onKafka(nil, m) })
	// Publishers share a topic, as one with so many partitions takes longer to make than their run.
	shared := venue(func(m measure) float64 { return m(nil, kafkaBacklog(0)) })
	open := func() message.Publisher {
		return get(kafka.Open(context.Background(), kafka.Config{Seeds: kafkaSeeds()}))
	}
	barePublishes := func(p publishLoad) float64 { return p.bareKafkaRate(kafkaBacklog(0)) }
	return usualContests(clean.messages,
		rival{"Tailrace", drainsKafka((*trial).runTailrace), shared.publishes(open), fresh.letters(tailraceLetterRates)},
		rival{"bare", drainsKafka((*trial).runBareKafka), barePublishes, fresh.letters(bareKafkaLetterRates)},
		rival{"watermill-kafka", drainsKafka((*trial).runWatermillKafka), shared.publishes(watermillKafkaPublisher), nil})
}
