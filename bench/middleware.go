package main

import (
	"runtime"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/tailrace-go/tailrace/middleware"
)

type cost struct{ nanoseconds, allocations float64 }

func costOf(handler message.HandlerFunc) cost {
	const calls = 200_000
	msg := message.NewMessage("1", noise(0, *payloadSize))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	began := time.Now()
	for range calls {
		get(handler(msg))
	}
	took := time.Since(began)
	runtime.ReadMemStats(&after)
	return cost{float64(took) / calls, float64(after.Mallocs-before.Mallocs) / calls}
}

// middlewareContests measure a message that succeeds, as on a stock router, with no broker.
func middlewareContests() (contests []contest) {
	publisher := gochannel.NewGoChannel(gochannel.Config{}, nil)
	succeed := func(*message.Message) ([]*message.Message, error) { return nil, nil }
	peer := figures(func() cost {
		return costOf(get(stock.PoisonQueue(publisher, "dlq"))(stock.Retry{MaxRetries: 4}.Middleware(stock.Recoverer(succeed))))
	})
	add := func(name string, handler message.HandlerFunc) {
		own := figures(func() cost { return costOf(handler) })
		row := func(unit string, pick func(cost) float64) contest {
			return contest{name, unit, []entrant{own("Tailrace", pick), peer("PoisonQueue, Retry and Recoverer", pick)}}
		}
		contests = append(contests,
			row("ns", func(c cost) float64 { return c.nanoseconds }), row("allocations", func(c cost) float64 { return c.allocations }))
	}
	poison, retry := get(middleware.Poison(middleware.PoisonConfig{Publisher: publisher})), get(middleware.Retry(middleware.RetryConfig{}))
	add("`Poison`, `Retry` and `Recover`", poison(retry(middleware.Recover(succeed))))
	add("`Stack`, which adds `Timeout`", get(middleware.Stack(middleware.Config{Publisher: publisher}))(succeed))
	return contests
}
