package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/child"
	"github.com/tailrace-go/tailrace/internal/rig"
)

const (
	replicas  = 3
	batchSize = 50
	// streamTime is how long a round's messages take to publish. Its fault strikes in the second half.
	streamTime = 1200 * time.Millisecond
)

type fault struct {
	name   string
	inject func(*trial)
}

// trial is one run of the suite on one broker.
type trial struct {
	t      *testing.T
	random *rand.Rand
	spec   serviceSpec
	faults []fault
	// quiet is how long the broker may go without progress before the rest counts as lost.
	quiet time.Duration

	// producer meets the faults that the services do. operator is out of the proxy's reach.
	producer, operator *brokers.Broker
	ledger             *ledger
	// diary lists the faults, for a run that fails.
	diary    []string
	services [replicas]*child.Process
}

func newTrial(t *testing.T, url, operatorURL string, faults ...fault) *trial {
	t.Helper()
	open := func(url string) *brokers.Broker {
		broker, err := brokers.Open(t.Context(), url)
		rig.Must(t, err)
		t.Cleanup(func() { rig.Must(t, broker.Close()) })
		return broker
	}
	return &trial{
		t: t, random: rand.New(rand.NewPCG(*seed, 0)), //nolint:gosec // It is meant to repeat.
		spec:   serviceSpec{URL: url, Log: filepath.Join(t.TempDir(), "services.log")},
		faults: faults, quiet: time.Minute, producer: open(url), operator: open(operatorURL), ledger: newLedger(),
	}
}

// run publishes in rounds, with one fault in each. Every kind comes once before any comes again.
func (tr *trial) run(messages, faults int) audit {
	tr.t.Helper()
	rig.Must(tr.t, tr.operator.Declare(tr.t.Context(), brokers.Subscription{Topic: topic}))
	var deck []fault
	injected := map[string]int{}
	rounds := faults + 1
	tr.superviseServices()
	tr.round(0, messages/rounds, fault{"none, while the queues are created", func(*trial) {}})
	for round := 1; round < rounds; round++ {
		if len(deck) == 0 {
			deck = slices.Clone(tr.faults)
			tr.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		tr.superviseServices()
		tr.round(messages*round/rounds, messages*(round+1)/rounds, deck[0])
		injected[deck[0].name]++
		deck = deck[1:]
	}
	result := tr.settle()
	tr.t.Logf("seed %d, faults %v: %v", *seed, injected, result)
	return result
}

func (tr *trial) round(first, end int, f fault) {
	tr.t.Helper()
	ctx, cancel := context.WithTimeout(tr.t.Context(), 3*time.Minute)
	defer cancel()
	var publishing sync.WaitGroup
	publishing.Go(func() { tr.publish(ctx, first, end) })
	time.Sleep(streamTime/2 + time.Duration(tr.random.Int64N(int64(streamTime/2))))
	tr.diary = append(tr.diary, fmt.Sprintf("%s, from message %d: %s", time.Now().Format(time.TimeOnly), first, f.name))
	f.inject(tr)
	publishing.Wait()
	if ctx.Err() != nil {
		tr.t.Fatalf("publishing did not recover after: %s", f.name)
	}
	// The next fault should find the services at work, not still reconnecting.
	rig.Poll(tr.t, "the services to catch up after: "+f.name, func() bool {
		tr.superviseServices()
		stats, err := tr.stats()
		return err == nil && stats.Ready < batchSize
	})
}

func (tr *trial) publish(ctx context.Context, first, end int) {
	pace := time.NewTicker(streamTime * batchSize / time.Duration(end-first))
	defer pace.Stop()
	for ; first < end && ctx.Err() == nil; first += batchSize {
		<-pace.C
		batch := make(message.Messages, min(batchSize, end-first))
		for i := range batch {
			batch[i] = message.NewMessageWithContext(ctx, messageID(first+i), make([]byte, 256))
		}
		failed := false
		for tr.producer.Publish(topic, batch...) != nil && ctx.Err() == nil {
			failed = true
			time.Sleep(100 * time.Millisecond)
		}
		tr.ledger.write(func() {
			if tr.ledger.confirmed = append(tr.ledger.confirmed, batch.IDs()...); failed {
				tr.ledger.resent += len(batch)
			}
		})
	}
}

// superviseServices starts each replica that is not running.
func (tr *trial) superviseServices() {
	for i, service := range tr.services {
		if service != nil {
			select {
			case <-service.Done:
			default:
				continue
			}
		}
		tr.services[i] = child.Start(tr.t, tr.spec, func(id string) { tr.ledger.write(func() { tr.ledger.handled[id]++ }) })
	}
}

func (tr *trial) signalServices(signal os.Signal) {
	for _, service := range tr.services {
		_ = service.Signal(signal) // One that has ended is started again later.
	}
}

func (tr *trial) stats() (brokers.Stats, error) {
	ctx, cancel := context.WithTimeout(tr.t.Context(), 5*time.Second)
	defer cancel()
	return tr.operator.Stats(ctx, brokers.Subscription{Topic: topic, RetryWaits: policy.Ranges()})
}

// collectLetters moves the parking queue's letters to the ledger.
func (tr *trial) collectLetters() (collected int, err error) {
	err = tr.operator.Driver().Scan(tr.t.Context(), parkingQueue, driver.Take, func(page []deadletter.Envelope) (all []int, _ error) {
		for i, letter := range page {
			tr.ledger.write(func() { tr.ledger.parked[letter.ID]++ })
			all = append(all, i)
		}
		collected += len(page)
		return all, nil
	})
	return collected, err
}

// whileFrozenAndCollected stops the services while the parking queue is counted and
// then deleted. Letters that go with their queue are no loss of ours.
func (tr *trial) whileFrozenAndCollected(deleteQueue func()) {
	tr.t.Helper()
	tr.signalServices(syscall.SIGSTOP)
	defer tr.signalServices(syscall.SIGCONT)
	rig.Poll(tr.t, "the parking queue to be empty", func() bool {
		time.Sleep(150 * time.Millisecond) // for copies that are still in the sockets
		collected, err := tr.collectLetters()
		return err == nil && collected == 0
	})
	deleteQueue()
}

func (tr *trial) awaitEmptyQueues() {
	tr.t.Helper()
	rig.Poll(tr.t, "the queues to empty", func() bool {
		stats, err := tr.stats()
		return err == nil && stats.Ready+stats.Waiting == 0
	})
}

// settle waits until every message has ended, or nothing more does.
func (tr *trial) settle() audit {
	tr.t.Helper()
	open, since := -1, time.Now()
	for tick := time.NewTicker(250 * time.Millisecond); open != 0 && time.Since(since) < tr.quiet; <-tick.C {
		tr.superviseServices()
		_, _ = tr.collectLetters() // A deleted parking queue comes back only with its next letter.
		if now := len(tr.ledger.audit().lost); now != open {
			open, since = now, time.Now()
		}
	}
	// Duplicates, and letters that should not be, may still be on their way.
	tr.awaitEmptyQueues()
	tr.signalServices(syscall.SIGTERM)
	for _, service := range tr.services {
		rig.Receive(tr.t, "a service to stop", service.Done)
	}
	_, _ = tr.collectLetters()
	return tr.ledger.audit()
}

var killService = fault{"kill service", func(tr *trial) {
	for _, i := range tr.random.Perm(replicas)[:1+tr.random.IntN(replicas)] {
		tr.services[i].Kill()
	}
	tr.superviseServices()
}}
