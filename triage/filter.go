package triage

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Filter selects letters. A letter must match every field that is set, and one item of a list.
type Filter struct {
	// IDs are letter ids or message ids.
	IDs     []string            `json:"ids,omitempty"`
	Reasons []deadletter.Reason `json:"reasons,omitempty"`
	// Causes are ids from [CauseOf].
	Causes []string `json:"causes,omitempty"`
	// Origins are the queues or topics where letters failed.
	Origins []string `json:"origins,omitempty"`
	// Since and Before bound the time of the last failure. A letter without one matches neither.
	Since  time.Time `json:"since,omitzero"`
	Before time.Time `json:"before,omitzero"`
	// ErrorText is part of the last error's message or type, in any letter case.
	ErrorText string `json:"error_text,omitempty"`
	// TraceIDs match the producer's trace, the latest attempts', and those that replays left behind.
	TraceIDs []string `json:"trace_ids,omitempty"`
	// Where is a condition in the language of expr-lang.org, over payload (decoded JSON),
	// body (the payload as text), headers, key, message_id, business_id, attempts and replays.
	// A letter for which it cannot be worked out, as when a field is missing, does not match.
	Where string `json:"where,omitempty"`
	// Limit ends the selection after so many letters. Zero means all.
	Limit int `json:"limit,omitempty"`
	// Redaction hides values from ErrorText, Where and Causes, whose matches would otherwise give them away.
	// Causes are then those of the redacted letters, as the console has them.
	Redaction Redaction `json:"-"`
}

// Matcher returns the test that the filter stands for, apart from Limit. It is safe for concurrent use.
func (f Filter) Matcher() (func(*deadletter.Letter) bool, error) {
	if f.Limit < 0 {
		return nil, fmt.Errorf("the limit is %d; it must not be negative", f.Limit)
	}
	where, err := compileWhere(f.Where)
	if err != nil {
		return nil, err
	}
	ids, causes, origins := newSet(f.IDs), newSet(lowered(f.Causes)), newSet(f.Origins)
	traces, errorText := newSet(lowered(f.TraceIDs)), strings.ToLower(f.ErrorText)
	matchesText := func(l *deadletter.Letter) bool {
		if !f.Redaction.IsZero() {
			l = new(f.Redaction.Apply(l))
		}
		return (errorText == "" || strings.Contains(strings.ToLower(l.Error.Type+": "+l.Error.Message), errorText)) && where(l)
	}
	return func(l *deadletter.Letter) bool {
		return (ids == nil || ids[l.ID] || ids[l.MessageID]) &&
			(len(f.Reasons) == 0 || slices.Contains(f.Reasons, l.Reason)) &&
			(origins == nil || origins[l.Origin.Queue]) &&
			f.covers(l.LastFailedAt) &&
			(traces == nil || slices.ContainsFunc(traceIDs(l), func(id string) bool { return traces[id] })) &&
			(causes == nil || causes[f.Redaction.causeOf(l)]) &&
			(errorText == "" && f.Where == "" || matchesText(l))
	}, nil
}

func (f *Filter) covers(t time.Time) bool {
	if t.IsZero() {
		return f.Since.IsZero() && f.Before.IsZero()
	}
	return !t.Before(f.Since) && (f.Before.IsZero() || t.Before(f.Before))
}

// newSet returns nil for no items. An empty item selects nothing, and not every letter that lacks the field.
func newSet(items []string) map[string]bool {
	if len(items) == 0 {
		return nil
	}
	set := make(map[string]bool, len(items))
	for _, item := range items {
		set[item] = item != ""
	}
	return set
}

func lowered(items []string) []string {
	lower := make([]string, len(items))
	for i, item := range items {
		lower[i] = strings.ToLower(item)
	}
	return lower
}

// traceIDs returns every trace that the letter has been part of.
func traceIDs(letter *deadletter.Letter) (ids []string) {
	add := func(id string) {
		if id != "" && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	add(letter.TraceID)
	add(traceOf(letter.Message.Headers.Text("traceparent")))
	for i := range letter.History {
		add(traceOf(letter.History[i].Traceparent))
	}
	return ids
}

func traceOf(traceparent string) string {
	const start, end = 3, 35
	if len(traceparent) <= end || traceparent[start-1] != '-' || traceparent[end] != '-' {
		return ""
	}
	return traceparent[start:end]
}
