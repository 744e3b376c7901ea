package main

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

const (
	retryWait = time.Second
	// timeLimit ends the run of a slow entrant, whose rate so far then counts.
	timeLimit = 2 * time.Second
	// A straggler is the first message of each thousand.
	stragglerEvery, stragglerTime = 1000, 2 * time.Second
)

var errFailed = errors.New("the handler failed")

// workload is what a handler does with a backlog.
type workload struct {
	name     string
	messages int
	work     time.Duration
	flaky    bool // every tenth message fails once
	poison   bool // every message is parked
	// stragglers take long, and are counted as they start, so that the rate is that of the others.
	stragglers bool
}

var (
	clean  = workload{name: "clean", messages: 100_000}
	waits  = workload{name: "io", messages: 25_000, work: 2 * time.Millisecond}
	flaky  = workload{name: "flaky", messages: 32_000, work: 2 * time.Millisecond, flaky: true}
	poison = workload{name: "poison", messages: 25_000, poison: true}

	workloads = []workload{clean, waits, flaky, poison}
)

func (w workload) atMost(messages int) workload {
	w.messages = min(w.messages, messages)
	return w
}

// prefetch is what every entrant may have unsettled: the window of a default route.
func prefetch() int { return max(64, 8**workers) }

// scaled bounds a backlog's bytes.
func scaled(messages int) int { return min(messages, 400<<20 / *payloadSize) }

// trial is one entrant's run of a workload. It counts first attempts, or for poison, confirmed letters.
type trial struct {
	workload
	seen    []atomic.Bool
	counted atomic.Int64
	begin   sync.Once
	began   chan time.Time
	done    chan struct{}
	// patient lifts the time limit.
	patient bool
}

func newTrial(w workload) *trial {
	w.messages = scaled(w.messages)
	return &trial{workload: w, seen: make([]atomic.Bool, w.messages), began: make(chan time.Time, 1), done: make(chan struct{})}
}

// handle is the handler of every entrant.
func (t *trial) handle(id string) error {
	t.begin.Do(func() { t.began <- time.Now() })
	n := get(strconv.Atoi(id))
	first := !t.seen[n].Swap(true)
	time.Sleep(t.work)
	if t.poison {
		return errFailed
	}
	if first {
		t.count()
	}
	if t.stragglers && n%stragglerEvery == 0 {
		select {
		case <-time.After(stragglerTime):
		case <-t.done:
		}
	}
	if t.flaky && first && n%10 == 9 {
		return errFailed
	}
	return nil
}

func (t *trial) handleMessage(msg *message.Message) error { return t.handle(msg.UUID) }

func (t *trial) count() {
	if t.counted.Add(1) == int64(t.messages) {
		close(t.done)
	}
}

// rate waits for the end, and returns messages per second since the first call.
func (t *trial) rate() float64 {
	began := <-t.began
	if t.patient {
		<-t.done
	}
	select {
	case <-t.done:
	case <-time.After(timeLimit):
	}
	return float64(t.counted.Load()) / time.Since(began).Seconds()
}

var noLog = slog.New(slog.DiscardHandler)

func (t *trial) route(topic string) router.Route {
	route := router.Route{Topic: topic, Concurrency: *workers, Retry: middleware.RetryPolicy{Initial: retryWait}}
	if t.poison {
		route.Rules = []middleware.Rule{middleware.PermanentIf(errFailed)}
	}
	return route
}

func (t *trial) runTailrace(broker *brokers.Broker, topic string) float64 {
	config := router.Config{OnPark: func(context.Context, deadletter.Letter, error) { t.count() }}
	defer startRoute(broker, config, t.route(topic), t.handleMessage)()
	return t.rate()
}

func startRoute(broker *brokers.Broker, config router.Config, route router.Route, handler func(*message.Message) error) (stop func()) {
	config.Logger = noLog
	r := get(router.New(broker, config))
	must(r.Handle(route, handler))
	return runRouter(r)
}

func runRouter(r *router.Router) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { must(r.Run(ctx)) })
	<-r.Running()
	return func() {
		cancel()
		running.Wait()
	}
}

var noisePool = sync.OnceValue(func() []byte {
	pool := make([]byte, 4<<20)
	get(rand.Read(pool))
	return pool
})

// noise returns the nth payload. It differs from its neighbours, or Kafka's compression would shrink a batch to nothing.
func noise(n, bytes int) []byte {
	pool := noisePool()
	if bytes >= len(pool) {
		return slices.Repeat(pool, bytes/len(pool)+1)[:bytes]
	}
	return pool[n*bytes%(len(pool)-bytes):][:bytes]
}

// fill publishes messages whose ids count from zero.
func fill(publisher message.Publisher, topic string, n int) {
	fillWith(publisher, topic, n, *payloadSize)
}

func fillWith(publisher message.Publisher, topic string, n, bytes int) {
	size := max(1, min(5000, 32<<20/bytes))
	for start := 0; start < n; start += size {
		batch := make([]*message.Message, min(size, n-start))
		for i := range batch {
			batch[i] = message.NewMessage(strconv.Itoa(start+i), noise(start+i, bytes))
			for h := range shape.headers {
				batch[i].Metadata.Set("x-header-"+strconv.Itoa(h), "a value of ordinary length")
			}
			if shape.keys > 0 {
				brokers.SetKey(batch[i], strconv.Itoa((start+i)%shape.keys))
			}
		}
		must(publisher.Publish(topic, batch...))
	}
}
