package intake

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// Encode writes a letter into its message's headers, within the destination's limit.
func Encode(d driver.Driver, to driver.Destination, letter *deadletter.Letter) (copied deadletter.Envelope, counted bool) {
	room := math.MaxInt
	if limiter, ok := d.(driver.HeaderLimiter); ok {
		room = limiter.HeaderRoom(to, &letter.Message)
	}
	return letter.Encode(room)
}

// Send stores messages, and returns the first error.
func Send(ctx context.Context, d driver.Driver, to driver.Destination, messages ...deadletter.Envelope) error {
	for _, err := range d.Send(ctx, to, messages) {
		if err != nil {
			return err
		}
	}
	return nil
}

// CannotPark is the complaint of a Hold on a letter.
const CannotPark = "cannot park; holding the message"

// slowConfirm is how long a store may hang, as under a memory alarm, before the log says so.
const slowConfirm = 5 * time.Second

// Hold keeps a message in hand while its copy cannot be stored. Giving it back
// instead would run its handler again, uncounted.
type Hold struct {
	Log       *slog.Logger
	Complaint string
	MessageID string
	// GiveUp is optional.
	GiveUp func() bool
}

// Until calls store, with backoff, until it succeeds or there is reason to give up.
func (h Hold) Until(ctx context.Context, store func() error) error {
	err := h.try(ctx, store)
	if err == nil {
		return nil
	}
	schedule := newBackOff()
	for ; err != nil; err = h.try(ctx, store) {
		if ctx.Err() != nil || errors.Is(err, driver.ErrClosed) {
			return err
		}
		h.complain(ctx, safetext.WithoutPasswords(err.Error()))
		if !Sleep(ctx, schedule.NextBackOff()) || h.GiveUp != nil && h.GiveUp() {
			return err
		}
	}
	return nil
}

func (h Hold) try(ctx context.Context, store func() error) error {
	slow := time.AfterFunc(slowConfirm, func() { h.complain(ctx, "no confirm from the broker yet") })
	defer slow.Stop()
	return store()
}

func (h Hold) complain(ctx context.Context, cause string) {
	h.Log.WarnContext(ctx, h.Complaint, "message_id", h.MessageID, "error", cause)
}
