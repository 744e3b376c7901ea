package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

type letterPage struct {
	Queue string
	*deadletter.Letter
	// SeenAt is when the letter was read from the broker.
	SeenAt time.Time
	Cause  string
	Steps  []triage.Step
	// Repeats marks the steps whose error is the one before.
	Repeats  []bool
	Payload  payloadView
	Editable bool
	Place    []field
	Native   []field
	traceURL string
}

// TraceLink returns the address of a trace, or "" if no trace URL is set.
func (p letterPage) TraceLink(id string) string {
	return strings.ReplaceAll(p.traceURL, traceIDMark, url.QueryEscape(id))
}

func letterKey(queue, id string) string { return link("", queue, id) }

// lookUp returns a redacted letter from the queue's snapshot, or else from the broker. It is nil while that takes.
func (c *Console) lookUp(r *request) (page *letterPage, err error) {
	d, err := c.deskFor(r.Context(), r.Form.Get("queue"))
	if err != nil {
		return nil, err
	}
	id := r.Form.Get("id")
	page = &letterPage{Queue: d.queue, traceURL: c.config.TraceURL}
	if snapshot := d.peek(); snapshot != nil {
		if letter, found, err := snapshot.Letter(id); found || err != nil {
			page.Letter, page.SeenAt = &letter, snapshot.State().TakenAt
			return page, err
		}
	}
	ctx, cancel := briefly(r)
	defer cancel()
	found := c.letters.get(ctx, letterKey(d.queue, id), func(ctx context.Context) (hidden *deadletter.Letter, err error) {
		err = d.inTurn(ctx, func() error {
			letter, err := c.fetch(ctx, d.queue, id)
			if err == nil {
				hidden = new(c.config.Redaction.Apply(&letter))
			}
			return err
		})
		return hidden, err
	})
	if !found.pending {
		page.Letter, page.SeenAt, err = found.value, found.at, found.err
	}
	return page, err
}

// fetch reads a letter from the broker, without redaction.
func (c *Console) fetch(ctx context.Context, queue, id string) (deadletter.Letter, error) {
	for letter, err := range triage.Scan(ctx, c.broker, queue, triage.Filter{IDs: []string{id}, Limit: 1}) {
		return letter, err
	}
	return deadletter.Letter{}, refuse(http.StatusNotFound, "This letter is no longer parked",
		fmt.Sprintf("%s has no letter %q. It may have been replayed or discarded: search for its id to see the audit trail.", queue, id))
}

func (c *Console) letter(r *request) error {
	page, err := c.lookUp(r)
	if err != nil {
		return err
	} else if page.Letter == nil {
		return c.loading(r, "Looking for the letter")
	}
	page.Steps, page.Payload = triage.Timeline(page.Letter), viewPayload(page.Message.Payload)
	page.Repeats = make([]bool, len(page.Steps))
	last := ""
	for i, step := range page.Steps {
		page.Repeats[i], last = step.Error != "" && step.Error == last, cmp.Or(step.Error, last)
	}
	page.Cause = triage.CauseOf(page.Letter)
	_, err = c.editable(page.Message.Payload)
	page.Editable = err == nil

	o, p := &page.Origin, &page.Message.Properties
	page.Place = known(
		field{"Topic", o.Topic}, field{"Group", o.Group}, field{"Partition", optional(o.Partition)}, field{"Offset", optional(o.Offset)},
		field{"Exchange", o.Exchange}, field{"Routing keys", strings.Join(o.RoutingKeys, ", ")},
		field{"Handler", o.Handler}, field{"Host", o.Host}, field{"Broker", o.Broker}, field{"Written by", string(page.Dialect)},
	)
	page.Native = known(
		field{"key", string(page.Message.Key)}, field{"content type", p.ContentType}, field{"content encoding", p.ContentEncoding},
		field{"message id", p.MessageID}, field{"correlation id", p.CorrelationID}, field{"reply to", p.ReplyTo}, field{"type", p.Type},
		field{"app id", p.AppID}, field{"user id", p.UserID}, field{"expiration", p.Expiration},
		field{"priority", strings.TrimLeft(fmt.Sprint(p.Priority), "0")},
	)
	return c.render(r, "letter", page)
}

// Name is what people call the letter.
func (p letterPage) Name() string { return cmp.Or(p.BusinessID, p.MessageID, p.ID) }

func known(fields ...field) []field {
	return slices.DeleteFunc(fields, func(f field) bool { return f.Value == "" })
}

func optional[T int32 | int64](n *T) string {
	if n == nil {
		return ""
	}
	return fmt.Sprint(*n)
}
