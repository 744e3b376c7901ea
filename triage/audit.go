package triage

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// An audit trail is a parking queue, since every adapter can already keep and
// read those without loss. A change writes a record before it does anything, one
// for each page of letters, and one with its outcome.

const (
	trailSuffix = ".audit-trail"
	// lettersPerRecord keeps a record below a megabyte, the smallest limit among brokers.
	lettersPerRecord = 500
	// storeTimeout bounds the wait for confirms that an interruption must not cut short.
	storeTimeout = 25 * time.Second
)

// ErrNoAudit means that a change was refused, or stopped, as it could not be recorded.
var ErrNoAudit = errors.New("cannot write to the audit trail")

func trailOf(queue string) string {
	return strings.TrimSuffix(strings.TrimSuffix(queue, trailSuffix), ".dlq") + trailSuffix
}

// Operator is who makes a change.
type Operator struct {
	// Name defaults to user@host of this process. It is a claim: the broker does not check it.
	Name string
	// NoAudit makes changes without recording them, for a user who may not write the trail.
	NoAudit bool
}

func (o Operator) name() string {
	if o.Name != "" {
		return o.Name
	}
	name := "unknown"
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	host, _ := os.Hostname() // empty on failure
	return name + "@" + cmp.Or(host, "unknown")
}

// Change is one entry of the audit trail.
type Change struct {
	ID  string    `json:"id"`
	At  time.Time `json:"at"`
	Who string    `json:"who"`
	// Action is replay, edit, discard, import, move, pause, resume, topology or forget.
	Action string `json:"action"`
	Queue  string `json:"queue"`
	// Filter is what selected the letters. Its ids are cut to the first 100.
	Filter Filter `json:"filter,omitzero"`
	// Detail says more, such as where letters were saved or moved.
	Detail string `json:"detail,omitempty"`
	// Original is an edited letter's message, as it was parked.
	Original *deadletter.Envelope `json:"original,omitempty"`

	// Outcome is empty while the change runs, and if its process was killed.
	Outcome string    `json:"outcome,omitempty"`
	EndedAt time.Time `json:"ended_at,omitzero"`
	// Count is how many messages it changed, and Letters are those of them that were asked for.
	Count   int             `json:"count,omitempty"`
	Letters []ChangedLetter `json:"letters,omitempty"`
}

// ChangedLetter names a letter in the audit trail. It holds no payload.
type ChangedLetter struct {
	ID         string            `json:"id"`
	MessageID  string            `json:"message_id,omitempty"`
	BusinessID string            `json:"business_id,omitempty"`
	TraceID    string            `json:"trace_id,omitempty"`
	Reason     deadletter.Reason `json:"reason,omitempty"`
	// To is where a replay sent it.
	To string `json:"to,omitempty"`
}

// maxIDBytes is what the trail keeps of an id.
const maxIDBytes = 255

func changedLetter(letter *deadletter.Letter, to string) ChangedLetter {
	return ChangedLetter{
		ID: letter.ID, MessageID: safetext.Fit(letter.MessageID, maxIDBytes), BusinessID: safetext.Fit(letter.BusinessID, maxIDBytes),
		TraceID: letter.TraceID, Reason: letter.Reason, To: to,
	}
}

// auditRecord is version 1 of the trail's format. The records of a change repeat its head, and add up to it.
type auditRecord struct {
	Version int `json:"v"`
	// Number counts a change's records, so that a duplicate is not added twice.
	Number int `json:"n"`
	Change
}

// recorder writes one change's records.
type recorder struct {
	broker  *brokers.Broker
	head    Change
	skip    bool
	written int
	// noting is the page that is being recorded in the background.
	noting errgroup.Group
}

// begin records a change before it is made. The caller fills in Action, Queue and what else describes it.
func (o Operator) begin(ctx context.Context, broker *brokers.Broker, change Change) (*recorder, error) {
	const mostIDs = 100
	change.ID, change.At, change.Who = strings.ToLower(rand.Text()[:12]), time.Now().UTC(), o.name()
	change.Filter.IDs = change.Filter.IDs[:min(len(change.Filter.IDs), mostIDs)]
	r := &recorder{
		broker: broker, skip: o.NoAudit,
		head: Change{ID: change.ID, At: change.At, Who: change.Who, Action: change.Action, Queue: change.Queue},
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return r, r.write(ctx, change)
}

// record makes a change that touches no letters, between its two records.
func (o Operator) record(ctx context.Context, broker *brokers.Broker, change Change, apply func() error) error {
	r, err := o.begin(ctx, broker, change)
	if err != nil {
		return err
	}
	return r.end(ctx, "done", apply())
}

// steady returns a context for confirms, which outlives an interruption.
func steady(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
}

func toParking(queue string) driver.Destination {
	return driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: queue}}
}

func (r *recorder) write(ctx context.Context, parts ...Change) error {
	if r.skip || len(parts) == 0 {
		return nil
	}
	messages := make([]deadletter.Envelope, len(parts))
	for i, part := range parts {
		r.written++
		payload, err := json.Marshal(auditRecord{Version: 1, Number: r.written, Change: part})
		if err != nil {
			return fmt.Errorf("%w: %w", ErrNoAudit, err)
		}
		const persistent = 2
		messages[i] = deadletter.Envelope{Payload: payload, Properties: deadletter.Properties{DeliveryMode: persistent}}
	}
	ctx, cancel := steady(ctx)
	defer cancel()
	trail := trailOf(r.head.Queue)
	if err := intake.Send(ctx, r.broker.Driver(), toParking(trail), messages...); err != nil {
		return fmt.Errorf("%w %q: %v", ErrNoAudit, trail, err) //nolint:errorlint // It must not pass for the change's own error.
	}
	return nil
}

func (r *recorder) note(ctx context.Context, letters []ChangedLetter) error {
	var parts []Change
	for chunk := range slices.Chunk(letters, lettersPerRecord) {
		part := r.head
		part.Count, part.Letters = len(chunk), chunk
		parts = append(parts, part)
	}
	return r.write(ctx, parts...)
}

// noteLater is note for letters whose copies are already confirmed, so that the next page
// need not wait for it. It returns the error of the page before.
func (r *recorder) noteLater(ctx context.Context, letters []ChangedLetter) error {
	err := r.noting.Wait()
	if err == nil && len(letters) > 0 {
		r.noting.Go(func() error { return r.note(ctx, letters) })
	}
	return err
}

// end records the outcome, and returns the change's error or else its own.
func (r *recorder) end(ctx context.Context, outcome string, err error) error {
	part, err := r.head, cmp.Or(err, r.noting.Wait())
	switch part.EndedAt = time.Now().UTC(); {
	case err == nil:
		part.Outcome = outcome
	case errors.Is(err, context.Canceled):
		part.Outcome = "interrupted: " + outcome
	case outcome == "done":
		part.Outcome = "failed: " + err.Error()
	default:
		part.Outcome = outcome + "; failed: " + err.Error()
	}
	const longest = 2000
	part.Outcome = safetext.Fit(safetext.WithoutPasswords(part.Outcome), longest)
	return cmp.Or(err, r.write(ctx, part))
}
