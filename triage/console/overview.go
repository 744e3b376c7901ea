package console

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/triage"
)

func (c *Console) list(ctx context.Context) answer[[]triage.ParkingQueue] {
	return c.listing.get(ctx, "", func(ctx context.Context) ([]triage.ParkingQueue, error) {
		// RabbitMQ does not count the letters that a scan holds, so the console's own must not make a queue look clear.
		last, scanned := c.listing.peek(""), c.beingRead()
		queues, err := c.queues(ctx)
		scanned = append(scanned, c.beingRead()...)
		for i, queue := range queues {
			if !slices.Contains(scanned, queue.Name) {
				continue
			} else if at := indexOf(last, queue.Name); at >= 0 {
				queues[i].Depth = max(queue.Depth, last[at].Depth)
			}
		}
		return queues, err
	})
}

func indexOf(queues []triage.ParkingQueue, name string) int {
	return slices.IndexFunc(queues, func(queue triage.ParkingQueue) bool { return queue.Name == name })
}

func (c *Console) queues(ctx context.Context) (named []triage.ParkingQueue, failure error) {
	all, err := triage.Queues(ctx, c.broker)
	if len(c.config.Queues) == 0 {
		return all, err
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(c.config.Queues))) {
		if at := indexOf(all, name); at >= 0 {
			named = append(named, all[at])
		} else if depth, err := triage.Depth(ctx, c.broker, name); err == nil { // Not every broker lists its queues.
			named = append(named, triage.ParkingQueue{Name: name, Depth: depth})
		} else {
			failure = cmp.Or(failure, err)
		}
	}
	return named, failure
}

type overviewPage struct {
	Queues                 []overviewRow
	Parked, Waiting, Ready int
	// Troubled counts the queues that hold letters.
	Troubled int
	Oldest   time.Time
	// Late is the time of the figures, if the broker is slow to give newer ones.
	Late    time.Time
	Problem string
}

type overviewRow struct {
	triage.ParkingQueue
	Oldest time.Time
	// Unknown says why Oldest is.
	Unknown string
}

func (c *Console) overview(r *request) error {
	ctx, cancel := briefly(r)
	defer cancel()
	listing := c.list(ctx)
	if listing.at.IsZero() {
		if !r.isPoll() || r.Header.Get("HX-Trigger") == "loading" {
			return c.loading(r, "Asking the broker for its queues")
		}
		r.w.WriteHeader(http.StatusNoContent) // The page keeps what it has.
		return nil
	}
	const late = 10 * time.Second
	page := overviewPage{Problem: explain(listing.err)}
	if time.Since(listing.at) > late {
		page.Late = listing.at
	}
	for _, queue := range listing.value {
		row := overviewRow{ParkingQueue: queue}
		if queue.Depth > 0 {
			row.Oldest, row.Unknown = c.oldest(ctx, queue.Name)
			page.Troubled++
		}
		if !row.Oldest.IsZero() && (page.Oldest.IsZero() || row.Oldest.Before(page.Oldest)) {
			page.Oldest = row.Oldest
		}
		for _, sub := range queue.Subscriptions {
			page.Ready += sub.Ready
		}
		page.Queues, page.Parked, page.Waiting = append(page.Queues, row), page.Parked+queue.Depth, page.Waiting+queue.Waiting
	}
	// Sorting by depth would make rows jump under the pointer.
	slices.SortStableFunc(page.Queues, func(a, b overviewRow) int { return cmp.Compare(min(b.Depth, 1), min(a.Depth, 1)) })
	return c.render(r, "overview", page)
}

// watching bounds the overview's scans, for a broker with many parking queues.
const watching = 4

func (c *Console) oldest(ctx context.Context, queue string) (oldest time.Time, unknown string) {
	reading := c.readings.get(ctx, queue, func(ctx context.Context) (triage.Reading, error) {
		if err := c.watchers.Acquire(ctx, 1); err != nil {
			return triage.Reading{}, err
		}
		defer c.watchers.Release(1)
		return c.watch(ctx, c.desk(queue))
	})
	switch {
	case !reading.value.Oldest.IsZero():
		return reading.value.Oldest, ""
	case reading.err != nil && !errors.Is(reading.err, brokers.ErrQueueNotFound):
		return oldest, "age unknown: " + explain(reading.err)
	case reading.value.Undated > 0:
		return oldest, "age unknown"
	default:
		return oldest, "finding the oldest…"
	}
}

func (c *Console) operator(r *request) triage.Operator {
	return triage.Operator{Name: r.user.Name, NoAudit: c.config.NoAudit}
}

func (c *Console) pause(r *request) error {
	name := r.PostForm.Get("subscription")
	listing := c.list(r.Context())
	if !slices.ContainsFunc(listing.value, func(queue triage.ParkingQueue) bool {
		return slices.ContainsFunc(queue.Subscriptions, func(sub triage.Subscription) bool { return sub.Name == name })
	}) {
		return cmp.Or(listing.err, refuse(http.StatusNotFound, "No such subscription", "The overview has no subscription by that name."))
	}
	defer c.forget()
	if err := triage.SetPaused(r.Context(), c.broker, name, r.PostForm.Get("paused") == "true", c.operator(r)); err != nil {
		return err
	}
	return r.redirect("./")
}
