package triage

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"slices"
	"strconv"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/receipt"
)

// Each cause is sent in waves, and each wave is twice the last one that passed. A
// Tailrace route reports how first attempts went. For any other consumer there is
// only the parking queue to watch, once the wave has left the target's backlog.

const (
	firstWave = 4
	// A wave fails if more than one in so many of its letters do. Some failures are ordinary.
	toleratedOneIn = 4
	// A target takes 2% of its letters, or leastRisk, in first waves that have not passed.
	// Many small causes would otherwise all get through.
	leastRisk, riskOneIn = 12, 50
	verdictPoll          = 20 * time.Millisecond
)

// trial is a cause's canary.
type trial struct {
	verdict Verdict
	// wave is the one that is out, or nil. waves has them all.
	wave  *wave
	waves []*wave
	// returned counts the letters that were found parked again.
	returned int
}

type wave struct {
	id         string
	size, sent int
	receipt.Count
}

func (w *wave) fails(failures int) bool { return failures*toleratedOneIn > w.size }

func (p *Plan) canaries() (all []Canary) {
	for _, b := range p.batches {
		if b.trial == nil {
			break
		}
		c := Canary{Cause: b.cause, Target: b.Target, Verdict: b.trial.verdict, Letters: b.planned, Sent: b.sent}
		for _, w := range b.trial.waves {
			c.Passed, c.Failed = c.Passed+w.Passed, c.Failed+w.Failed
		}
		c.Failed = max(c.Failed, b.trial.returned)
		all = append(all, c)
	}
	return all
}

// contentKey is the same for a letter and for its copy when that is parked again, whatever is done to its headers.
type contentKey uint64

func contentOf(message *deadletter.Envelope) contentKey {
	return contentKey(maphash.Comparable(keySeed, [2]uint64{maphash.String(keySeed, message.MessageID()), maphash.Bytes(keySeed, message.Payload)}))
}

// canaryWatch admits letters to waves, and judges those.
type canaryWatch struct {
	*replay
	inbox *receipt.Inbox
	waves map[string]*wave
	// credit is how many more letters each target takes in first waves.
	credit map[*lane]int
	// heardAt is when a target last gave a receipt.
	heardAt map[*lane]time.Time
	// sentBy has the contents that went to targets which gave none.
	sentBy map[contentKey]*batch
	// elsewhere has the other parking queues where letters may come back, with their depths at the start.
	elsewhere map[string]int
	lookedAt  time.Time
}

func newCanaryWatch(ctx context.Context, r *replay) *canaryWatch {
	c := &canaryWatch{
		replay: r, inbox: receipt.NewInbox(ctx, r.audit.head.ID), waves: map[string]*wave{},
		credit: map[*lane]int{}, heardAt: map[*lane]time.Time{}, sentBy: map[contentKey]*batch{}, elsewhere: map[string]int{},
	}
	for _, l := range r.lanes {
		letters := 0
		for _, b := range l.batches {
			letters += b.planned
		}
		c.credit[l] = max(leastRisk, letters/riskOneIn)
	}
	return c
}

func (c *canaryWatch) close() { c.inbox.Close() }

func (c *canaryWatch) givesReceipts(l *lane) bool { return !c.heardAt[l].IsZero() }

// expectsReceipts reports whether a batch that must wait will soon know its verdict.
func (c *canaryWatch) expectsReceipts(b *batch) bool {
	w := b.trial.wave
	return c.givesReceipts(b.lane) && w != nil && w.sent == w.size
}

// admit puts a letter into its cause's wave, if that has room.
func (c *canaryWatch) admit(letter *candidate) bool {
	b, t := letter.batch, letter.batch.trial
	if t.wave == nil {
		w := &wave{id: c.audit.head.ID + "." + strconv.Itoa(len(c.waves)), size: min(firstWave, b.unsent())}
		switch {
		case len(t.waves) > 0:
			w.size = min(max(firstWave, 2*t.waves[len(t.waves)-1].size), b.unsent())
		case c.credit[b.lane] < w.size:
			return false
		default:
			c.credit[b.lane] -= w.size
		}
		t.wave, t.waves, c.waves[w.id] = w, append(t.waves, w), w
	}
	if t.wave.sent == t.wave.size {
		return false
	}
	t.wave.sent++
	letter.wave = t.wave
	return true
}

func (c *canaryWatch) noteSent(letter *candidate, stored bool) {
	if !stored {
		letter.wave.sent--
		return
	}
	content := contentOf(&letter.letter.Message)
	if c.contents[content]--; c.options.Edited != nil {
		content = contentOf(c.options.Edited)
	}
	if !c.givesReceipts(letter.batch.lane) {
		c.sentBy[content] = letter.batch
	}
}

func (c *canaryWatch) conclude(b *batch, verdict Verdict) {
	if verdict != Passed && verdict != NotSeenAgain {
		b.stopped = cmp.Or(b.stopped, CanaryStopped)
	} else if len(b.trial.waves) == 1 {
		c.credit[b.lane] += 2 * b.trial.wave.size
	}
	b.trial.verdict, b.trial.wave = verdict, nil
}

