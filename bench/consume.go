package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp "github.com/rabbitmq/amqp091-go"
)

func prefetch() int { return max(64, 8**workers) }

func consumeContests() (contests []contest) {
	for _, w := range workloads {
		enter := func(name string, messages int, run func(*trial, *arena) float64) entrant {
			return entrant{name, func() float64 {
				t := newTrial(w, messages)
				a := newArena(t.messages)
				defer a.close()
				return run(t, a)
			}}
		}
		tuned := func(subscribers int) func(*trial, *arena) float64 {
			return func(t *trial, a *arena) float64 {
				return t.runWatermill(a, subscribers, prefetch()/subscribers, *workers)
			}
		}
		c := contest{w.name, "messages/s", []entrant{
			enter("Tailrace", w.messages, func(t *trial, a *arena) float64 { return t.runTailrace(a.broker, a.queue) }),
			enter("bare", w.messages, (*trial).runBare),
			enter("tuned", w.messages, tuned(*workers)),
			enter("stock", 10_000, func(t *trial, a *arena) float64 { return t.runWatermill(a, 1, 1, 0) }),
		}}
		if w.name == "clean" { // With nothing to wait for, fewer subscribers do better.
			c.entrants = append(c.entrants, enter("tuned with 4 subscribers", w.messages, tuned(4)))
		}
		contests = append(contests, c)
	}
	return contests
}

// adopted keeps watermill-amqp from declaring the arena's queue differently.
type adopted struct{}

func (adopted) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}

func (adopted) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }

func watermillConfig(prefetch, channelPool int) wamqp.Config {
	config := wamqp.NewDurableQueueConfig(*brokerURL)
	config.TopologyBuilder = adopted{}
	config.Consume.Qos.PrefetchCount = prefetch
	config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, channelPool
	return config
}

func (t *trial) runWatermill(a *arena, subscribers, prefetch, channelPool int) float64 {
	config := watermillConfig(prefetch, channelPool)
	publisher := get(wamqp.NewPublisher(config, watermill.NopLogger{}))
	defer publisher.Close()
	return t.runStockRouter(publisher, get(wamqp.NewSubscriber(config, watermill.NopLogger{})), a.queue, subscribers)
}

func (t *trial) runStockRouter(publisher message.Publisher, subscriber message.Subscriber, topic string, subscribers int) float64 {
	r := message.NewDefaultRouter(nil)
	if t.poison {
		r.AddMiddleware(t.countParked)
	}
	r.AddMiddleware(get(stock.PoisonQueue(publisher, topic+".dlq")))
	if !t.poison {
		r.AddMiddleware(stock.Retry{MaxRetries: 4, InitialInterval: retryWait, MaxInterval: time.Minute, Multiplier: 5}.Middleware)
	}
	r.AddMiddleware(stock.Recoverer)
	for i := range subscribers {
		r.AddConsumerHandler(fmt.Sprint(i), topic, subscriber, func(msg *message.Message) error { return t.handle(msg.UUID) })
	}
	var running sync.WaitGroup
	running.Go(func() { must(r.Run(context.Background())) })
	defer running.Wait()
	defer r.Close()
	return t.rate()
}

func (t *trial) countParked(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		_, err := h(msg)
		if err == nil {
			t.count()
		}
		return nil, err
	}
}

// runBare is amqp091-go by hand, with no features: one consumer, acknowledgements
// with multiple, and pipelined confirms that hold no worker.
func (t *trial) runBare(a *arena) float64 {
	out, closeOut := confirming()
	target := a.dlq
	if t.flaky {
		target = a.queue + ".wait"
		get(out.QueueDeclare(target, true, false, false, false, amqp.Table{
			"x-queue-type": "quorum", "x-message-ttl": retryWait.Milliseconds(), "x-overflow": "reject-publish",
			"x-dead-letter-exchange": "", "x-dead-letter-routing-key": a.queue, "x-dead-letter-strategy": "at-least-once",
		}))
	}
	in := get(a.conn.Channel())
	must(in.Qos(prefetch(), 0, false))
	deliveries := get(in.Consume(a.queue, "", false, false, false, false, nil))

	type copied struct {
		tag     uint64
		confirm *amqp.DeferredConfirmation
	}
	copies, finished := make(chan copied, prefetch()), make(chan uint64, prefetch())
	var handlers sync.WaitGroup
	for range *workers {
		handlers.Go(func() {
			for delivery := range deliveries {
				if id, _ := delivery.Headers[idHeader].(string); t.handle(id) == nil {
					finished <- delivery.DeliveryTag
				} else if confirm, err := out.PublishWithDeferredConfirm("", target, true, false, copyOf(&delivery)); err == nil {
					copies <- copied{delivery.DeliveryTag, confirm}
				}
			}
		})
	}
	go func() {
		defer close(finished)
		for c := range copies {
			if c.confirm.Wait() {
				if finished <- c.tag; t.poison {
					t.count()
				}
			}
		}
	}()
	go acknowledgeInOrder(in, finished)

	rate := t.rate()
	_ = in.Close()
	closeOut()
	handlers.Wait()
	close(copies)
	return rate
}

func acknowledgeInOrder(channel *amqp.Channel, finished <-chan uint64) {
	done := map[uint64]bool{}
	var contiguous, acked uint64
	for tag := range finished {
		for done[tag] = true; done[contiguous+1]; contiguous++ {
			delete(done, contiguous+1)
		}
		if int(contiguous-acked) >= prefetch()/8 {
			_ = channel.Ack(contiguous, true) // It fails only once the run is over.
			acked = contiguous
		}
	}
}
