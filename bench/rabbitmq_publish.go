package main

import (
	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"
)

func rabbitPublishContests() (contests []contest) {
	for _, p := range publishers {
		contests = append(contests, contest{p.name, "messages/s", []entrant{
			{"Tailrace", func() float64 { return onRabbit(p.tailrace) }},
			{"bare", func() float64 {
				a := newArena(0)
				defer a.close()
				out, closeOut := a.confirming()
				defer closeOut()
				return p.rate(func(n int) {
					confirms := make([]*amqp.DeferredConfirmation, n)
					for i := range confirms {
						confirms[i] = get(out.PublishWithDeferredConfirm(a.queue, "", true, false, publishing(i, noise(i, *payloadSize))))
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
				return p.rateOf(publisher, a.queue)
			}},
		}})
	}
	return contests
}
