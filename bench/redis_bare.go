package main

import (
	"context"
	"strconv"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
)

// runBareRedis is go-redis by hand, with no features: one reader, and one writer
// that pipelines the copies and acknowledgements of whatever has finished.
// Its pipelines are transactions, which Redis flushes once.
func (t *trial) runBareRedis(_ *brokers.Broker, topic string) float64 {
	const group = "bare"
	client := redisClient()
	defer client.Close()
	ctx, stop := context.WithCancel(context.Background())
	must(client.XGroupCreate(ctx, topic, group, "0").Err())
	target := topic + ".dlq"
	var loops, handlers sync.WaitGroup
	if t.flaky {
		target = topic + ".wait"
		loops.Go(func() { returnBareRetries(ctx, client, target, topic) })
	}

	type outcome struct {
		goredis.XMessage
		failed bool
	}
	work, finished, freed := make(chan goredis.XMessage, prefetch()), make(chan outcome, prefetch()), make(chan int, prefetch())
	loops.Go(func() {
		defer close(work)
		for room := prefetch(); ctx.Err() == nil; {
			for len(freed) > 0 || room < prefetch()/4 {
				room += <-freed
			}
			streams, _ := client.XReadGroup(ctx, &goredis.XReadGroupArgs{ // It fails only when it is idle, or the run is over.
				Group: group, Consumer: group, Streams: []string{topic, ">"}, Count: int64(room), Block: 50 * time.Millisecond,
			}).Result()
			for _, stream := range streams {
				for _, entry := range stream.Messages {
					work <- entry
					room--
				}
			}
		}
	})
	for range *workers {
		handlers.Go(func() {
			for entry := range work {
				finished <- outcome{entry, t.handle(entry.Values[idHeader].(string)) != nil}
			}
		})
	}
	loops.Go(func() {
		for first := range finished {
			batch, pipe := []outcome{first}, client.TxPipeline()
			for len(finished) > 0 {
				batch = append(batch, <-finished)
			}
			freed <- len(batch)
			ids := make([]string, len(batch))
			for i, o := range batch {
				if ids[i] = o.ID; o.failed {
					pipe.XAdd(ctx, &goredis.XAddArgs{Stream: target, Values: o.Values})
				}
			}
			pipe.XAck(ctx, topic, group, ids...)
			if get(pipe.Exec(context.Background())); t.poison {
				for range batch {
					t.count()
				}
			}
		}
	})

	rate := t.rate()
	stop()
	handlers.Wait()
	close(finished)
	loops.Wait()
	return rate
}

func returnBareRetries(ctx context.Context, client *goredis.Client, waiting, topic string) {
	for tick := time.Tick(50 * time.Millisecond); ctx.Err() == nil; <-tick {
		moveEntries(client, waiting, topic, strconv.FormatInt(time.Now().Add(-retryWait).UnixMilli(), 10))
	}
}

func scanEntries(client *goredis.Client, stream, end string, visit func([]goredis.XMessage)) (n int) {
	for start := "-"; ; {
		page := get(client.XRangeN(context.Background(), stream, start, end, 1000).Result())
		if len(page) == 0 {
			return n
		}
		visit(page)
		n, start = n+len(page), "("+page[len(page)-1].ID
	}
}

// moveEntries deletes a page only once its copies are confirmed.
func moveEntries(client *goredis.Client, from, to, end string) int {
	ctx := context.Background()
	return scanEntries(client, from, end, func(page []goredis.XMessage) {
		pipe, ids := client.TxPipeline(), make([]string, len(page))
		for i, entry := range page {
			ids[i] = entry.ID
			pipe.XAdd(ctx, &goredis.XAddArgs{Stream: to, Values: entry.Values})
		}
		get(pipe.Exec(ctx))
		must(client.XDel(ctx, from, ids...).Err())
	})
}

func bareRedisLetterRates(broker *brokers.Broker, topic string) letterRates {
	client, n := redisClient(), parkBacklog(broker, topic)
	defer client.Close()
	return timeLetters(n,
		func() int { return scanEntries(client, topic+".dlq", "+", func([]goredis.XMessage) {}) },
		func() int { return moveEntries(client, topic+".dlq", topic, "+") })
}

func (p publishLoad) bareRedisRate(_ *brokers.Broker, topic string) float64 {
	ctx, client := context.Background(), redisClient()
	defer client.Close()
	entry := func(i int) *goredis.XAddArgs {
		return &goredis.XAddArgs{Stream: topic, Values: []any{idHeader, i, "payload", noise(i, *payloadSize)}}
	}
	return p.rate(func(n int) {
		if n == 1 {
			must(client.XAdd(ctx, entry(0)).Err())
			return
		}
		pipe := client.TxPipeline()
		for i := range n {
			pipe.XAdd(ctx, entry(i))
		}
		get(pipe.Exec(ctx))
	})
}
