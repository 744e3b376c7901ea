package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
)

// arena is a fresh subscription on RabbitMQ. Every entrant gets the same
// queues, so that their durability is equal.
type arena struct {
	broker *brokers.Broker
	conn   *amqp.Connection
	queue  string
	dlq    string
}

func newArena(backlog int) *arena {
	ctx, name := context.Background(), "bench-"+rand.Text()[:8]
	a := &arena{
		broker: get(rabbitmq.Open(ctx, rabbitmq.Config{URL: *brokerURL, ClassicQueues: *classic})),
		conn:   get(amqp.Dial(*brokerURL)), queue: name, dlq: name + ".dlq",
	}
	must(a.broker.Declare(ctx, brokers.Subscription{Topic: name}))
	fill(a.broker, name, backlog)
	return a
}

// slotsInUse are the retry queues, in milliseconds, that the contests' waits lead to.
var slotsInUse = []int{750, 800, 900, 1000, 1100, 1200, 4000, 4300, 4600, 5000, 5500, 6000}

func (a *arena) close() {
	must(a.broker.Close())
	_ = a.conn.Close() // An entrant's last acknowledgement, on a channel that it has closed, may have cost the connection.
	channel, closeChannel := confirming()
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
func confirming() (_ *amqp.Channel, closeIt func()) {
	conn := get(amqp.Dial(*brokerURL))
	channel := get(conn.Channel())
	must(channel.Confirm(false))
	return channel, func() { _ = conn.Close() }
}

func awaitConfirm(confirm *amqp.DeferredConfirmation) {
	if !confirm.Wait() {
		panic("RabbitMQ refused a message")
	}
}
