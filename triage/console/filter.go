package console

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/timetext"
	"github.com/tailrace-go/tailrace/triage"
)

// filterNames are a filter's parameters in a URL or a form, named like the command's flags.
var filterNames = []string{"reason", "cause", "origin", "since", "before", "error", "id", "trace", "where", "limit"}

// selector is a queue and a filter, as they stand in a URL. Its methods return copies.
type selector struct{ url.Values }

// selectorOf leaves out blank fields, which a form sends too.
func selectorOf(form url.Values) selector {
	s := selector{url.Values{"queue": {form.Get("queue")}}}
	for _, name := range filterNames {
		for _, value := range form[name] {
			if value = strings.TrimSpace(value); name == "reason" {
				value = strings.ToLower(value)
			}
			if value != "" {
				s.Add(name, value)
			}
		}
	}
	return s
}

func selectorFor(queue string, f triage.Filter) selector {
	form := url.Values{
		"queue": {queue}, "cause": f.Causes, "origin": f.Origins, "error": {f.ErrorText}, "id": f.IDs, "trace": f.TraceIDs, "where": {f.Where},
	}
	for _, reason := range f.Reasons {
		form.Add("reason", string(reason))
	}
	for name, t := range map[string]time.Time{"since": f.Since, "before": f.Before} {
		if !t.IsZero() {
			form.Set(name, stamp(t))
		}
	}
	if f.Limit > 0 {
		form.Set("limit", strconv.Itoa(f.Limit))
	}
	return selectorOf(form)
}

// filter counts ages back from now.
func (s selector) filter(now time.Time) (f triage.Filter, err error) {
	f = triage.Filter{
		IDs: s.Values["id"], Causes: s.Values["cause"], Origins: s.Values["origin"], TraceIDs: s.Values["trace"],
		ErrorText: s.Get("error"), Where: s.Get("where"),
	}
	for _, name := range s.Values["reason"] {
		reason, err := deadletter.ParseReason(name)
		if err != nil {
			return f, err
		}
		f.Reasons = append(f.Reasons, reason)
	}
	for name, t := range map[string]*time.Time{"since": &f.Since, "before": &f.Before} {
		if s.Has(name) {
			if *t, err = timetext.ParseTime(s.Get(name), now); err != nil {
				return f, err
			}
		}
	}
	if s.Has("limit") {
		if f.Limit, err = strconv.Atoi(s.Get("limit")); err != nil || f.Limit < 1 {
			return f, fmt.Errorf("the limit is %q; it must be a whole number from 1", s.Get("limit"))
		}
	}
	_, err = f.Matcher()
	return f, err
}

// Link addresses a page with the selector.
func (s selector) Link(page string) string { return page + "?" + s.Encode() }

// With sets one parameter.
func (s selector) With(name string, values ...string) selector {
	changed := selector{maps.Clone(s.Values)}
	if changed.Values[name] = values; len(values) == 0 {
		changed.Del(name)
	}
	return changed
}

// Toggle adds a value to a parameter, or removes it.
func (s selector) Toggle(name, value string) selector {
	values := s.Values[name]
	if s.Holds(name, value) {
		return s.With(name, slices.DeleteFunc(slices.Clone(values), func(other string) bool { return other == value })...)
	}
	return s.With(name, append(slices.Clip(values), value)...)
}

// Holds reports whether a parameter has a value.
func (s selector) Holds(name, value string) bool { return slices.Contains(s.Values[name], value) }

// Inputs returns a parameter's values for a form, where a blank one stands for none.
func (s selector) Inputs(name string) []string {
	if !s.Has(name) {
		return []string{""}
	}
	return s.Values[name]
}

// Terms returns the filter's parameters in their usual order.
func (s selector) Terms() (all []field) {
	for _, name := range filterNames {
		for _, value := range s.Values[name] {
			all = append(all, field{name, value})
		}
	}
	return all
}

// terms describes a filter in a few words, however many ids it has.
func terms(f triage.Filter) []field {
	const shownIDs = 3
	s := selectorFor("", f)
	if len(f.IDs) > shownIDs {
		s = s.With("id", slices.Concat(f.IDs[:shownIDs], []string{"and more"})...)
	}
	return s.Terms()
}
