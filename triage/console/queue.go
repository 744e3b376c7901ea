package console

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console/internal/snapshots"
)

const (
	pageSize = 50
	// A queue shows its largest causes, and more of them on request.
	shownCauses, mostCauses = 8, 200
	// filterTime is how long a page waits for a filter, before it shows the matches so far.
	filterTime = 150 * time.Millisecond
)

type queuePage struct {
	Queue string
	// Asked is the selector as it was typed. Exact has moments for its ages, so that an action takes what is shown.
	Asked, Exact selector
	// Invalid says what is wrong with the filter. There is no View then.
	Invalid string
	*snapshots.View
	Fresh freshness
	// Working is set while the scan or the filter is still going.
	Working bool

	Legend     []legendItem
	Chart      *chart
	Top        []triage.Cause
	MoreCauses int
	AllCauses  bool
	Rows       []snapshots.Summary
	Pager      pager
}

// HasMoreFilters reports whether a filter is set that the form hides at first.
func (p queuePage) HasMoreFilters() bool {
	return p.Invalid != "" || slices.ContainsFunc([]string{"origin", "id", "trace", "where", "limit"}, p.Asked.Has)
}

type legendItem struct {
	Reason deadletter.Reason
	Count  int
	Chosen bool
	Link   string
}

// freshness compares a snapshot with the queue as it is now.
type freshness struct {
	Asked selector
	snapshots.State
	// Depth is negative if it is unknown.
	Depth int
	// Partial is set if the scan ended well, but could not see or keep everything.
	Partial bool
	Problem string
}

func (c *Console) freshnessOf(ctx context.Context, asked selector, state snapshots.State) freshness {
	f := freshness{Asked: asked, State: state, Depth: -1, Problem: explain(state.Err), Partial: errors.Is(state.Err, brokers.ErrIncomplete)}
	listing := c.list(ctx)
	if at := indexOf(listing.value, asked.Get("queue")); at >= 0 {
		if depth := listing.value[at].Depth; state.Done && listing.at.After(state.TakenAt) || !state.Done && depth > state.Letters {
			f.Depth = depth
		}
	}
	return f
}

func (c *Console) queue(r *request) error {
	asked := selectorOf(r.Form)
	d, err := c.deskFor(r.Context(), asked.Get("queue"))
	if err != nil {
		return err
	}
	isNew := d.peek() == nil
	snapshot := c.snapshot(d)
	if snapshot == nil {
		return c.loading(r, "Waiting until other queues have been read")
	} else if isNew { // A short queue is then shown whole at once.
		ctx, cancel := briefly(r)
		snapshot.Wait(ctx)
		cancel()
	}
	page := queuePage{Queue: d.queue, Asked: asked, AllCauses: r.Form.Has("causes")}
	ctx, cancel := context.WithTimeout(r.Context(), filterTime)
	defer cancel()
	filter, err := asked.filter(cmp.Or(snapshot.State().TakenAt, time.Now()))
	if err == nil {
		page.View, err = snapshot.View(ctx, filter)
	}
	cancel() // The depth is not worth waiting for.
	if err != nil {
		page.Invalid, page.Fresh = explain(err), c.freshnessOf(ctx, asked, snapshot.State())
		return c.renderPart(r, http.StatusBadRequest, "queue", "layout", page)
	}
	page.Exact, page.Fresh = selectorFor(d.queue, filter), c.freshnessOf(ctx, asked, page.State)
	page.arrange(r.Form.Get("page"))
	return c.render(r, "queue", page)
}

func (p *queuePage) arrange(number string) {
	p.Working = !p.State.Done || p.Examined < p.State.Letters
	for _, reason := range reasons {
		if chosen := p.Asked.Holds("reason", string(reason)); chosen || p.ByReason[reason] > 0 {
			p.Legend = append(p.Legend, legendItem{reason, p.ByReason[reason], chosen, p.Asked.Toggle("reason", string(reason)).Link("queue")})
		}
	}
	p.Chart = newChart(p.Histogram, p.Asked)
	shown := shownCauses
	if p.AllCauses {
		shown = mostCauses
	}
	p.Top = p.Causes[:min(shown, len(p.Causes))]
	p.MoreCauses = len(p.Causes) - len(p.Top)
	p.Pager = newPager(number, p.Count, func(page string) string { return p.Asked.With("page", page).Link("queue") + "#letters" })
	p.Rows = p.Letters(p.Pager.From-1, pageSize)
}

// freshness serves the line that an open tab keeps up to date. It neither starts a snapshot nor keeps one alive.
func (c *Console) freshness(r *request) error {
	asked := selectorOf(r.Form)
	_, err := c.deskFor(r.Context(), asked.Get("queue"))
	if err != nil {
		return err
	}
	// The tab says what it shows, which may be older than the snapshot that is there now.
	state := snapshots.State{Done: true}
	if state.TakenAt, err = time.Parse(time.RFC3339Nano, r.Form.Get("taken")); err == nil {
		state.Letters, err = strconv.Atoi(r.Form.Get("letters"))
	}
	if err != nil {
		return invalid(err)
	}
	return c.renderPart(r, http.StatusOK, "queue", "freshness", queuePage{Fresh: c.freshnessOf(r.Context(), asked, state)})
}

func (c *Console) refresh(r *request) error {
	asked := selectorOf(r.PostForm)
	d, err := c.deskFor(r.Context(), asked.Get("queue"))
	if err != nil {
		return err
	}
	d.drop()
	c.letters.forget()
	return r.redirect(asked.Link("queue"))
}

// pager is a place in a list. From and To count from 1.
type pager struct {
	From, To, Count       int
	First, Previous, Next string
	Last                  string
	Number, Pages         int
}

// newPager takes the nearest page that exists, since a list can shrink under a link.
func newPager(asked string, count int, link func(page string) string) pager {
	number, _ := strconv.Atoi(asked)
	p := pager{Count: count, Pages: max(1, (count+pageSize-1)/pageSize)}
	p.Number = min(max(number, 1), p.Pages)
	p.From, p.To = (p.Number-1)*pageSize+1, min(p.Number*pageSize, count)
	if p.Number > 1 {
		p.First, p.Previous = link("1"), link(strconv.Itoa(p.Number-1))
	}
	if p.Number < p.Pages {
		p.Next, p.Last = link(strconv.Itoa(p.Number+1)), link(strconv.Itoa(p.Pages))
	}
	return p
}
