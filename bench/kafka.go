package main

import (
	"context"
	"crypto/rand"
	"strconv"
	"strings"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/kafka"
)

// onKafka gives an entrant a fresh subscription. Its topic has a partition for
// each handler, since watermill-kafka handles one message at a time on each.
func onKafka(settings map[string]*string, measure func(broker *brokers.Broker, topic string) float64) float64 {
	ctx, topic := context.Background(), "bench-"+rand.Text()[:8]
	client := get(kgo.NewClient(kgo.SeedBrokers(kafkaSeeds()...)))
	defer client.Close()
	admin := kadm.NewClient(client)
	get(admin.CreateTopic(ctx, int32(*workers), 1, settings, topic)) //nolint:gosec // It is small.
	defer func() {
		var own []string
		for name := range get(admin.ListTopics(kadm.WithAuthorizedOps(ctx))) {
			if strings.HasPrefix(name, topic) {
				own = append(own, name)
			}
		}
		get(admin.DeleteTopics(ctx, own...))
	}()
	broker := get(kafka.Open(ctx, kafka.Config{Seeds: kafkaSeeds()}))
	defer broker.Close()
	must(broker.Declare(ctx, brokers.Subscription{Topic: topic}))
	return measure(broker, topic)
}

func kafkaSeeds() []string { return get(kafka.ParseURL(*kafkaURL)).Seeds }

// fillEvenly spreads records without a key over all partitions, so that the peer can use them all.
func fillEvenly(topic string, n int) {
	client := get(kgo.NewClient(kgo.SeedBrokers(kafkaSeeds()...), kgo.RecordPartitioner(kgo.RoundRobinPartitioner())))
	defer client.Close()
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Topic: topic, Value: noise(i, *payloadSize), Headers: []kgo.RecordHeader{{Key: idHeader, Value: []byte(strconv.Itoa(i))}}}
	}
	must(client.ProduceSync(context.Background(), records...).FirstErr())
}

func watermillKafkaPublisher() message.Publisher {
	config := wkafka.DefaultSaramaSyncPublisherConfig()
	config.Producer.RequiredAcks, config.Producer.Compression = sarama.WaitForAll, sarama.CompressionSnappy
	return get(wkafka.NewPublisher(
		wkafka.PublisherConfig{Brokers: kafkaSeeds(), Marshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config}, watermill.NopLogger{}))
}

func (t *trial) runWatermillKafka(topic string) float64 {
	publisher, config := watermillKafkaPublisher(), wkafka.DefaultSaramaSubscriberConfig()
	defer publisher.Close()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	subscriber := get(wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: kafkaSeeds(), ConsumerGroup: topic, Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
	}, watermill.NopLogger{}))
	return t.runStockRouter(publisher, subscriber, topic, 1)
}

func kafkaContests() (contests []contest) {
	type measure = func(*brokers.Broker, string) float64
	add := func(name, unit string, tailrace, peer measure) {
		c := contest{"Kafka " + name, unit, []entrant{{"Tailrace", func() float64 { return onKafka(nil, tailrace) }}}}
		if peer != nil {
			c.entrants = append(c.entrants, entrant{"watermill-kafka", func() float64 { return onKafka(nil, peer) }})
		}
		contests = append(contests, c)
	}
	for _, w := range workloads {
		filled := func(topic string) *trial {
			t := newTrial(w, w.messages)
			fillEvenly(topic, t.messages)
			return t
		}
		add(w.name, "messages/s",
			func(broker *brokers.Broker, topic string) float64 { return filled(topic).runTailrace(broker, topic) },
			func(_ *brokers.Broker, topic string) float64 { return filled(topic).runWatermillKafka(topic) })
	}
	for _, p := range publishers {
		add(p.name, "messages/s",
			func(broker *brokers.Broker, topic string) float64 {
				return p.rate(func(n int) { fill(broker, topic, n) })
			},
			func(_ *brokers.Broker, topic string) float64 {
				publisher := watermillKafkaPublisher()
				defer publisher.Close()
				return p.rate(func(n int) { fill(publisher, topic, n) })
			})
	}
	add("list", "letters/s", listRate, nil)
	add("replay", "letters/s", replayRate, nil)
	return contests
}
