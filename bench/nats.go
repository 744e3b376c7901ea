package main

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wjetstream "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/jetstream"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/nats" // nats://
)

// natsArena is a fresh subscription. Every entrant gets the same streams, so that their durability is equal.
type natsArena struct {
	broker *brokers.Broker
	js     jetstream.JetStream
	// topic also names its stream and its consumer.
	topic string
}

// inNATSArena gives a peer a parking stream like the one that Tailrace makes, but on a plain subject.
func inNATSArena[T any](forPeer bool, work func(natsArena) T) T {
	ctx, conn := context.Background(), get(nats.Connect(*natsURL))
	defer conn.Close()
	a := natsArena{get(brokers.Open(ctx, *natsURL)), get(jetstream.New(conn)), "bench-" + rand.Text()[:8]}
	defer func() {
		must(a.broker.Close())
		for name := range a.js.StreamNames(ctx).Name() {
			if strings.HasPrefix(name, a.topic) {
				must(a.js.DeleteStream(ctx, name))
			}
		}
	}()
	if forPeer {
		get(a.js.CreateStream(ctx, jetstream.StreamConfig{Name: a.topic + "-dlq", Subjects: []string{a.topic + ".dlq"}}))
	}
	must(a.broker.Declare(ctx, brokers.Subscription{Topic: a.topic}))
	return work(a)
}

func onNATS(m measure) float64 {
	return inNATSArena(false, func(a natsArena) float64 { return m(a.broker, a.topic) })
}

func watermillNATSPublisher() message.Publisher {
	return get(wjetstream.NewPublisher(wjetstream.PublisherConfig{URL: *natsURL, Logger: watermill.NopLogger{}}))
}

// quietClose disconnects before it closes a subscriber, which panics if a message arrives meanwhile.
type quietClose struct {
	message.Subscriber
	close func() error
}

func (s quietClose) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	return s.Subscriber.Subscribe(context.WithoutCancel(ctx), topic)
}

func (s quietClose) Close() error { return s.close() }

// runWatermillNATS is watermill-nats with a pull subscriber for each handler, and asynchronous
// acknowledgements. The server holds its retries, so that they block no subscriber.
func (t *trial) runWatermillNATS(a natsArena) float64 {
	conn, publisher := get(nats.Connect(*natsURL)), watermillNATSPublisher()
	defer publisher.Close()
	own := func(topic, _ string) jetstream.ConsumerConfig { return jetstream.ConsumerConfig{Name: topic} }
	subscriber := get(wjetstream.NewSubscriber(wjetstream.SubscriberConfig{
		Conn: conn, Logger: watermill.NopLogger{}, ResourceInitializer: wjetstream.ExistingConsumer(own, ""),
		AckAsync: true, NakDelay: wjetstream.NewStaticDelay(retryWait), ConsumeOptions: []jetstream.PullConsumeOpt{jetstream.PullMaxMessages(128)},
	}))
	quiet := quietClose{subscriber, sync.OnceValue(func() error {
		conn.Close()
		time.Sleep(50 * time.Millisecond)
		_ = subscriber.Close() // It complains of the closed connection.
		return nil
	})}
	if !t.flaky {
		return t.runStockRouter(publisher, quiet, a.topic, *workers)
	}
	r := message.NewDefaultRouter(nil)
	for range *workers {
		r.AddConsumerHandler(rand.Text(), a.topic, quiet, t.handleMessage)
	}
	defer runStock(r)()
	return t.rate()
}

