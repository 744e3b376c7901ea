package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/receipt"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// A replay makes passes over the queue. A pass holds the queue, and removes sent
// letters only at the end of a page, so it ends rather than wait for long: for a
// rate, for room, or for a canary. The next pass takes up what is still planned.

const (
	// shortestSlice is how long a page may wait. It grows with the time that a pass takes to get there.
	shortestSlice = 2 * time.Second
	// longestPass stays far inside RabbitMQ's consumer timeout.
	longestPass = 5 * time.Minute
)

// Run sends the planned letters back to where they failed, with a full set of attempts,
// and to no other subscription unless the options say so. It removes each only after the
// broker has confirmed its copy, so it can be interrupted, and planned and run again.
// The report is valid even with an error. Call it once.
func (p *Plan) Run(ctx context.Context) (Report, error) {
	r := &replay{Plan: p, started: time.Now(), telemetry: telemetry.ForPublisher(p.broker.String())}
	if len(p.pending) == 0 {
		return r.report(), nil
	}
	change := Change{Action: "replay", Queue: p.queue, Filter: p.options.Filter, Original: p.original}
	if p.original != nil {
		change.Action = "edit"
	}
	if to := cmp.Or(p.options.To, p.options.ToTopic); to != "" {
		change.Detail = "to " + to
	}
	var err error
	if r.audit, err = p.options.Operator.begin(ctx, p.broker, change); err != nil {
		return r.report(), err
	}
	err = r.run(ctx)
	report := r.report()
	return report, r.audit.end(ctx, report.outcome(), cmp.Or(err, r.failure))
}

func (r *Report) outcome() string {
	outcome := fmt.Sprintf("replayed %d, left %d", r.Replayed, r.Left)
	if stopped := slices.IndexFunc(r.Canaries, func(c Canary) bool { return c.Verdict == Failed || c.Verdict == Silent }); stopped >= 0 {
		outcome += fmt.Sprintf("; canary of cause %s: %s", r.Canaries[stopped].Cause, r.Canaries[stopped].Verdict)
	}
	return outcome
}

type replay struct {
	*Plan
	started   time.Time
	telemetry *telemetry.Publisher
	audit     *recorder
	lanes     []*lane
	// watch is nil without canaries.
	watch      *canaryWatch
	sent       int
	reportedAt time.Time
	// failure is the first refusal by a target.
	failure error
}

func (r *replay) run(ctx context.Context) error {
	if err := r.openLanes(ctx); err != nil {
		return err
	}
	if r.contents != nil {
		r.watch = newCanaryWatch(ctx, r)
		defer r.watch.close()
		if err := r.watch.lookOut(ctx); err != nil {
			return err
		}
	}
	for slices.ContainsFunc(r.batches, (*batch).isLive) {
		var p pass
		if err := r.insist(ctx, func() error {
			p = pass{replay: r, began: time.Now(), deferred: map[*batch]bool{}}
			return p.run(ctx)
		}); err != nil {
			return err
		}
		var err error
		if p.resumeOn != nil {
			_, err = r.awaitRoom(ctx, p.resumeOn, time.Time{})
		} else if r.watch != nil {
			err = r.watch.awaitVerdicts(ctx)
		}
		if err != nil {
			return err
		}
	}
	if r.watch != nil {
		return r.watch.awaitLastWord(ctx)
	}
	return nil
}

