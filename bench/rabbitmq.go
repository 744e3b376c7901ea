package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"slices"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
)

func rabbitContests() []contest {
	fresh := venue(onRabbit)
	tailrace := fresh.tailrace()
	tailrace.letters = nil // The command's contests stand for these.
	contests := usualContests(40_000, tailrace,
		rival{"bare", drainsRabbit((*trial).runBare), bareRabbitRate, nil},
		rival{"tuned", tuned(*workers), func(p publishLoad) float64 {
			return fresh.publishes(func() message.Publisher { return watermillPublisher(p.callers) })(p)
		}, nil},
		rival{name: "stock", drains: stockDrains})
	if selected.MatchString("RabbitMQ clean/tuned") {
		best := bestSubscriberCount(clean)
		contests[0].entrants = append(contests[0].entrants, enterIf(fmt.Sprintf("tuned at a subscriber count of %d", best), tuned(best), clean)...)
	}
	return slices.Concat(contests, []contest{stragglerContest()}, timingContests(), commandContests())
}

func bareRabbitRate(p publishLoad) float64 {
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
}

// arena is a fresh subscription on RabbitMQ. Every entrant gets the same
// queues, so that their durability is equal.
type arena struct {
	url    string
	broker *brokers.Broker
	conn   *amqp.Connection
	queue  string
	dlq    string
}

func newArena(backlog int) *arena {
	a := newArenaOn(*rabbitURL, "bench-"+rand.Text()[:8])
	fill(a.broker, a.queue, backlog)
	return a
}

func newArenaOn(url, name string) *arena {
	ctx := context.Background()
	a := &arena{
		url: url, broker: get(rabbitmq.Open(ctx, rabbitmq.Config{URL: url, ClassicQueues: *classic})),
		conn: get(amqp.Dial(url)), queue: name, dlq: name + ".dlq",
	}
	must(a.broker.Declare(ctx, brokers.Subscription{Topic: name}))
	return a
}

func onRabbit(m measure) float64 {
	a := newArena(0)
	defer a.close()
	return m(a.broker, a.queue)
}

func (a *arena) awaitDepth(queue string, want int) {
	channel := get(a.conn.Channel())
	defer channel.Close()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		depth := get(channel.QueueDeclarePassive(queue, true, false, false, false, nil)).Messages
		if depth == want {
			return
		} else if time.Now().After(deadline) {
			log.Panicf("%s has %d messages, not %d", queue, depth, want)
		}
	}
}

// slotsInUse are the retry queues, in milliseconds, that the contests' waits lead to.
var slotsInUse = []int{750, 800, 900, 1000, 1100, 1200, 4000, 4300, 4600, 5000, 5500, 6000}

func (a *arena) close() {
	must(a.broker.Close())
	_ = a.conn.Close() // An entrant's last acknowledgement, on a channel that it has closed, may have cost the connection.
	channel, closeChannel := a.confirming()
	defer closeChannel()
	queues := []string{a.queue, a.dlq, a.queue + ".wait"}
	for _, ms := range slotsInUse {
		queues = append(queues, fmt.Sprintf("%s.retry.%dms", a.queue, ms))
	}
	for _, queue := range queues {
		get(channel.QueueDelete(queue, false, false, false))
	}
	for _, suffix := range []string{"", ".dlx", ".retry.hub"} {
		must(channel.ExchangeDelete(a.queue+suffix, false, false))
	}
}

const idHeader = "_watermill_message_uuid"

func publishing(id int, payload []byte) amqp.Publishing {
	return amqp.Publishing{Headers: amqp.Table{idHeader: strconv.Itoa(id)}, Body: payload, DeliveryMode: amqp.Persistent}
}

func copyOf(delivery *amqp.Delivery) amqp.Publishing {
	return amqp.Publishing{Headers: delivery.Headers, Body: delivery.Body, DeliveryMode: amqp.Persistent}
}

// confirming returns a channel in confirm mode, on a connection of its own.
func (a *arena) confirming() (_ *amqp.Channel, closeIt func()) {
	conn := get(amqp.Dial(a.url))
	channel := get(conn.Channel())
	must(channel.Confirm(false))
	return channel, func() { _ = conn.Close() }
}

func awaitConfirm(confirm *amqp.DeferredConfirmation) {
	if !confirm.Wait() {
		panic("RabbitMQ refused a message")
	}
}
