package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/triage"
)

// choices are a replay's options, as they stand in its form.
type choices struct {
	To, Rate, Backlog, Canary string
	Force, FanOut, Trust      bool
}

func choicesOf(form url.Values) choices {
	return choices{
		To: strings.TrimSpace(form.Get("to")), Rate: strings.TrimSpace(form.Get("rate")), Backlog: strings.TrimSpace(form.Get("backlog")),
		Canary: form.Get("canary"), Force: form.Has("force"), FanOut: form.Has("fan-out"), Trust: form.Has("trust"),
	}
}

func (ch choices) options() (options triage.ReplayOptions, err error) {
	mode, known := map[string]triage.CanaryMode{"": triage.CanaryAuto, "on": triage.CanaryOn, "off": triage.CanaryOff}[ch.Canary]
	if !known {
		return options, fmt.Errorf("the canary is %q; it must be on, off or empty", ch.Canary)
	}
	options = triage.ReplayOptions{To: ch.To, Force: ch.Force, FanOut: ch.FanOut, TrustOrigins: ch.Trust, Canary: mode}
	if ch.Rate != "" {
		if options.Rate, err = strconv.ParseFloat(ch.Rate, 64); err != nil || !(options.Rate > 0) {
			return options, fmt.Errorf("the rate is %q; it must be a number above 0", ch.Rate)
		}
	}
	if ch.Backlog != "" {
		if options.MaxBacklog, err = strconv.Atoi(ch.Backlog); err != nil || options.MaxBacklog < 1 {
			return options, fmt.Errorf("the maximum backlog is %q; it must be a whole number above 0", ch.Backlog)
		}
	}
	return options, nil
}

// selected returns what a form or a link selects. Filters on the broker see no more than pages do.
func (c *Console) selected(r *request, form url.Values) (*desk, triage.Filter, error) {
	d, err := c.deskFor(r.Context(), form.Get("queue"))
	if err != nil {
		return nil, triage.Filter{}, err
	}
	filter, err := selectorOf(form).filter(time.Now())
	if err == nil && form.Has("ticked") && len(filter.IDs) == 0 { // It must not pass for the whole queue.
		err = errors.New("no letter is selected")
	}
	if err != nil {
		return nil, filter, invalid(err)
	}
	filter.Redaction = c.config.Redaction
	return d, filter, nil
}

// plan starts a job, which changes nothing until it is run.
func (c *Console) plan(r *request) error {
	form := r.PostForm
	d, filter, err := c.selected(r, form)
	if err != nil {
		return err
	}
	j := &job{desk: d, jobView: jobView{
		Queue: d.queue, Owner: r.user.Name, Action: action(form.Get("action")), Stage: planning,
		Filter: filter, Choices: choicesOf(form), Edited: form.Get("payload"), Causes: knownCauses(r.Context(), d),
	}}
	options, err := j.Choices.options()
	switch {
	case err != nil:
		return invalid(err)
	case j.Action == edit && (len(filter.IDs) != 1 || !form.Has("payload")):
		return invalid(errors.New("an edit needs one letter and its new payload"))
	case j.Action == edit:
		if page, err := c.editForm(r); err == nil && page != nil && page.Problem != "" {
			return c.renderPart(r, http.StatusUnprocessableEntity, "edit", "layout", page)
		}
	case j.Action != replay && j.Action != discard:
		return invalid(fmt.Errorf("%q is not an action", j.Action))
	}
	options.Filter, options.Operator = filter, c.operator(r)
	if err := c.jobs.add(j); err != nil {
		return err
	}
	j.update(func() {
		j.begin(c.work, planning, ready, func(ctx context.Context) error {
			return d.inTurn(ctx, func() error {
				if j.Action == discard {
					return c.planDiscard(ctx, j)
				}
				return c.planReplay(ctx, j, options)
			})
		})
	})
	j.await(r)
	return r.redirect(link("job", "id", j.ID))
}

func knownCauses(ctx context.Context, d *desk) map[string]triage.Cause {
	causes := map[string]triage.Cause{}
	if snapshot := d.peek(); snapshot != nil {
		view, _ := snapshot.View(ctx, triage.Filter{}) // Only a filter can be wrong.
		for _, cause := range view.Causes {
			causes[cause.ID] = cause
		}
	}
	return causes
}

func (c *Console) planDiscard(ctx context.Context, j *job) error {
	selection, err := triage.Select(ctx, c.broker, j.Queue, j.Filter)
	if err != nil {
		return err
	}
	selection.Progress = func(removed int) { j.update(func() { j.Progress.Replayed = removed }) }
	j.update(func() { j.selection, j.Tally, j.Progress.Planned = selection, selection.Tally, selection.Count })
	return nil
}

