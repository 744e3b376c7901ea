package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	// replayLimit stops a scheduled replay from becoming an unlimited retry.
	replayLimit = 3
	// canaryAbove is the size from which a replay has canaries unasked.
	canaryAbove = 100
	// maxTargets bounds the work that forged origins can cause.
	maxTargets = 1000
)

// ReplayOptions select the letters to replay, and say how. With no reason, cause or id
// they are those whose message is not at fault: maxlen and exhausted. The filter's
// Limit counts the letters that are replayed.
type ReplayOptions struct {
	Filter
	// To names a queue to send them to, in place of the one where each failed.
	To string
	// ToTopic names a topic or an exchange to send them to, and so to all its subscribers. It excludes To.
	ToTopic string
	// FanOut consents to replaying letters whose origin is only a topic or an
	// exchange. Subscribers that have processed them get them again.
	FanOut bool
	// TrustOrigins consents to origins that neither the broker nor the parking queue's
	// name confirms. Naming one in the filter's Origins does too.
	TrustOrigins bool
	// Force also takes letters that were already replayed three times.
	Force bool
	// Edited is sent in place of the message of the one letter that the filter must select.
	Edited *deadletter.Envelope

	// Rate bounds letters per second. The default is no bound, or 500 for a target whose backlog cannot be seen.
	Rate float64
	// MaxBacklog is the target's depth at which the replay waits. The default is 10,000, or
	// less if the target has a length limit, or could have one that cannot be seen.
	MaxBacklog int
	// Canary defaults to CanaryAuto.
	Canary CanaryMode
	// Patience is how long a target may make no progress before its letters are left. The default is 30 s.
	Patience time.Duration
	// Settle is how long letters get to come back from a consumer that gives no receipts. The default is 10 s.
	Settle time.Duration

	// Progress is called as the replay goes, from the goroutine that runs it.
	Progress func(Progress)
	Operator Operator
}

// CanaryMode says whether a replay first tries a few letters of each cause, and
// then doubles their number for as long as they succeed.
type CanaryMode int

// The modes.
const (
	CanaryAuto CanaryMode = iota // for more than 100 letters
	CanaryOn
	CanaryOff
)

func (o *ReplayOptions) resolve() error {
	o.Patience, o.Settle = cmp.Or(o.Patience, 30*time.Second), cmp.Or(o.Settle, 10*time.Second)
	switch {
	case o.To != "" && o.ToTopic != "":
		return errors.New("To and ToTopic are both set; a replay has one target")
	case !(o.Rate >= 0) || math.IsInf(o.Rate, 1):
		return fmt.Errorf("Rate is %v; it must be a number that is not negative", o.Rate)
	case o.MaxBacklog < 0 || o.Patience < 0 || o.Settle < 0:
		return errors.New("MaxBacklog, Patience and Settle must not be negative")
	case o.Edited != nil:
		return o.Edited.Headers.Validate()
	}
	return nil
}

// Replay is PlanReplay and then Run.
func Replay(ctx context.Context, broker *brokers.Broker, queue string, options ReplayOptions) (Report, error) {
	plan, err := PlanReplay(ctx, broker, queue, options)
	if err != nil {
		return Report{}, err
	}
	return plan.Run(ctx)
}

// Plan is a replay that has not happened yet.
type Plan struct {
	// Report is what Run would do if all goes well.
	Report

	broker  *brokers.Broker
	queue   string
	options ReplayOptions
	// left counts the letters that it will not send.
	left    groups
	batches []*batch
	pending map[letterKey]claim
	// contents counts the queue's letters by their content, to tell when one comes back. It is nil without canaries.
	contents map[contentKey]int32
	original *deadletter.Envelope
}

// batch is the letters of one cause that go to one target.
type batch struct {
	batchKey
	planned, sent, gone int
	// stopped is why the rest stay parked.
	stopped Obstacle
	lane    *lane
	// trial is nil without canaries.
	trial *trial
}

type batchKey struct {
	Group
	cause string
}

func (b *batch) unsent() int { return b.planned - b.sent - b.gone }

func (b *batch) isLive() bool { return b.stopped == "" && b.unsent() > 0 }

// claim is a plan's hold on a letter, and on its exact duplicates.
type claim struct{ batch, copies int32 }

// PlanReplay reads the queue, and changes nothing.
func PlanReplay(ctx context.Context, broker *brokers.Broker, queue string, options ReplayOptions) (*Plan, error) {
	matches, err := options.Matcher()
	if err = cmp.Or(err, options.resolve()); err != nil {
		return nil, err
	}
	p := &planner{
		Plan:    Plan{broker: broker, queue: queue, options: options, left: groups{}, pending: map[letterKey]claim{}},
		indexes: map[batchKey]int32{}, verified: map[target]bool{}, trusted: newSet(options.Origins), owner: conventionalOwner(queue),
	}
	if options.Canary != CanaryOff {
		p.contents = map[contentKey]int32{}
	}
	unseen := unseenIDs(newSet(options.IDs))
	err = browse(ctx, broker, queue, Filter{}, func(letter *deadletter.Letter, parked *deadletter.Envelope) error {
		if p.contents != nil {
			p.contents[contentOf(&letter.Message)]++
		}
		if p.isFull() || !matches(letter) {
			return nil
		}
		unseen.see(letter)
		return p.add(ctx, letter, parked)
	})
	if err != nil {
		return nil, err
	}
	if options.Edited != nil && p.matched > 1 {
		return nil, fmt.Errorf("%d letters match, and an edit takes one; name it by its letter id", p.matched)
	}
	p.conclude(unseen.sorted())
	p.warnOfTargets(ctx)
	return &p.Plan, nil
}

