package main

import (
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/router"
)

const largestPayload = 8 << 20

func memoryContests(system string, fresh venue) (contests []contest) {
	for _, backlog := range []struct {
		name            string
		messages, bytes int
		work            time.Duration
	}{
		{"30,000 × 128 B", 30_000, 128, 0},
		{"1,000,000 × 128 B", 1_000_000, 128, 0},
		{"160 × 8 MiB, slow handler", 160, largestPayload, 300 * time.Millisecond},
	} {
		if system == "NATS" && backlog.bytes == largestPayload { // It is past max_payload.
			continue
		}
		contests = append(contests, contest{"memory, " + backlog.name, "MiB", []entrant{{"Tailrace", func() float64 {
			return fresh(func(broker *brokers.Broker, topic string) float64 {
				fillWith(broker, topic, backlog.messages, backlog.bytes)
				return peakHeap(broker, topic, backlog.messages, backlog.work)
			})
		}}}})
	}
	return contests
}

// peakHeap returns the most that any garbage collection found alive while a default route drained a backlog.
func peakHeap(broker *brokers.Broker, topic string, backlog int, work time.Duration) float64 {
	runtime.GC()
	var left atomic.Int64
	left.Store(int64(backlog))
	defer startRoute(broker, router.Config{}, router.Route{Topic: topic}, func(*message.Message) error {
		time.Sleep(work)
		left.Add(-1)
		return nil
	})()
	var peak uint64
	for sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}; left.Load() > 0; time.Sleep(2 * time.Millisecond) {
		metrics.Read(sample)
		peak = max(peak, sample[0].Value.Uint64())
	}
	return float64(peak) / (1 << 20)
}