func (c *Console) planReplay(ctx context.Context, j *job, options triage.ReplayOptions) error {
	if j.Action == edit {
		letter, err := c.fetch(ctx, j.Queue, j.Filter.IDs[0])
		if err != nil {
			return err
		}
		if letter.Message.Payload, err = c.edited(j.Edited, letter.Message.Payload); err != nil {
			return err
		}
		options.Edited = &letter.Message
	}
	options.Progress = func(progress triage.Progress) { j.update(func() { j.Progress = progress }) }
	plan, err := triage.PlanReplay(ctx, c.broker, j.Queue, options)
	if err != nil {
		return err
	}
	j.update(func() {
		j.plan, j.Report = plan, plan.Report
		j.Progress = triage.Progress{Planned: plan.Replayed, Canaries: plan.Canaries}
	})
	return nil
}

// ownJob finds a job that the user planned. The audit trail would name the planner for anyone else's click.
func (c *Console) ownJob(r *request, id string) (*job, error) {
	j, err := c.jobs.find(id)
	if err == nil && j.Owner != r.user.Name {
		return nil, refuse(http.StatusForbidden, "Someone else's plan", "Only the person who made a plan can run it. Make one of your own.")
	}
	return j, err
}

func (c *Console) run(r *request) error {
	j, err := c.ownJob(r, r.PostForm.Get("id"))
	if err != nil {
		return err
	}
	j.update(func() {
		switch {
		case j.Stage != ready: // a second click
		case j.Action == discard && !j.Saved && !r.PostForm.Has("no-copy"):
			err = refuse(http.StatusConflict, "Save a copy first", "Download the letters, or tick the box that says you need no copy.")
		default:
			change := j.change(triage.DiscardOptions{NoSave: !j.Saved, SavedAs: "a download", Operator: c.operator(r)})
			j.begin(c.work, running, finished, func(ctx context.Context) error {
				return j.desk.inTurn(ctx, func() error {
					defer c.forget()
					defer j.desk.drop()
					return change(ctx)
				})
			})
		}
	})
	if err != nil {
		return err
	}
	j.await(r)
	return r.redirect(link("job", "id", j.ID))
}

// change returns the work of a job that is ready. The caller holds j.mu.
func (j *job) change(discarding triage.DiscardOptions) func(context.Context) error {
	plan, selection := j.plan, j.selection
	j.Ran, j.Report, j.Tally = true, triage.Report{}, triage.Tally{}
	return func(ctx context.Context) error {
		if selection != nil {
			tally, err := selection.Discard(ctx, discarding)
			j.update(func() { j.Tally, j.Progress.Replayed = tally, tally.Count })
			return err
		}
		report, err := plan.Run(ctx)
		j.update(func() { j.Report, j.Progress.Replayed, j.Progress.Canaries = report, report.Replayed, report.Canaries })
		return err
	}
}

// cancel is open to everyone who may make changes, as anyone may have to stop a replay.
func (c *Console) cancel(r *request) error {
	j, err := c.jobs.find(r.PostForm.Get("id"))
	if err != nil {
		return err
	}
	if j.cancel(); !j.view().Ran {
		return r.redirect(j.view().Back())
	}
	j.await(r)
	return r.redirect(link("job", "id", j.ID))
}

type jobPage struct {
	jobView
	// Mine is set if the user may run it.
	Mine bool
}

func (c *Console) job(r *request) error {
	j, err := c.jobs.find(r.Form.Get("id"))
	if err != nil {
		return err
	}
	view := j.view()
	return c.render(r, "job", jobPage{view, view.Owner == r.user.Name && !r.user.ReadOnly})
}

// Selector is the job's queue and filter.
func (v jobView) Selector() selector { return selectorFor(v.Queue, v.Filter) }

// Back is the page that the job came from.
func (v jobView) Back() string {
	if len(v.Filter.IDs) == 1 {
		return link("letter", "queue", v.Queue, "id", v.Filter.IDs[0])
	}
	return v.Selector().With("id").Link("queue")
}

// Blocked reports whether the plan leaves letters for a reason that its options can lift.
func (v jobView) Blocked() bool {
	return slices.ContainsFunc(v.Report.Groups, func(group triage.Group) bool {
		return group.LeftBecause != "" && group.LeftBecause != triage.NeedsDecision
	})
}

// Canaries returns the first of the canaries, the largest first.
func (v jobView) Canaries() []triage.Canary {
	canaries := slices.Clone(v.Progress.Canaries)
	slices.SortStableFunc(canaries, func(a, b triage.Canary) int { return b.Letters - a.Letters })
	return canaries[:min(len(canaries), pageSize)]
}

// Stopped counts the causes that a canary has stopped.
func (v jobView) Stopped() (n int) {
	for _, canary := range v.Progress.Canaries {
		if canary.Verdict == triage.Failed || canary.Verdict == triage.Silent {
			n++
		}
	}
	return n
}

// EditedView is the payload that an edit would send.
func (v jobView) EditedView() payloadView { return viewPayload([]byte(v.Edited)) }
