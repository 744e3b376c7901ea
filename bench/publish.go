package main

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"
)

const publishTime = 1500 * time.Millisecond

type publishLoad struct {
	name           string
	callers, batch int
}

var publishers = []publishLoad{{"publish: one caller", 1, 1}, {"publish: 64 callers", 64, 1}, {"publish: batches of 500", 1, 500}}

// rate has each caller publish batches, waiting for each batch's confirms.
func (p publishLoad) rate(publish func(n int)) float64 {
	var published atomic.Int64
	var callers sync.WaitGroup
	began := time.Now()
	for range p.callers {
		callers.Go(func() {
			for time.Since(began) < publishTime {
				publish(p.batch)
				published.Add(int64(p.batch))
			}
		})
	}
	callers.Wait()
	return float64(published.Load()) / time.Since(began).Seconds()
}

func publishContests() (contests []contest) {
	for _, p := range publishers {
		contests = append(contests, contest{p.name, "messages/s", []entrant{
			{"Tailrace", func() float64 {
				a := newArena(0)
				defer a.close()
				return p.rate(func(n int) { fill(a.broker, a.queue, n) })
			}},
			{"bare", func() float64 {
				a := newArena(0)
				defer a.close()
				out, closeOut := confirming()
				defer closeOut()
				return p.rate(func(n int) {
					payload, confirms := make([]byte, *payloadSize), make([]*amqp.DeferredConfirmation, n)
					for i := range confirms {
						confirms[i] = get(out.PublishWithDeferredConfirm(a.queue, "", true, false, publishing(i, payload)))
					}
					for _, confirm := range confirms {
						awaitConfirm(confirm)
					}
				})
			}},
			{"tuned", func() float64 {
				a := newArena(0)
				defer a.close()
				publisher := get(wamqp.NewPublisher(watermillConfig(1, p.callers), watermill.NopLogger{}))
				defer publisher.Close()
				return p.rate(func(n int) { fill(publisher, a.queue, n) })
			}},
		}})
	}
	return contests
}
