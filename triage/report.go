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
	Left int `json:"left"`
	// Gone counts the planned letters that someone else took first.
	Gone   int     `json:"gone,omitempty"`
	Groups []Group `json:"groups"`
	// Canaries has one for each cause, if the replay uses them.
	Canaries []Canary `json:"canaries,omitempty"`
	// Warnings say, in a plan, what is wrong with its targets.
	Warnings []string `json:"warnings,omitempty"`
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
	// Unverified is set when only the letters' own headers tie Target to this parking queue.
	Unverified bool `json:"unverified,omitempty"`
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
	NeedsTrust    Obstacle = "needs_trust"    // its origin could be forged; see TrustOrigins
	NotStored     Obstacle = "not_stored"     // the target did not confirm its copy
	NoRoom        Obstacle = "no_room"        // the target's backlog did not fall; see MaxBacklog
	CanaryStopped Obstacle = "canary_stopped" // see the report's Canaries
	NotReached    Obstacle = "not_reached"    // the replay was interrupted, or failed, first
)

// Canary is how one cause's letters fared.
type Canary struct {
	Cause   string  `json:"cause"`
	Target  string  `json:"target"`
	Verdict Verdict `json:"verdict"`
	// Letters is how many the plan has, and Sent how many of those were replayed.
	Letters int `json:"letters"`
	Sent    int `json:"sent"`
	// Passed counts first attempts that succeeded. Failed counts those that did not, or letters that came back.
	Passed int `json:"passed"`
	Failed int `json:"failed"`
}

// Verdict is what is known of a cause's replayed letters.
type Verdict string

// The verdicts.
const (
	Pending      Verdict = "pending"        // nothing yet
	Passed       Verdict = "passed"         // a Tailrace route reported that it handled them
	NotSeenAgain Verdict = "not_seen_again" // the consumer gives no receipts; it took them, and they did not come back in time
	Failed       Verdict = "failed"         // over a quarter of a wave failed again
	Silent       Verdict = "silent"         // nobody took them, or nobody finished them
	Untried      Verdict = "untried"        // too many of the target's other causes had failed
)

// Progress is the state of a running replay.
type Progress struct {
	Replayed int `json:"replayed"`
	// Planned is how many it will have replayed if all goes well.
	Planned int `json:"planned"`
	// Waiting says what it is waiting for, if anything.
	Waiting  string   `json:"waiting,omitempty"`
	Canaries []Canary `json:"canaries,omitempty"`
}

// groups counts letters by a Group whose Count is zero.
type groups map[Group]int

func (g groups) report() Report {
	maps.DeleteFunc(g, func(_ Group, count int) bool { return count == 0 })
	report := Report{Groups: slices.AppendSeq([]Group{}, maps.Keys(g))}
	for i, group := range report.Groups {
		report.Groups[i].Count = g[group]
		if group.LeftBecause == "" {
			report.Replayed += g[group]
		} else {
			report.Left += g[group]
		}
	}
	slices.SortFunc(report.Groups, func(a, b Group) int {
		return cmp.Or(cmp.Compare(a.LeftBecause, b.LeftBecause), a.target().compare(b.target()), cmp.Compare(a.Reason, b.Reason))
	})
	return report
}
