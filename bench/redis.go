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
	broker := get(redis.New(ctx, client, redis.Config{}))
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

func redisContests() []contest {
	fresh := venue(onRedis)
	barePublishes := func(p publishLoad) float64 { return fresh(p.bareRedisRate) }
	return usualContests(50_000, fresh.tailrace(),
		rival{"bare", fresh.drains((*trial).runBareRedis), barePublishes, fresh.letters(bareRedisLetterRates)},
		rival{"watermill-redisstream", fresh.drains((*trial).runWatermillRedis), fresh.publishes(watermillRedisPublisher), nil})
}
