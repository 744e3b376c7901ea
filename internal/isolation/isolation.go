// Package isolation finds the message that kills the process, and spares its neighbours.
//
// A first delivery runs unrecorded. A redelivery notes its start and its end in
// the subscription's journal. One that started in another process and never
// ended is a suspect, and runs while no other handler in the process does. Only
// those solo runs count as evidence.
//
// The journal also counts the attempts of a message that retries in place.
package isolation

import (
	"context"
	"fmt"
	"log/slog"
	"math"

	"golang.org/x/sync/semaphore"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// fatalSoloRuns is enough to rule out a kill that merely came at that moment.
const fatalSoloRuns = 3

// stage is shared by every route, since a crash takes the whole process. A
// handler takes one place on it, and a suspect all of them.
var stage = semaphore.NewWeighted(wholeStage)

const wholeStage = math.MaxInt32

// Warden isolates one subscription's suspects. It is safe for concurrent use.
type Warden struct {
	journal *journal
	log     *slog.Logger
}

// New returns nil for a driver without a journal. A nil Warden admits everything.
func New(d driver.Driver, sub driver.Subscription, log *slog.Logger) *Warden {
	store, ok := d.(driver.Journal)
	if !ok {
		return nil
	}
	return &Warden{journal: newJournal(store, sub, log), log: log}
}

func leaveStage() { stage.Release(1) }

// Admit is that of [intake.Supervisor]. Waiting ends with ctx.
func (w *Warden) Admit(ctx context.Context, delivery *intake.Delivery) (returned func(), err error) {
	if w == nil {
		return nil, nil //nolint:nilnil // There is nothing to tell.
	}
	if err := stage.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	if !delivery.Redelivered {
		return leaveStage, nil
	}
	message := delivery.Message.Fingerprint()
	evidence, recorded := w.journal.start(ctx, message, started)
	if evidence.runs == 0 {
		return func() {
			leaveStage()
			if recorded {
				w.journal.later(record{Event: ended, Message: message})
			}
		}, nil
	}
	leaveStage()
	return w.admitSuspect(ctx, delivery, message, evidence)
}

func (w *Warden) admitSuspect(ctx context.Context, delivery *intake.Delivery, message string, evidence evidence) (returned func(), err error) {
	if evidence.soloRuns >= fatalSoloRuns {
		return nil, fmt.Errorf("%w, %d times", intake.ErrKillsProcess, evidence.soloRuns)
	}
	if err := stage.Acquire(ctx, wholeStage); err != nil {
		return nil, err
	}
	if delivery.Interrupted() { // The wait may have been long.
		stage.Release(wholeStage)
		return nil, context.Canceled
	}
	w.log.WarnContext(ctx, "running a message alone, as a process died while handling it",
		"message_id", safetext.Fit(delivery.Message.MessageID(), maxIDBytes), "fatal_solo_runs", evidence.soloRuns)
	w.journal.start(ctx, message, startedSolo)
	return func() {
		defer stage.Release(wholeStage)
		// The next suspect may be the killer, so this one's acquittal must be stored first.
		w.journal.await(w.journal.later(record{Event: ended, Message: message}))
	}, nil
}

const maxIDBytes = 255

// Remember is that of [intake.Supervisor].
func (w *Warden) Remember(delivery *intake.Delivery, progress intake.Progress) {
	if w != nil {
		w.journal.await(w.journal.later(record{Event: retried, Message: delivery.Message.Fingerprint(), Progress: progress}))
	}
}

// Recall is that of [intake.Supervisor].
func (w *Warden) Recall(ctx context.Context, delivery *intake.Delivery) intake.Progress {
	if w == nil {
		return intake.Progress{}
	}
	found, _ := w.journal.start(ctx, delivery.Message.Fingerprint(), asked)
	return found.progress
}

// Forget drops a finished message's progress, which a duplicate of it would otherwise inherit.
func (w *Warden) Forget(delivery *intake.Delivery) {
	if w != nil {
		w.journal.later(record{Event: settled, Message: delivery.Message.Fingerprint()})
	}
}

// Close follows the last delivery. It gives pending records a moment to be stored.
func (w *Warden) Close() {
	if w != nil {
		w.journal.close()
	}
}
