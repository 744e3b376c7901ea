package triage

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Step is one moment of a letter's journey.
type Step struct {
	Kind StepKind `json:"kind"`
	// At is zero if it is unknown.
	At   time.Time `json:"at,omitzero"`
	Text string    `json:"text"`
	// Error is that of a failed attempt, or of a death.
	Error string `json:"error,omitempty"`
	// Wait is the time from a failed attempt to its retry.
	Wait time.Duration `json:"wait,omitempty"`
	// TraceID is the trace that a replay left behind.
	TraceID string `json:"trace_id,omitempty"`
}

// StepKind says what happened in a step.
type StepKind string

// The kinds of step.
const (
	StepPublished StepKind = "published"
	StepAttempt            = StepKind(deadletter.EventAttempt)
	StepDeath              = StepKind(deadletter.EventDeath)
	StepReplay             = StepKind(deadletter.EventReplay)
	StepParked    StepKind = "parked"
)

// Timeline tells a letter's story, oldest first.
func Timeline(letter *deadletter.Letter) (steps []Step) {
	if at := letter.Message.Properties.Timestamp; !at.IsZero() && at.Year() <= 9999 && at.Year() >= 0 {
		steps = append(steps, Step{Kind: StepPublished, At: at, Text: "published, by the producer's clock"})
	}
	for _, event := range slices.Backward(letter.History) {
		step := Step{Kind: StepKind(event.Kind), At: event.At, Text: string(event.Kind), Error: event.Error}
		switch event.Kind {
		case deadletter.EventAttempt:
			step.Text = fmt.Sprintf("attempt %d failed (%s)", event.Attempt, event.Class)
			if !event.RetryAt.IsZero() {
				step.Wait = event.RetryAt.Sub(event.At).Round(time.Millisecond)
			}
		case deadletter.EventDeath:
			step.Text = fmt.Sprintf("dead-lettered from %s: %s", cmp.Or(event.Queue, "an unknown queue"), event.Reason)
			if event.Count > 1 {
				step.Text += fmt.Sprintf(", the first of %d times", event.Count)
			}
		case deadletter.EventReplay:
			step.Text, step.TraceID = "replayed to "+event.Queue, traceOf(event.Traceparent)
		}
		steps = append(steps, step)
	}
	return append(steps, Step{Kind: StepParked, At: letter.LastFailedAt, Text: "parked as " + string(letter.Reason)})
}
