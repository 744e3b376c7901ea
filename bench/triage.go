package main

import (
	"context"
	"log"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

const letters = 30_000

// parkBacklog has a real route park a topic's backlog.
func parkBacklog(broker *brokers.Broker, topic string) (n int) {
	t := newTrial(workload{poison: true}, letters)
	fill(broker, topic, t.messages)
	t.patient = true
	t.runTailrace(broker, topic)
	return t.messages
}

func perSecond(n int, work func() int) float64 {
	began := time.Now()
	if done := work(); done != n {
		log.Panicf("%d of %d letters were seen", done, n)
	}
	return float64(n) / time.Since(began).Seconds()
}

func list(broker *brokers.Broker, queue string) (n int) {
	for _, err := range triage.Scan(context.Background(), broker, queue, triage.Filter{}) {
		must(err)
		n++
	}
	return n
}

func replay(broker *brokers.Broker, queue string) int {
	options := triage.ReplayOptions{Filter: triage.Filter{Reasons: []deadletter.Reason{deadletter.Permanent}}}
	return get(triage.Replay(context.Background(), broker, queue, options)).Replayed
}

func listRate(broker *brokers.Broker, topic string) float64 {
	return perSecond(parkBacklog(broker, topic), func() int { return list(broker, topic+".dlq") })
}

func replayRate(broker *brokers.Broker, topic string) float64 {
	return perSecond(parkBacklog(broker, topic), func() int { return replay(broker, topic+".dlq") })
}

func triageContests() []contest {
	enter := func(name string, work func(a *arena, n int) int) entrant {
		return entrant{name, func() float64 {
			a := newArena(0)
			defer a.close()
			n := parkBacklog(a.broker, a.queue)
			return perSecond(n, func() int { return work(a, n) })
		}}
	}
	return []contest{
		{"list", "letters/s", []entrant{enter("Tailrace", func(a *arena, _ int) int { return list(a.broker, a.dlq) }), enter("bare", bareScan)}},
		{"replay", "letters/s", []entrant{enter("Tailrace", func(a *arena, _ int) int { return replay(a.broker, a.dlq) }), enter("bare", bareCopy)}},
	}
}

// bareScan receives every letter, and reads none.
func bareScan(a *arena, n int) (seen int) {
	in := get(a.conn.Channel())
	defer in.Close()
	must(in.Qos(math.MaxUint16, 0, false))
	deliveries := get(in.Consume(a.dlq, "", false, false, false, false, nil))
	for ; seen < n; seen++ {
		<-deliveries
	}
	return seen
}

// bareCopy republishes every letter as it is, with pipelined confirms.
func bareCopy(a *arena, n int) (copied int) {
	const window = 2000
	out, closeOut := confirming()
	defer closeOut()
	in := get(a.conn.Channel())
	defer in.Close()
	must(in.Qos(window, 0, false))
	deliveries, confirms := get(in.Consume(a.dlq, "", false, false, false, false, nil)), make(chan *amqp.DeferredConfirmation, window)
	go func() {
		defer close(confirms)
		for range n {
			delivery := <-deliveries
			confirms <- get(out.PublishWithDeferredConfirm("", a.queue, true, false, copyOf(&delivery)))
		}
	}()
	for confirm := range confirms {
		awaitConfirm(confirm)
		if copied++; copied%(window/8) == 0 || copied == n {
			must(in.Ack(confirm.DeliveryTag, true))
		}
	}
	return copied
}
