package triage

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Report says what a replay did, or would do, with the letters that matched its filter.
type Report struct {
	Replayed int `json:"replayed"`
	// Left counts the matching letters that stay parked.
	Left   int     `json:"left"`
	Groups []Group `json:"groups"`
	// UnknownIDs are the filter's ids that no matching letter has.
	UnknownIDs []string `json:"unknown_ids,omitempty"`
}

// Group counts letters with the same reason and the same fate.
type Group struct {
	Reason deadletter.Reason `json:"reason"`
	// Target is the queue that they go to, or would have.
	Target string `json:"target"`
	// FanOut is set when Target is a topic or an exchange, so that every subscriber gets them.
	FanOut bool `json:"fan_out,omitempty"`
	// Inferred is set when Target is a guess from the parking queue's name.
	Inferred bool `json:"inferred,omitempty"`
	// LeftBecause is empty for letters that are replayed.
	LeftBecause Obstacle `json:"left_because,omitempty"`
	Count       int      `json:"count"`
}

func (g Group) target() target { return target{g.Target, g.FanOut} }

// Obstacle is why a replay leaves a letter parked.
type Obstacle string

// The obstacles.
const (
	NeedsDecision Obstacle = "needs_decision" // its reason is not one that a replay takes unasked
	ReplayedOften Obstacle = "replayed_often" // it has come back three times; see Force
	NoTarget      Obstacle = "no_target"      // its origin is unknown, or only inferred; see To
	NeedsConsent  Obstacle = "needs_consent"  // its origin is a whole topic; see FanOut
	NotStored     Obstacle = "not_stored"     // the target did not confirm its copy
)

// tally counts letters by a Group whose Count is zero.
type tally map[Group]int

func (t tally) report(unknownIDs []string) Report {
	report := Report{Groups: slices.AppendSeq([]Group{}, maps.Keys(t)), UnknownIDs: unknownIDs}
	for i, group := range report.Groups {
		report.Groups[i].Count = t[group]
		if group.LeftBecause == "" {
			report.Replayed += t[group]
		} else {
			report.Left += t[group]
		}
	}
	slices.SortFunc(report.Groups, func(a, b Group) int {
		return cmp.Or(cmp.Compare(a.LeftBecause, b.LeftBecause), a.target().compare(b.target()), cmp.Compare(a.Reason, b.Reason))
	})
	return report
}
