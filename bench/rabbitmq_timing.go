package main

import (
	"context"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func timingContests() []contest {
	bursts := figures(runBurst)
	figureOf := func(pick func(burst) float64) []entrant { return []entrant{bursts("Tailrace", pick)} }
	return []contest{
		{"burst of 1,000 retries: p99 lateness", "ms", figureOf(func(b burst) float64 { return percentile(b.lateness, 0.99) })},
		{"burst of 1,000 retries: least lateness", "ms", figureOf(func(b burst) float64 { return slices.Min(b.lateness) })},
		{"burst of 1,000 retries: busiest 200 ms", "%", figureOf(burst.busiestShare)},
		{"publish to handler when idle: p99", "ms", []entrant{{"Tailrace", idleTailrace}, {"bare", idleBare}}},
	}
}

type burst struct {
	lateness []float64
	arrivals []time.Time
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// runBurst fails 1,000 messages at once on a new subscription, with a 5 s wait.
func runBurst() (b burst) {
	const n = 1000
	a := newArena(n)
	defer a.close()
	var mu sync.Mutex
	var back sync.WaitGroup
	back.Add(n)
	due := map[string]time.Time{}
	config := router.Config{OnRetry: func(_ context.Context, letter deadletter.Letter, _ error) {
		mu.Lock()
		defer mu.Unlock()
		due[letter.MessageID] = letter.RetryAt
	}}
	route := router.Route{Topic: a.queue, Concurrency: *workers, Retry: middleware.RetryPolicy{MaxAttempts: 2, Initial: 5 * time.Second}}
	defer startRoute(a.broker, config, route, func(msg *message.Message) error {
		now := time.Now()
		if !middleware.AttemptFrom(msg.Context()).IsLast() {
			return errFailed
		}
		mu.Lock()
		defer mu.Unlock()
		b.lateness, b.arrivals = append(b.lateness, milliseconds(now.Sub(due[msg.UUID]))), append(b.arrivals, now)
		back.Done()
		return nil
	})()
	back.Wait()
	return b
}

func (b burst) busiestShare() float64 {
	arrivals, most := slices.SortedFunc(slices.Values(b.arrivals), time.Time.Compare), 0
	for i, first := range arrivals {
		most = max(most, sort.Search(len(arrivals), func(j int) bool { return arrivals[j].Sub(first) > 200*time.Millisecond })-i)
	}
	return 100 * float64(most) / float64(len(arrivals))
}

func idleLatency(publish func(), arrived <-chan time.Time) float64 {
	latencies := make([]float64, 500)
	for i := range latencies {
		time.Sleep(2 * time.Millisecond)
		began := time.Now()
		publish()
		latencies[i] = milliseconds((<-arrived).Sub(began))
	}
	return percentile(latencies, 0.99)
}

func idleTailrace() float64 {
	a, arrived := newArena(0), make(chan time.Time, 1)
	defer a.close()
	defer startRoute(a.broker, router.Config{}, router.Route{Topic: a.queue}, func(*message.Message) error {
		arrived <- time.Now()
		return nil
	})()
	return idleLatency(func() { fill(a.broker, a.queue, 1) }, arrived)
}

func idleBare() float64 {
	a, arrived := newArena(0), make(chan time.Time, 1)
	defer a.close()
	deliveries := get(get(a.conn.Channel()).Consume(a.queue, "", false, false, false, false, nil))
	go func() {
		for delivery := range deliveries {
			arrived <- time.Now()
			_ = delivery.Ack(false) // It fails only once the run is over.
		}
	}()
	out, closeOut := a.confirming()
	defer closeOut()
	payload := make([]byte, *payloadSize)
	return idleLatency(func() {
		awaitConfirm(get(out.PublishWithDeferredConfirm(a.queue, "", true, false, publishing(0, payload))))
	}, arrived)
}
