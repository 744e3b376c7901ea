package isolation

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	// patience bounds the wait for the journal. Past it a message runs unrecorded,
	// because consuming may be what the broker needs, as under a memory alarm.
	patience = 10 * time.Second
	// respite is how long nothing waits for a journal that has failed.
	respite   = 20 * time.Second
	closeTime = time.Second
	// endTime bounds the tries at storing a run's end, which a broker's restart may delay.
	endTime = 5 * time.Minute
)

// record is version 1 of the journal's format. Readers skip versions and events that they do not know.
type record struct {
	Version int    `json:"v"`
	Event   event  `json:"event"`
	Message string `json:"message"` // its fingerprint
	Process string `json:"process"`
	// Number tells a process's starts apart.
	Number   uint64          `json:"n,omitempty"`
	Progress intake.Progress `json:"progress,omitzero"`
}

type event string

const (
	started     event = "start"
	startedSolo event = "solo"
	ended       event = "end"

	// These are about retries in place. asked changes nothing; it is there to be read back.
	retried event = "retry"
	asked   event = "ask"
	settled event = "settled"
)

var (
	errNoAnswer = errors.New("no answer from the broker")
	thisProcess = rand.Text()[:12]
	lastNumber  atomic.Uint64
)

// evidence is what the journal has on a message.
type evidence struct {
	// runs counts the other processes that started it and never ended it.
	runs, soloRuns int
	progress       intake.Progress
}

// docket is the state that the records add up to, by message.
type docket struct {
	// runs has the processes with an open run, and whether that run was solo.
	runs     map[string]map[string]bool
	progress map[string]intake.Progress
}

func (d docket) apply(r record) {
	switch r.Event {
	case started, startedSolo:
		if d.runs[r.Message] == nil {
			d.runs[r.Message] = map[string]bool{}
		}
		d.runs[r.Message][r.Process] = d.runs[r.Message][r.Process] || r.Event == startedSolo
	case ended: // It ran to its end once, so it is no killer.
		delete(d.runs, r.Message)
	case retried:
		d.progress[r.Message] = r.Progress
	case settled:
		delete(d.progress, r.Message)
	default:
	}
}

func (d docket) against(message string) evidence {
	e := evidence{progress: d.progress[message]}
	for process, solo := range d.runs[message] {
		if process == thisProcess { // which is evidently alive
			continue
		}
		if e.runs++; solo {
			e.soloRuns++
		}
	}
	return e
}

type journal struct {
	store driver.Journal
	sub   driver.Subscription
	log   *slog.Logger

	open    context.Context //nolint:containedctx // It is the journal's lifetime.
	shut    context.CancelFunc
	tailing sync.WaitGroup
	ending  sync.WaitGroup

	mu sync.Mutex
	// tail is the running tail's lifetime, or nil. The first redelivery starts it.
	tail context.Context //nolint:containedctx // See above.
	// readBack has the starts that wait to be read back, by number.
	readBack map[uint64]chan<- evidence
	failedAt time.Time
}

func newJournal(store driver.Journal, sub driver.Subscription, log *slog.Logger) *journal {
	j := &journal{store: store, sub: sub, log: log, readBack: map[uint64]chan<- evidence{}}
	j.open, j.shut = context.WithCancel(context.Background())
	return j
}

func (j *journal) append(ctx context.Context, r record) error {
	r.Version, r.Process = 1, thisProcess
	encoded, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return j.store.Append(ctx, j.sub, encoded)
}

// start records an event, such as the start of a run. Reading that record back proves that every earlier one has been seen.
func (j *journal) start(ctx context.Context, message string, kind event) (_ evidence, recorded bool) {
	number, answer := lastNumber.Add(1), make(chan evidence, 1)
	tail, usable := j.expect(number, answer)
	if !usable {
		return evidence{}, false
	}
	defer j.forget(number)

	waiting, cancel := context.WithTimeoutCause(ctx, patience, errNoAnswer)
	defer cancel()
	err := j.append(waiting, record{Event: kind, Message: message, Number: number})
	if err == nil {
		select {
		case found := <-answer:
			return found, true
		case <-tail.Done():
			err = context.Cause(tail)
		case <-waiting.Done():
			err = context.Cause(waiting)
		}
	}
	if ctx.Err() == nil {
		j.fail(err)
	}
	return evidence{}, true // It may have been stored all the same.
}

func (j *journal) expect(number uint64, answer chan<- evidence) (tail context.Context, usable bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.failedAt) < respite {
		return nil, false
	}
	if j.tail == nil || j.tail.Err() != nil {
		ctx, stop := context.WithCancelCause(j.open)
		j.tail = ctx
		j.tailing.Go(func() { stop(j.store.Tail(ctx, j.sub, j.reader())) })
	}
	j.readBack[number] = answer
	return j.tail, true
}

func (j *journal) forget(number uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	delete(j.readBack, number)
}

func (j *journal) reader() func([]byte) {
	state := docket{map[string]map[string]bool{}, map[string]intake.Progress{}}
	return func(encoded []byte) {
		var r record
		if json.Unmarshal(encoded, &r) != nil || r.Version != 1 {
			return
		}
		state.apply(r)
		if r.Process != thisProcess {
			return
		}
		j.mu.Lock()
		defer j.mu.Unlock()
		if answer := j.readBack[r.Number]; answer != nil {
			answer <- state.against(r.Message)
			delete(j.readBack, r.Number)
		}
	}
}

func (j *journal) fail(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.failedAt) >= respite {
		j.failedAt = time.Now()
		j.log.Warn("the journal is unavailable, so crashes and retries in place go uncounted for now", "error", err)
	}
}

// later stores a record in the background.
func (j *journal) later(r record) (stored <-chan struct{}) {
	done := make(chan struct{})
	j.ending.Go(func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(j.open, endTime)
		defer cancel()
		for schedule := intake.NewBackOff(); ; {
			err := j.append(ctx, r)
			if err == nil || errors.Is(err, driver.ErrClosed) || !intake.Sleep(ctx, schedule.NextBackOff()) {
				return
			}
		}
	})
	return done
}

func (j *journal) await(stored <-chan struct{}) {
	j.mu.Lock()
	failing := time.Since(j.failedAt) < respite
	j.mu.Unlock()
	if failing {
		return
	}
	select {
	case <-stored:
	case <-time.After(patience):
		j.fail(errNoAnswer)
	}
}

func (j *journal) close() {
	deadline := time.AfterFunc(closeTime, j.shut)
	defer deadline.Stop()
	j.ending.Wait()
	j.shut()
	j.tailing.Wait()
}