// insist repeats a scan that found the queue in someone else's hands, as when a colleague looks at it between two passes.
func (r *replay) insist(ctx context.Context, scan func() error) error {
	const pause = time.Second
	err := scan()
	for giveUp := time.Now().Add(r.options.Patience); errors.Is(err, driver.ErrIncomplete) && time.Now().Before(giveUp); err = scan() {
		if r.progress("someone else to let go of the queue"); !intake.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
	return err
}

func (r *replay) report() Report {
	all, gone := maps.Clone(r.left), 0
	for _, b := range r.batches {
		rest := b.Group
		rest.LeftBecause = cmp.Or(b.stopped, NotReached)
		all[b.Group] += b.sent
		all[rest] += b.unsent()
		gone += b.gone
	}
	report := all.report()
	report.Gone, report.Canaries, report.UnknownIDs = gone, r.canaries(), r.UnknownIDs
	return report
}

func (r *replay) progress(waiting string) {
	const interval = 50 * time.Millisecond
	if r.options.Progress != nil && (time.Since(r.reportedAt) >= interval || r.sent == r.Replayed) {
		r.reportedAt = time.Now()
		r.options.Progress(Progress{Replayed: r.sent, Planned: r.Replayed, Waiting: waiting, Canaries: r.canaries()})
	}
}

// pass is one scan of the queue.
type pass struct {
	*replay
	began time.Time
	slice time.Duration
	// deferred has the batches whose letters it passed over, for want of a verdict.
	deferred map[*batch]bool
	// resumeOn is set if it ended to let go of the queue, and is the lane that it was working on.
	resumeOn   *lane
	endedEarly bool

	// These are about the present page.
	deadline time.Time
	stored   []int
	noted    []ChangedLetter
}

func (p *pass) run(ctx context.Context) error {
	err := scan(ctx, p.broker, p.queue, driver.Take, func(page []deadletter.Envelope) ([]int, error) {
		p.stored, p.noted = nil, nil
		err := p.sendPage(ctx, page)
		if err == nil && (p.resumeOn != nil || !slices.ContainsFunc(p.batches, p.wants)) {
			err, p.endedEarly = errEnough, true
		}
		return p.stored, cmp.Or(p.audit.noteLater(ctx, p.noted), ctx.Err(), err)
	})
	for _, b := range p.batches {
		if err == nil && !p.endedEarly && !p.deferred[b] && b.isLive() {
			b.gone += b.unsent()
		}
	}
	return err
}

func (p *pass) wants(b *batch) bool { return b.isLive() && !p.deferred[b] }

// candidate is a planned letter of the present page.
type candidate struct {
	index  int
	key    letterKey
	letter deadletter.Letter
	batch  *batch
	// wave is set if it is a canary.
	wave *wave
}

func (p *pass) sendPage(ctx context.Context, page []deadletter.Envelope) error {
	byLane, taken := map[*lane][]*candidate{}, make(map[letterKey]int32, len(page))
	for i := range page {
		letter := deadletter.Read(page[i], p.queue)
		key := keyOf(&letter)
		if held := p.pending[key]; held.copies > taken[key] && p.wants(p.batches[held.batch]) {
			b := p.batches[held.batch]
			taken[key]++
			byLane[b.lane] = append(byLane[b.lane], &candidate{index: i, key: key, letter: letter, batch: b})
		}
	}
	if len(byLane) > 0 {
		p.slice = cmp.Or(p.slice, max(shortestSlice, 3*time.Since(p.began)))
		p.deadline = time.Now().Add(p.slice)
	}
	for _, l := range p.lanes {
		if err := p.sendAll(ctx, l, byLane[l]); err != nil || p.resumeOn != nil {
			return err
		}
		if len(byLane[l]) > 0 && time.Since(p.began) > longestPass {
			p.resumeOn = l
			break
		}
	}
	return nil
}

// sendAll sends a page's letters for one target, in their order, as fast as it may.
func (p *pass) sendAll(ctx context.Context, l *lane, waiting []*candidate) error {
	for len(waiting) > 0 {
		room, err := p.awaitRoom(ctx, l, p.deadline)
		if err != nil {
			return err
		}
		var now []*candidate
		now, waiting = p.choose(waiting, room)
		if len(now) > 0 {
			p.ship(ctx, l, now)
		} else if len(waiting) > 0 && room > 0 { // They wait for receipts.
			if err := p.watch.pause(ctx); err != nil {
				return err
			}
		}
		if len(waiting) > 0 && !time.Now().Before(p.deadline) {
			p.resumeOn = l
			return nil
		}
	}
	return nil
}

// choose splits letters into those to send now and those to wait for. The rest are for another pass, or none.
func (p *pass) choose(letters []*candidate, room int) (now, later []*candidate) {
	if p.watch != nil {
		p.watch.judgeByReceipts()
	}
	for _, c := range letters {
		switch {
		case !p.wants(c.batch):
		case len(now) == room:
			later = append(later, c)
		case p.watch == nil || p.watch.admit(c):
			now = append(now, c)
		case p.watch.expectsReceipts(c.batch):
			later = append(later, c)
		default:
			p.deferred[c.batch] = true
		}
	}
	return now, later
}

func (p *pass) ship(ctx context.Context, l *lane, letters []*candidate) {
	// An interruption waits for the confirms: copies without them would become duplicates.
	ctx, cancel := steady(ctx)
	defer cancel()
	copies, spans := make([]deadletter.Envelope, len(letters)), make([]telemetry.Span, len(letters))
	for i, c := range letters {
		copies[i], spans[i] = p.copyOf(ctx, c, l.target)
	}
	l.spend(len(letters))
	errs := p.broker.Driver().Send(ctx, l.destination(), copies)
	var refusal error
	for i, c := range letters {
		var err error
		if errs != nil {
			err = errs[i]
		}
		if spans[i].End(err); p.watch != nil {
			p.watch.noteSent(c, err == nil)
		}
		if refusal = cmp.Or(refusal, err); err != nil {
			continue
		}
		held := p.pending[c.key]
		held.copies--
		p.pending[c.key] = held
		c.batch.sent++
		p.sent++
		p.stored, p.noted = append(p.stored, c.index), append(p.noted, changedLetter(&c.letter, l.name))
	}
	if refusal != nil {
		l.stop(NotStored)
		p.failure = cmp.Or(p.failure, fmt.Errorf("letters for %q stay parked: %w", l.name, refusal))
	}
	p.progress("")
}

func (p *pass) copyOf(ctx context.Context, c *candidate, to target) (deadletter.Envelope, telemetry.Span) {
	letter := c.letter
	if letter.Origin.Queue = to.name; p.options.Edited != nil {
		// Its earlier errors may quote what was edited away, which no redaction could then find. The audit trail keeps them.
		letter.Error, letter.BusinessID, letter.History = deadletter.Error{}, "", slices.Clone(letter.History)
		for i := range letter.History {
			letter.History[i].Error = ""
		}
		letter.Message = *p.options.Edited
		letter.Message.Headers = letter.Message.Headers.Without(deadletter.IsBookkeeping)
	}
	replayed := letter.Replayed(p.started)
	span := p.telemetry.BeginReplay(ctx, &replayed)
	to.address(&replayed)
	if c.wave != nil && len(c.batch.lane.journals) > 0 {
		marked := replayed
		marked.Message.Headers = append(slices.Clip(replayed.Message.Headers), deadletter.Header{Name: receipt.Header, Value: c.wave.id})
		if copied, fits := intake.Encode(p.broker.Driver(), to.destination(), &marked); fits {
			return copied, span
		}
	}
	copied, _ := intake.Encode(p.broker.Driver(), to.destination(), &replayed)
	return copied, span
}
