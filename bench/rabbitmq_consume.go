package main

import (
	"log"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
)

type rabbitRun = func(*trial, *arena) float64

func drainsRabbit(run rabbitRun) func(workload) float64 {
	return func(w workload) float64 {
		t := newTrial(w)
		a := newArena(t.messages)
		defer a.close()
		return run(t, a)
	}
}

// tuned gives a slow workload the backlog that it can drain in about as long as the others.
func tuned(subscribers int) func(workload) float64 {
	return func(w workload) float64 {
		if w.flaky {
			w = w.atMost(3000)
		} else if w.poison {
			w = w.atMost(10_000)
		}
		return drainsRabbit(func(t *trial, a *arena) float64 {
			return t.runWatermill(a, subscribers, prefetch()/subscribers, *workers)
		})(w.atMost(30_000))
	}
}

func stockDrains(w workload) float64 {
	backlogs := map[string]int{clean.name: 1000, waits.name: 200, flaky.name: 21, poison.name: 200}
	return drainsRabbit(func(t *trial, a *arena) float64 { return t.runWatermill(a, 1, 1, 0) })(w.atMost(backlogs[w.name]))
}

// bestSubscriberCount tries each count once. With nothing to wait for, fewer than one for each handler do better.
func bestSubscriberCount(w workload) (best int) {
	fastest := 0.0
	for _, subscribers := range []int{1, 2, 4, 8, 16} {
		rate := tuned(subscribers)(w.atMost(15_000))
		if log.Printf("RabbitMQ %s, at a subscriber count of %d: %.0f", w.name, subscribers, rate); rate > fastest {
			best, fastest = subscribers, rate
		}
	}
	return best
}

// stragglerContest has handlers to spare. Of 64, the slow messages would soon hold half.
func stragglerContest() contest {
	steady := waits
	steady.messages = 40_000
	slowed := steady
	slowed.stragglers = true
	enter := func(name string, w workload) entrant {
		return entrant{name, func() float64 {
			defer set(workers, 512)()()
			return venue(onRabbit).tailrace().drains(w)
		}}
	}
	return contest{"io, with one message in 1,000 taking 2 s", "messages/s", []entrant{enter("Tailrace", slowed), enter("Tailrace with none slow", steady)}}
}

// adopted keeps watermill-amqp from declaring the arena's queue differently.
type adopted struct{}

func (adopted) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}

func (adopted) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }

func watermillConfig(prefetch, channelPool int) wamqp.Config {
	config := wamqp.NewDurableQueueConfig(*rabbitURL)
	config.TopologyBuilder = adopted{}
	config.Consume.Qos.PrefetchCount = prefetch
	config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, channelPool
	return config
}

func watermillPublisher(channelPool int) message.Publisher {
	return get(wamqp.NewPublisher(watermillConfig(1, channelPool), watermill.NopLogger{}))
}

func watermillSubscriber(prefetch int) message.Subscriber {
	return get(wamqp.NewSubscriber(watermillConfig(prefetch, 0), watermill.NopLogger{}))
}

func (t *trial) runWatermill(a *arena, subscribers, prefetch, channelPool int) float64 {
	publisher := watermillPublisher(channelPool)
	defer publisher.Close()
	return t.runStockRouter(publisher, watermillSubscriber(prefetch), a.queue, subscribers)
}

// runBare is amqp091-go by hand, with no features: one consumer, acknowledgements
// with multiple, and pipelined confirms that hold no worker.
func (t *trial) runBare(a *arena) float64 {
	out, closeOut := a.confirming()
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