// runBareNATS is nats.go by hand, with no features: one consumer, retries that the
// server holds, and pipelined confirms that hold no worker.
func (t *trial) runBareNATS(a natsArena) float64 {
	type copied struct {
		original jetstream.Msg
		confirm  jetstream.PubAckFuture
	}
	deliveries, copies := make(chan jetstream.Msg, *workers), make(chan copied, prefetch())
	var handlers, confirming sync.WaitGroup
	for range *workers {
		handlers.Go(func() {
			for msg := range deliveries {
				switch err := t.handle(msg.Headers().Get(idHeader)); {
				case err == nil:
					must(msg.Ack())
				case t.poison:
					copies <- copied{msg, get(a.js.PublishMsgAsync(&nats.Msg{Subject: a.topic + ".dlq", Header: msg.Headers(), Data: msg.Data()}))}
				default:
					must(msg.NakWithDelay(retryWait))
				}
			}
		})
	}
	confirming.Go(func() {
		for c := range copies {
			awaitStored(c.confirm)
			must(c.original.Ack())
			t.count()
		}
	})
	consumer := get(a.js.Consumer(context.Background(), a.topic, a.topic))
	flow := get(consumer.Consume(func(msg jetstream.Msg) { deliveries <- msg }, jetstream.PullMaxMessages(prefetch())))
	rate, closed := t.rate(), flow.Closed()
	flow.Drain()
	<-closed
	close(deliveries)
	handlers.Wait()
	close(copies)
	confirming.Wait()
	return rate
}

func awaitStored(confirm jetstream.PubAckFuture) {
	select {
	case <-confirm.Ok():
	case err := <-confirm.Err():
		must(err)
	}
}

func (a natsArena) publish(n int) {
	confirms := make([]jetstream.PubAckFuture, n)
	for i := range confirms {
		confirms[i] = get(a.js.PublishMsgAsync(&nats.Msg{Subject: a.topic, Header: nats.Header{idHeader: {"0"}}, Data: noise(i, *payloadSize)}))
	}
	for _, confirm := range confirms {
		awaitStored(confirm)
	}
}

// scan receives n letters, and reads none.
func (a natsArena) scan(n int, visit func(letter jetstream.Msg)) (seen int) {
	consumer := get(a.js.OrderedConsumer(context.Background(), a.topic+"-dlq", jetstream.OrderedConsumerConfig{}))
	letters := get(consumer.Messages(jetstream.PullMaxMessages(2000)))
	defer letters.Stop()
	for ; seen < n; seen++ {
		visit(get(letters.Next()))
	}
	return seen
}

// copy republishes every letter as it is, with pipelined confirms, and then purges them.
func (a natsArena) copy(n int) (copied int) {
	ctx, confirms := context.Background(), make(chan jetstream.PubAckFuture, 2000)
	go func() {
		defer close(confirms)
		a.scan(n, func(letter jetstream.Msg) {
			confirms <- get(a.js.PublishMsgAsync(&nats.Msg{Subject: a.topic, Header: letter.Headers(), Data: letter.Data()}))
		})
	}()
	for confirm := range confirms {
		awaitStored(confirm)
		copied++
	}
	must(get(a.js.Stream(ctx, a.topic+"-dlq")).Purge(ctx))
	return copied
}

func natsContests() []contest {
	drains := func(run func(*trial, natsArena) float64) func(workload) float64 {
		return func(w workload) float64 {
			return inNATSArena(true, func(a natsArena) float64 {
				t := newTrial(w)
				fill(a.broker, a.topic, t.messages)
				return run(t, a)
			})
		}
	}
	barePublishes := func(p publishLoad) float64 {
		return inNATSArena(true, func(a natsArena) float64 { return p.rate(a.publish) })
	}
	bareLetters := func() letterRates {
		return inNATSArena(true, func(a natsArena) letterRates {
			n := parkBacklog(a.broker, a.topic)
			return timeLetters(n, func() int { return a.scan(n, func(jetstream.Msg) {}) }, func() int { return a.copy(n) })
		})
	}
	fresh := venue(onNATS)
	return usualContests(40_000, fresh.tailrace(),
		rival{"bare", drains((*trial).runBareNATS), barePublishes, bareLetters},
		rival{"watermill-nats", drains((*trial).runWatermillNATS), fresh.publishes(watermillNATSPublisher), nil})
}
