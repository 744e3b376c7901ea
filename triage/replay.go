package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

const (
	// replayLimit stops a scheduled replay from becoming an unlimited retry.
	replayLimit = 3
	// pageTimeout bounds the wait for a page's confirms.
	pageTimeout = 25 * time.Second
)

// ReplayOptions select the letters to replay. With no ids and no reasons they
// are those whose message is not at fault: maxlen and exhausted.
type ReplayOptions struct {
	Filter
	// To names a queue to send them to, in place of the one where each failed.
	To string
	// ToTopic names a topic or an exchange to send them to, and so to all its subscribers. It excludes To.
	ToTopic string
	// FanOut consents to replaying letters whose origin is only a topic or an
	// exchange. Subscribers that have processed them get them again.
	FanOut bool
	// Force also takes letters that were already replayed three times.
	Force bool
}

func (o *ReplayOptions) validate() error {
	if o.To != "" && o.ToTopic != "" {
		return errors.New("To and ToTopic are both set; a replay has one target")
	}
	return nil
}

// Replay sends letters back to the subscription where they failed, with a full
// set of attempts, and to no other unless the options say so. It takes the
// letters that are parked at its start, and removes each only after the broker
// has confirmed its copy, so it can be interrupted and run again. The report is
// valid even with an error.
func Replay(ctx context.Context, broker *brokers.Broker, queue string, options ReplayOptions) (Report, error) {
	if err := options.validate(); err != nil {
		return Report{}, err
	}
	return newReplay(broker, queue, options).run(ctx)
}

// Plan is a replay that has not happened yet.
type Plan struct {
	// Report is what Run would do.
	Report
	replay *replay
}

// PlanReplay reads the queue, and changes nothing.
func PlanReplay(ctx context.Context, broker *brokers.Broker, queue string, options ReplayOptions) (*Plan, error) {
	if err := options.validate(); err != nil {
		return nil, err
	}
	survey, planned := newReplay(broker, queue, options), map[string]bool{}
	for letter, err := range Scan(ctx, broker, queue, options.Filter) {
		if err != nil {
			return nil, err
		}
		survey.tally[survey.judge(&letter)]++
		planned[letter.ID] = true
	}
	run := newReplay(broker, queue, options)
	run.planned = planned
	return &Plan{survey.report(), run}, nil
}

// Run is Replay, limited to the letters that the plan saw. Call it once.
func (p *Plan) Run(ctx context.Context) (Report, error) { return p.replay.run(ctx) }

type replay struct {
	driver    driver.Driver
	telemetry *telemetry.Publisher
	queue     string
	options   ReplayOptions
	matches   func(*deadletter.Letter) bool
	// planned is nil without a plan.
	planned map[string]bool
	started time.Time

	tally     tally
	unseenIDs map[string]bool
	// failures holds each target's first error. Nothing more is sent to those.
	failures map[target]error
}

func newReplay(broker *brokers.Broker, queue string, options ReplayOptions) *replay {
	r := &replay{
		driver: broker.Driver(), telemetry: telemetry.ForPublisher(broker.String()), queue: queue, options: options, matches: options.matcher(),
		tally: tally{}, unseenIDs: map[string]bool{}, failures: map[target]error{},
	}
	for _, id := range options.IDs {
		r.unseenIDs[id] = true
	}
	return r
}

func (r *replay) report() Report { return r.tally.report(slices.Sorted(maps.Keys(r.unseenIDs))) }

// judge decides the fate of a letter that matches the filter.
func (r *replay) judge(letter *deadletter.Letter) Group {
	delete(r.unseenIDs, letter.ID)
	delete(r.unseenIDs, letter.MessageID)
	group := Group{Reason: letter.Reason, Target: letter.Origin.Queue, FanOut: letter.Origin.TopicOnly, Inferred: letter.Origin.Inferred}
	if chosen := cmp.Or(r.options.To, r.options.ToTopic); chosen != "" {
		group = Group{Reason: letter.Reason, Target: chosen, FanOut: r.options.ToTopic != ""}
	}
	named := len(r.options.IDs)+len(r.options.Reasons) > 0
	switch {
	case !named && letter.Reason != deadletter.MaxLen && letter.Reason != deadletter.Exhausted:
		group.LeftBecause = NeedsDecision
	case group.Target == "" || group.Inferred || group.Target == r.queue:
		group.LeftBecause = NoTarget
	case group.FanOut && !r.options.FanOut && r.options.ToTopic == "":
		group.LeftBecause = NeedsConsent
	case letter.Replays >= replayLimit && !r.options.Force:
		group.LeftBecause = ReplayedOften
	case r.failures[group.target()] != nil:
		group.LeftBecause = NotStored
	}
	return group
}

func (r *replay) run(ctx context.Context) (Report, error) {
	r.started = time.Now()
	err := r.driver.Scan(ctx, r.queue, driver.Take, func(page []deadletter.Envelope) ([]int, error) {
		// An interruption waits for the page: copies without their confirms would become duplicates.
		pageCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pageTimeout)
		defer cancel()
		return r.sendPage(pageCtx, page), ctx.Err()
	})
	if len(r.failures) > 0 && err == nil {
		first := slices.MinFunc(slices.Collect(maps.Keys(r.failures)), target.compare)
		err = fmt.Errorf("letters for %q stay parked: %w", first.name, r.failures[first])
	}
	return r.report(), err
}

// shipment is the part of a page that goes to one target.
type shipment struct {
	copies  []deadletter.Envelope
	indexes []int
	groups  []Group
	spans   []telemetry.Span
}

func (r *replay) sendPage(ctx context.Context, page []deadletter.Envelope) (stored []int) {
	shipments := map[target]*shipment{}
	for i, message := range page {
		letter := deadletter.Read(message, r.queue)
		if !r.matches(&letter) || r.planned != nil && !r.planned[letter.ID] || r.sentAlready(&letter) {
			continue
		}
		group := r.judge(&letter)
		if group.LeftBecause != "" {
			r.tally[group]++
			continue
		}
		to := group.target()
		if shipments[to] == nil {
			shipments[to] = &shipment{}
		}
		letter.Origin.Queue = to.name
		replayed := letter.Replayed(r.started)
		span := r.telemetry.BeginReplay(ctx, &replayed)
		to.address(&replayed)
		copied, _ := intake.Encode(r.driver, to.destination(), &replayed)
		s := shipments[to]
		s.copies, s.indexes, s.groups = append(s.copies, copied), append(s.indexes, i), append(s.groups, group)
		s.spans = append(s.spans, span)
	}
	for to, s := range shipments {
		errs := r.driver.Send(ctx, to.destination(), s.copies)
		for i, group := range s.groups {
			var err error
			if errs != nil {
				err = errs[i]
			}
			if s.spans[i].End(err); err == nil {
				stored = append(stored, s.indexes[i])
			} else {
				group.LeftBecause, r.failures[to] = NotStored, cmp.Or(r.failures[to], err)
			}
			r.tally[group]++
		}
	}
	return stored
}

// sentAlready spots a letter that this run replayed and that has failed again.
// A queue with priorities can put it ahead of the letters that were there first.
// Under a test's fake clock, which stands still, an earlier run looks the same.
func (r *replay) sentAlready(letter *deadletter.Letter) bool {
	return slices.ContainsFunc(letter.History, func(event deadletter.Event) bool {
		return event.Kind == deadletter.EventReplay && event.At.Equal(r.started) && !event.At.Equal(letter.LastFailedAt)
	})
}