type planner struct {
	Plan
	matched, selected int
	indexes           map[batchKey]int32
	// verified says of each origin whether it leads to this parking queue.
	verified map[target]bool
	trusted  map[string]bool
	owner    string
}

func (p *planner) add(ctx context.Context, letter *deadletter.Letter, parked *deadletter.Envelope) error {
	p.matched++
	group, err := p.judge(ctx, letter)
	if err != nil || group.LeftBecause != "" {
		p.left[group]++
		return err
	}
	key := batchKey{Group: group}
	if p.contents != nil {
		key.cause = p.options.Redaction.causeOf(letter)
	}
	index, known := p.indexes[key]
	if !known && len(p.batches) >= maxCauses {
		key.cause = ""
		index, known = p.indexes[key]
	}
	if !known {
		index = int32(len(p.batches)) //nolint:gosec // Causes and targets are bounded.
		p.indexes[key], p.batches = index, append(p.batches, &batch{batchKey: key})
	}
	held, duplicate := p.pending[keyOf(letter)]
	if !duplicate {
		held.batch = index
	}
	held.copies++
	p.pending[keyOf(letter)] = held
	p.batches[held.batch].planned++
	if p.options.Edited != nil {
		p.original = new(parked.Clone())
	}
	if p.selected++; p.isFull() && !p.usesCanaries() { // Those need to know every letter.
		return errEnough
	}
	return nil
}

func (p *planner) isFull() bool { return p.selected > 0 && p.selected == p.options.Limit }

func (p *planner) usesCanaries() bool {
	return p.options.Canary == CanaryOn || p.options.Canary == CanaryAuto && p.selected > canaryAbove
}

// judge decides the fate of a letter that matches the filter.
func (p *planner) judge(ctx context.Context, letter *deadletter.Letter) (group Group, err error) {
	o := &p.options
	group = Group{Reason: letter.Reason, Target: letter.Origin.Queue, FanOut: letter.Origin.TopicOnly, Inferred: letter.Origin.Inferred}
	if chosen := cmp.Or(o.To, o.ToTopic); chosen != "" {
		group = Group{Reason: letter.Reason, Target: chosen, FanOut: o.ToTopic != ""}
	} else if group.Target != "" && !group.Inferred {
		verified, err := p.verify(ctx, group.target())
		if group.Unverified = !verified; err != nil {
			return group, err
		}
	}
	named := len(o.IDs)+len(o.Reasons)+len(o.Causes)+len(o.TraceIDs) > 0
	switch {
	case !named && letter.Reason != deadletter.MaxLen && letter.Reason != deadletter.Exhausted:
		group.LeftBecause = NeedsDecision
	case group.Target == "" || group.Inferred || group.Target == p.queue:
		group.LeftBecause = NoTarget
	case group.FanOut && !o.FanOut && o.ToTopic == "":
		group.LeftBecause = NeedsConsent
	case group.Unverified && !o.TrustOrigins && !p.trusted[group.Target]:
		group.LeftBecause = NeedsTrust
	case letter.Replays >= replayLimit && !o.Force:
		group.LeftBecause = ReplayedOften
	}
	return group, nil
}

// verify looks for evidence, beyond a header that any producer can write, that an origin's letters belong here.
func (p *planner) verify(ctx context.Context, origin target) (bool, error) {
	verified, known := p.verified[origin]
	if known {
		return verified, nil
	}
	if len(p.verified) == maxTargets {
		return false, fmt.Errorf("the letters name more than %d origins; select some by origin or cause", maxTargets)
	}
	// Spring Cloud Stream parks in <topic>.<group>.dlq, or in error.<topic>.<group>.
	verified = origin.name == p.owner ||
		origin.topic && strings.HasPrefix(strings.TrimPrefix(p.queue, "error."), origin.name+".")
	if !verified && !origin.topic && driver.CheckName(origin.name) == nil {
		described, _ := describeQueue(ctx, p.broker, origin.name) // A failure is no evidence.
		verified = described.ParksIn == p.queue
	}
	p.verified[origin] = verified
	return verified, ctx.Err()
}

func (p *planner) conclude(unknownIDs []string) {
	if !p.usesCanaries() {
		p.contents = nil
	}
	all := maps.Clone(p.left)
	for _, b := range p.batches {
		if all[b.Group] += b.planned; p.contents != nil {
			b.trial = &trial{verdict: Pending}
		}
	}
	p.Report = all.report()
	p.Canaries, p.UnknownIDs = p.canaries(), unknownIDs
}

func (p *planner) warnOfTargets(ctx context.Context) {
	pauser, canPause := p.broker.Driver().(driver.Pauser)
	seen := map[string]bool{}
	for _, group := range p.Groups {
		if group.LeftBecause != "" || group.FanOut || seen[group.Target] {
			continue
		}
		seen[group.Target] = true
		described, err := describeQueue(ctx, p.broker, group.Target)
		if errors.Is(err, brokers.ErrQueueNotFound) {
			p.Warnings = append(p.Warnings, fmt.Sprintf("there is no queue %q", group.Target))
			continue
		}
		if described.LimitUnknown && p.options.MaxBacklog == 0 && p.Replayed > 1 {
			p.Warnings = append(p.Warnings, fmt.Sprintf(
				"%q may have a length limit that cannot be seen, so letters wait for its consumer unless you set a maximum backlog", group.Target))
		}
		if canPause {
			if paused, _ := pauser.Paused(ctx, group.Target); paused { // It is only a hint.
				p.Warnings = append(p.Warnings, fmt.Sprintf("%q is paused, and handles nothing until it is resumed", group.Target))
			}
		}
	}
}
