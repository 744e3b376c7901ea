package console

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

type findPage struct {
	ID string
	triage.Found
	// More counts the parked letters that are not shown.
	More int
	At   time.Time
}

func (c *Console) find(r *request) error {
	const longest = 1000
	id := strings.TrimSpace(r.Form.Get("q"))
	if id == "" {
		return c.render(r, "find", findPage{})
	} else if len(id) > longest {
		return refuse(http.StatusBadRequest, "That cannot be done", "The id is longer than the limit of 1,000 bytes.")
	}
	ctx, cancel := briefly(r)
	defer cancel()
	found := c.searches.get(ctx, id, func(ctx context.Context) (findPage, error) { return c.search(ctx, id) })
	switch parked := found.value.Parked; {
	case found.pending:
		return c.loading(r, "Searching the parking queues and the audit trail")
	case found.err != nil:
		return found.err
	case len(parked) == 1 && len(found.value.Unseen) == 0 && !r.Form.Has("all") && !r.isPoll():
		return r.redirect(link("letter", "queue", parked[0].Queue, "id", parked[0].Letter.ID))
	}
	return c.render(r, "find", found.value)
}

func (c *Console) search(ctx context.Context, id string) (findPage, error) {
	if err := c.searching.Acquire(ctx, 1); err != nil {
		return findPage{}, err
	}
	defer c.searching.Release(1)
	found, err := triage.Find(ctx, c.broker, id, triage.FindOptions{
		Queues: c.config.Queues, Redaction: c.config.Redaction,
		Around: func(queue string, scan func() error) error {
			const patience = 20 * time.Second // A replay may keep its turn for hours.
			waiting, cancel := context.WithTimeout(ctx, patience)
			defer cancel()
			scanErr := errors.New("the console is busy with it")
			_ = c.desk(queue).inTurn(waiting, func() error { scanErr = scan(); return nil })
			return scanErr
		},
	})
	more := max(0, len(found.Parked)-pageSize)
	found.Parked, found.Changes = slices.Clone(found.Parked[:len(found.Parked)-more]), newestFirst(found.Changes)
	for _, parked := range found.Parked {
		c.letters.put(letterKey(parked.Queue, parked.Letter.ID), &parked.Letter)
	}
	for i, unseen := range found.Unseen {
		found.Unseen[i] = safetext.WithoutPasswords(unseen)
	}
	return findPage{id, found, more, time.Now()}, err
}

func newestFirst(changes []triage.Change) []triage.Change {
	changes = slices.Clone(changes)
	slices.SortStableFunc(changes, func(a, b triage.Change) int { return b.At.Compare(a.At) })
	return changes
}

type auditPage struct {
	Queue   string
	Changes []triage.Change
	Pager   pager
	At      time.Time
	Problem string
}

func (c *Console) audit(r *request) error {
	queue, queues := r.Form.Get("queue"), c.config.Queues
	if queue != "" {
		if _, err := c.deskFor(r.Context(), queue); err != nil {
			return err
		}
	}
	if queue != "" || len(queues) == 0 {
		queues = []string{queue}
	}
	ctx, cancel := briefly(r)
	defer cancel()
	trail := c.changes.get(ctx, queue, func(ctx context.Context) (all []triage.Change, failure error) {
		for _, queue := range queues {
			changes, err := triage.Audit(ctx, c.broker, triage.AuditOptions{Queue: queue, Redaction: c.config.Redaction})
			all, failure = append(all, changes...), cmp.Or(failure, err)
		}
		return newestFirst(all), failure
	})
	if trail.pending {
		return c.loading(r, "Reading the audit trail")
	}
	page := auditPage{Queue: queue, At: trail.at, Problem: explain(trail.err)}
	page.Pager = newPager(r.Form.Get("page"), len(trail.value), func(page string) string { return link("audit", "queue", queue, "page", page) })
	page.Changes = trail.value[page.Pager.From-1 : page.Pager.To]
	return c.render(r, "audit", page)
}

type doctorPage struct {
	Findings []triage.Finding
	At       time.Time
	Problem  string
}

func (c *Console) doctor(r *request) error {
	ctx, cancel := briefly(r)
	defer cancel()
	found := c.findings.get(ctx, "", func(ctx context.Context) ([]triage.Finding, error) { return triage.Examine(ctx, c.broker) })
	if found.pending {
		return c.loading(r, "Examining the broker's settings")
	}
	return c.render(r, "doctor", doctorPage{found.value, found.at, explain(found.err)})
}