func (c *canaryWatch) judgeByReceipts() {
	for _, r := range c.inbox.Take() {
		if w := c.waves[r.Wave]; w != nil {
			w.Passed, w.Failed = w.Passed+r.Passed, w.Failed+r.Failed
			// One of a topic's subscribers can fail a wave, but cannot speak for the others.
			if at := slices.IndexFunc(c.lanes, func(l *lane) bool { return l.target == target{name: r.Queue} }); at >= 0 {
				c.heardAt[c.lanes[at]] = time.Now()
			}
		}
	}
	for _, b := range c.batches {
		switch w := b.trial.wave; {
		case w == nil:
		case w.fails(w.Failed):
			c.conclude(b, Failed)
		case w.sent < w.size || !c.givesReceipts(b.lane):
		case !w.fails(w.size - w.Passed):
			c.conclude(b, Passed)
		case c.isSilent(b.lane):
			c.conclude(b, Silent)
		}
	}
}

func (c *canaryWatch) isSilent(l *lane) bool {
	return min(time.Since(c.heardAt[l]), time.Since(l.movedAt)) > c.options.Patience
}

// pause waits a moment, or until a receipt comes.
func (c *canaryWatch) pause(ctx context.Context) error {
	c.progress("the canaries")
	select {
	case <-c.inbox.Arrived():
	case <-time.After(verdictPoll):
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.inbox.Err(); err != nil {
		return fmt.Errorf("cannot read the canaries' receipts: %w", err)
	}
	if time.Since(c.lookedAt) < verdictPoll {
		return nil
	}
	for _, l := range c.lanes { // A target that is working through its backlog is not silent.
		if l.observable && (l.depth < 0 || l.ahead > 0) {
			if _, err := c.look(ctx, l); err != nil {
				return err
			}
		}
	}
	c.lookedAt = time.Now()
	return nil
}

func hasWaveOut(b *batch) bool { return b.trial.wave != nil }

// awaitVerdicts ends the waves that are out, and judges them. It holds nothing of the parking queue.
func (c *canaryWatch) awaitVerdicts(ctx context.Context) error {
	for _, b := range c.batches {
		if w := b.trial.wave; w != nil {
			if w.size = w.sent; w.sent == 0 {
				b.trial.wave = nil
			}
		}
	}
	drainedAt := map[*lane]time.Time{}
	for c.judgeByReceipts(); slices.ContainsFunc(c.batches, hasWaveOut); c.judgeByReceipts() {
		if err := cmp.Or(c.judgeBySettling(ctx, drainedAt), c.pause(ctx)); err != nil {
			return err
		}
	}
	for _, b := range c.batches {
		if b.isLive() && len(b.trial.waves) == 0 && c.credit[b.lane] < min(firstWave, b.unsent()) {
			b.stopped, b.trial.verdict = CanaryStopped, Untried
		}
	}
	return nil
}

// judgeBySettling judges the targets that give no receipts, once all of them are drained and have settled.
func (c *canaryWatch) judgeBySettling(ctx context.Context, drainedAt map[*lane]time.Time) error {
	var settled []*lane
	ready := true
	for _, l := range c.lanes {
		if c.givesReceipts(l) || !slices.ContainsFunc(l.batches, hasWaveOut) {
			continue
		}
		if drainedAt[l].IsZero() && c.checkDrained(l) {
			drainedAt[l] = time.Now()
		}
		settled = append(settled, l)
		ready = ready && !drainedAt[l].IsZero() && time.Since(drainedAt[l]) >= c.options.Settle
	}
	if !ready || len(settled) == 0 {
		return nil
	}
	returned, err := c.countReturns(ctx)
	if err != nil {
		return err
	}
	c.judgeByReceipts() // A route that was slow to start may have spoken meanwhile.
	for _, l := range settled {
		for _, b := range l.batches {
			if w := b.trial.wave; w != nil && !c.givesReceipts(l) {
				verdict := NotSeenAgain
				if w.fails(returned[b] - b.trial.returned) {
					verdict = Failed
				}
				b.trial.returned = max(b.trial.returned, returned[b])
				c.conclude(b, verdict)
			}
		}
	}
	return nil
}

// checkDrained also gives up on a target that takes nothing.
func (c *canaryWatch) checkDrained(l *lane) bool {
	if !l.observable || l.depth >= 0 && l.ahead == 0 {
		return true
	}
	for _, b := range l.batches {
		if hasWaveOut(b) && c.isSilent(l) {
			c.conclude(b, Silent)
		}
	}
	return false
}

// awaitLastWord judges the last waves, and collects the receipts that are still due, so that the counts add up.
func (c *canaryWatch) awaitLastWord(ctx context.Context) error {
	owed := func(b *batch) bool {
		return b.trial.verdict == Passed && !c.isSilent(b.lane) &&
			slices.ContainsFunc(b.trial.waves, func(w *wave) bool { return w.Passed+w.Failed < w.sent })
	}
	err := c.awaitVerdicts(ctx)
	for ; err == nil && slices.ContainsFunc(c.batches, owed); c.judgeByReceipts() {
		err = c.pause(ctx)
	}
	return err
}
