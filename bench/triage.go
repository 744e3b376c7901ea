package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"math"
	"strconv"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

const letters = 20_000

func parkBacklog(broker *brokers.Broker, topic string) (n int) {
	return storeLetters(broker, topic, letters)
}

// storeLetters has a real route park one message, and stores the rest in its image.
func storeLetters(broker *brokers.Broker, topic string, n int) int {
	const batch = 5000
	ctx, t := context.Background(), newTrial(poison.atMost(1))
	fill(broker, topic, 1)
	parked := make(chan deadletter.Letter, 1)
	config := router.Config{OnPark: func(_ context.Context, letter deadletter.Letter, _ error) { parked <- letter }}
	stop := startRoute(broker, config, t.route(topic), t.handleMessage)
	letter := <-parked
	stop()

	n = scaled(n)
	to := driver.Destination{Kind: driver.ToParking, Subscription: get(brokers.Subscription{Topic: topic}.Resolve(broker.Driver()))}
	for start := 1; start < n; start += batch {
		copies := make([]deadletter.Envelope, min(batch, n-start))
		for i := range copies {
			letter.ID, letter.Message.ID = fmt.Sprintf("%016x", start+i), strconv.Itoa(start+i)
			letter.Message.Payload = noise(start+i, *payloadSize)
			copies[i], _ = letter.Encode(math.MaxInt)
		}
		must(cmp.Or(broker.Driver().Send(ctx, to, copies)...))
	}
	return n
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
	options := triage.ReplayOptions{Filter: triage.Filter{Reasons: []deadletter.Reason{deadletter.Permanent}}, Canary: triage.CanaryOff, MaxBacklog: 1 << 30}
	return get(triage.Replay(context.Background(), broker, queue, options)).Replayed
}

// letterRates are those of one queue that is listed, and then replayed.
type letterRates struct{ list, replay float64 }

const bareAfterScan = "bare after a scan"

// replayAfterList is the rate of a copy that first reads everything, as Tailrace does for its plan.
func (r letterRates) replayAfterList() float64 { return 1 / (1/r.list + 1/r.replay) }

// timeLetters takes functions that return how many of the n letters they saw.
func timeLetters(n int, list, replay func() int) letterRates {
	return letterRates{perSecond(n, list), perSecond(n, replay)}
}

func tailraceLetterRates(broker *brokers.Broker, topic string) letterRates {
	queue := topic + ".dlq"
	return timeLetters(parkBacklog(broker, topic), func() int { return list(broker, queue) }, func() int { return replay(broker, queue) })
}
