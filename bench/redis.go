package main

import (
	"context"
	"crypto/rand"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"
	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/redis"
)

// redisShare divides the backlogs, to keep a pass short.
const redisShare = 2

// redisClient has a connection for each of a peer's readers and writers.
func redisClient() *goredis.Client {
	options := get(goredis.ParseURL(*redisURL))
	options.PoolSize = 3 * *workers
	return goredis.NewClient(options)
}

// onRedis gives an entrant a fresh subscription. Durability is a setting of the server, so it is equal for all.
func onRedis(measure measure) float64 {
	ctx, client, topic := context.Background(), redisClient(), "bench-"+rand.Text()[:8]
	defer client.Close()
	defer func() { must(client.Del(ctx, get(client.Keys(ctx, "*"+topic+"*").Result())...).Err()) }()
	broker := get(redis.Open(ctx, client, redis.Config{}))
	defer broker.Close()
	must(broker.Declare(ctx, brokers.Subscription{Topic: topic}))
	return measure(broker, topic)
}

func watermillRedisPublisher() message.Publisher {
	return get(redisstream.NewPublisher(redisstream.PublisherConfig{Client: redisClient()}, watermill.NopLogger{}))
}

// runWatermillRedis has a subscription for each handler, since one handles one message at a time.
func (t *trial) runWatermillRedis(_ *brokers.Broker, topic string) float64 {
	publisher := watermillRedisPublisher()
	defer publisher.Close()
	subscriber := get(redisstream.NewSubscriber(redisstream.SubscriberConfig{
		Client: redisClient(), ConsumerGroup: "watermill", DisableIndefiniteInitialBlock: true,
	}, watermill.NopLogger{}))
	return t.runStockRouter(publisher, subscriber, topic, *workers)
}

func redisContests() (contests []contest) {
	enter := func(name string, measure measure) entrant {
		return entrant{name, func() float64 { return onRedis(measure) }}
	}
	for _, w := range workloads {
		drain := func(run func(*trial, *brokers.Broker, string) float64) measure {
			return func(broker *brokers.Broker, topic string) float64 {
				t := newTrial(w, w.messages/redisShare)
				fill(broker, topic, t.messages)
				return run(t, broker, topic)
			}
		}
		contests = append(contests, contest{w.name, "messages/s", []entrant{
			enter("Tailrace", drain((*trial).runTailrace)),
			enter("bare", drain((*trial).runBareRedis)),
			enter("watermill-redisstream", drain((*trial).runWatermillRedis)),
		}})
	}
	for _, p := range publishers {
		contests = append(contests, contest{p.name, "messages/s", []entrant{
			enter("Tailrace", p.tailrace),
			enter("bare", p.bareRedisRate),
			enter("watermill-redisstream", func(_ *brokers.Broker, topic string) float64 {
				publisher := watermillRedisPublisher()
				defer publisher.Close()
				return p.rateOf(publisher, topic)
			}),
		}})
	}
	return append(contests, letterContests(lettersOn(onRedis, tailraceLetterRates), lettersOn(onRedis, bareRedisLetterRates))...)
}
