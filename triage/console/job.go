package console

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/triage"
)

// stage is how far a job has come.
type stage string

const (
	planning  stage = "planning"
	ready     stage = "ready"
	running   stage = "running"
	finished  stage = "finished"
	cancelled stage = "cancelled"
	failed    stage = "failed"
)

// action is what a job does.
type action string

const (
	replay  action = "replay"
	edit    action = "edit"
	discard action = "discard"
)

// job is a change from its plan to its outcome. It goes on when its page is closed.
type job struct {
	desk *desk

	mu sync.Mutex
	jobView
	// stop cancels the present stage's work, and settled is closed when that has ended.
	stop    context.CancelFunc
	settled chan struct{}
	// One of these is set while it is ready.
	plan      *triage.Plan
	selection *triage.Selection
}

// jobView is a job at one moment.
type jobView struct {
	ID, Queue, Owner string
	Action           action
	Stage            stage
	// Since is when the stage began.
	Since time.Time
	// Ran is set once it has been confirmed.
	Ran, Stopping bool
	Problem       string

	Filter  triage.Filter
	Choices choices
	// Edited is the text of the edit form, in which hidden values are still hidden.
	Edited string
	// Causes describes the queue's causes by their ids, as far as its snapshot knew them.
	Causes map[string]triage.Cause

	// Report is the plan of a replay, and then its outcome. Tally is the same for a discard.
	Report triage.Report
	Tally  triage.Tally
	// Saved is set once a discard's letters have been downloaded.
	Saved    bool
	Progress triage.Progress
}

func (j *job) view() jobView {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.jobView
}

func (j *job) update(change func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change()
}

// begin starts a stage's work, which leads to the next stage if it succeeds. The caller holds j.mu.
func (j *job) begin(work *background, now, next stage, do func(context.Context) error) {
	settled := make(chan struct{})
	j.Stage, j.Since, j.settled = now, time.Now(), settled
	j.stop = work.start(func(ctx context.Context) {
		defer close(settled)
		err := do(ctx)
		j.update(func() {
			switch {
			case errors.Is(err, context.Canceled) || next == ready && ctx.Err() != nil:
				j.end(cancelled)
			case err != nil:
				j.Problem = explain(err)
				j.end(failed)
			case next == ready:
				j.Stage, j.Since = ready, time.Now()
			default:
				j.end(next)
			}
		})
	})
}

func (j *job) end(last stage) {
	j.Stage, j.Since, j.Stopping, j.plan, j.selection = last, time.Now(), false, nil, nil
}

func (j *job) cancel() {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch j.Stage {
	case planning, running:
		j.Stopping = true
		j.stop()
	case ready:
		j.end(cancelled)
	default:
	}
}

// await gives the present stage a moment to end, so that a quick one is never shown.
func (j *job) await(r *request) {
	ctx, cancel := briefly(r)
	defer cancel()
	j.mu.Lock()
	settled := j.settled
	j.mu.Unlock()
	select {
	case <-settled:
	case <-ctx.Done():
	}
}

// mostJobs bounds the memory of plans and outcomes.
const mostJobs = 32

type jobs struct {
	mu  sync.Mutex
	all []*job // oldest first
}

func (v jobView) isWorking() bool { return v.Stage == planning || v.Stage == running }

// add makes room by dropping the oldest job that is at rest, an ended one if there is any.
func (js *jobs) add(j *job) error {
	js.mu.Lock()
	defer js.mu.Unlock()
	if len(js.all) == mostJobs {
		oldest := slices.IndexFunc(js.all, func(j *job) bool { v := j.view(); return !v.isWorking() && v.Stage != ready })
		if oldest < 0 {
			oldest = slices.IndexFunc(js.all, func(j *job) bool { return !j.view().isWorking() })
		}
		if oldest < 0 {
			return errBusy
		}
		js.all = slices.Delete(js.all, oldest, oldest+1)
	}
	j.ID = rand.Text()
	js.all = append(js.all, j)
	return nil
}

func (js *jobs) find(id string) (*job, error) {
	js.mu.Lock()
	defer js.mu.Unlock()
	// The confirmation of an old plan is more likely a forgotten tab than a decision.
	js.all = slices.DeleteFunc(js.all, func(j *job) bool { v := j.view(); return v.Stage == ready && time.Since(v.Since) > keepIdle })
	if at := slices.IndexFunc(js.all, func(j *job) bool { return j.ID == id }); at >= 0 {
		return js.all[at], nil
	}
	return nil, refuse(http.StatusNotFound, "This plan has expired", "Plans are kept for 15 minutes. The audit trail has the outcome of those that were run.")
}

func (js *jobs) running() (views []jobView) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for _, j := range js.all {
		if view := j.view(); view.Stage == running {
			views = append(views, view)
		}
	}
	return views
}
