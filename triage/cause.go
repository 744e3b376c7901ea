package triage

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// CauseOf returns the id that letters share if they have the same reason, origin and
// error, apart from its ids, numbers, addresses and quoted values.
func CauseOf(letter *deadletter.Letter) string {
	var buffer [2 * maxPatternBytes]byte
	key := append(append(buffer[:0], letter.Reason...), 0)
	key = append(append(key, letter.Origin.Queue...), 0)
	key = append(append(key, letter.Error.Type...), 0)
	sum := sha256.Sum256(appendFolded(key, letter.Error.Message))
	return hex.EncodeToString(sum[:5])
}

// causeOf keeps hidden values out of the id, against which guesses could be tried.
func (r Redaction) causeOf(letter *deadletter.Letter) string {
	if !r.IsZero() {
		letter = new(r.Apply(letter))
	}
	return CauseOf(letter)
}

// Cause is a group of letters that failed in the same way.
type Cause struct {
	// ID is empty for the rest of a reason's letters, in a queue with over 10,000 causes.
	ID     string            `json:"id"`
	Reason deadletter.Reason `json:"reason"`
	Origin string            `json:"origin"`
	// Inferred and FanOut are as in [Group].
	Inferred bool `json:"inferred,omitempty"`
	FanOut   bool `json:"fan_out,omitempty"`
	// Pattern is the error with * for what varies.
	Pattern   string `json:"pattern"`
	ErrorType string `json:"error_type,omitempty"`
	// Example is the id of one of the letters, and ExampleError its error.
	Example      string `json:"example"`
	ExampleError string `json:"example_error"`

	Count int `json:"count"`
	// ReplayedOften counts those that were already replayed three times.
	ReplayedOften int `json:"replayed_often,omitempty"`
	// First and Last span the letters' last failures, where those are known.
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`

	Remedy string `json:"remedy"`
	// Command is the next step, for a POSIX shell: a replay, or a look at the example.
	Command string `json:"command"`
}

// maxCauses bounds memory where errors do not fold.
const maxCauses = 10_000

// Diagnosis groups letters into causes as they are added. Set Queue first.
type Diagnosis struct {
	Queue string
	// Redaction applies to the causes' texts. Their ids do not depend on it.
	Redaction Redaction
	causes    map[string]*Cause
}

// Add counts a letter under its [CauseOf], which a caller that groups it often can keep.
func (d *Diagnosis) Add(cause string, letter *deadletter.Letter) {
	d.causeFor(cause, letter).count(letter.LastFailedAt, letter.Replays)
}

func (d *Diagnosis) causeFor(id string, letter *deadletter.Letter) *Cause {
	if d.causes == nil {
		d.causes = map[string]*Cause{}
	}
	cause := d.causes[id]
	switch {
	case cause != nil:
	case len(d.causes) < maxCauses:
		cause = newCause(id, d.Redaction.Apply(letter))
		d.causes[id] = cause
	default:
		if cause = d.causes[string(letter.Reason)]; cause == nil {
			cause = &Cause{Reason: letter.Reason, Pattern: "(other errors)", Example: letter.ID}
			d.causes[string(letter.Reason)] = cause
		}
	}
	return cause
}

func (c *Cause) count(failedAt time.Time, replays int) {
	if c.Count++; replays >= replayLimit {
		c.ReplayedOften++
	}
	if !failedAt.IsZero() && (c.First.IsZero() || failedAt.Before(c.First)) {
		c.First = failedAt
	}
	if failedAt.After(c.Last) {
		c.Last = failedAt
	}
}

// newCause copies its texts, which would otherwise keep whole messages in memory.
func newCause(id string, letter deadletter.Letter) *Cause {
	keep := func(text string) string { return strings.Clone(safetext.Fit(text, 2*maxPatternBytes)) }
	return &Cause{
		ID: id, Reason: letter.Reason, Origin: keep(letter.Origin.Queue), Inferred: letter.Origin.Inferred, FanOut: letter.Origin.TopicOnly,
		Pattern: keep(string(appendFolded(nil, letter.Error.Message))), ErrorType: keep(letter.Error.Type),
		Example: keep(letter.ID), ExampleError: keep(letter.Error.Message),
	}
}

// Causes returns the causes so far, the largest first.
func (d *Diagnosis) Causes() []Cause {
	causes := make([]Cause, 0, len(d.causes))
	for _, cause := range d.causes {
		cause.Remedy, cause.Command = cause.Reason.Remedy(), cause.command(d.Queue)
		causes = append(causes, *cause)
	}
	slices.SortFunc(causes, func(a, b Cause) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.ID, b.ID))
	})
	return causes
}

// command never waives the question, so the plan is seen before anything is sent.
func (c *Cause) command(queue string) string {
	flags := []string{"--cause", c.ID}
	switch {
	case c.ID == "":
		return safetext.Command("list", []string{queue}, "--reason", string(c.Reason))
	case c.Reason == deadletter.DeliveryLimit || c.Reason == deadletter.Unknown || c.Origin == "",
		c.Inferred && c.Origin != conventionalOwner(queue): // A header made that guess, and --to would vouch for it.
		return safetext.Command("show", []string{queue, c.Example})
	case c.Inferred:
		flags = append(flags, "--to", c.Origin)
	}
	if c.ReplayedOften == c.Count {
		flags = append(flags, "--force")
	}
	return safetext.Command("replay", []string{queue}, flags...)
}

// Diagnose groups all of a queue's matching letters. With an error it returns the causes of those that it read.
func Diagnose(ctx context.Context, broker *brokers.Broker, queue string, filter Filter, redaction Redaction) ([]Cause, error) {
	diagnosis := Diagnosis{Queue: queue, Redaction: redaction}
	err := browse(ctx, broker, queue, filter, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
		diagnosis.Add(CauseOf(letter), letter)
		return nil
	})
	return diagnosis.Causes(), err
}
