package intake

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/internal/telemetry"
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
	return cmp.Or(d.Send(ctx, to, messages)...)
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
	Letter    *deadletter.Letter
	// GiveUp is optional.
	GiveUp func() bool
	// Holding, if set, counts this hold for as long as it is in trouble.
	Holding *atomic.Int64
}

// Until calls store, with backoff, until it succeeds or there is reason to give up.
func (h Hold) Until(ctx context.Context, store func() error) error {
	trouble := &trouble{Hold: h}
	defer trouble.end()
	slow := time.AfterFunc(slowConfirm, func() { trouble.complain(ctx, "no confirm from the broker yet") })
	defer slow.Stop()

	var schedule backoff.BackOff
	for {
		err := store()
		if err == nil || ctx.Err() != nil || errors.Is(err, driver.ErrClosed) {
			return err
		}
		slow.Stop()
		trouble.complain(ctx, safetext.WithoutPasswords(err.Error()))
		if schedule == nil {
			schedule = NewBackOff()
		}
		if !Sleep(ctx, schedule.NextBackOff()) || h.GiveUp != nil && h.GiveUp() {
			return err
		}
	}
}

type trouble struct {
	Hold
	mu           sync.Mutex
	begun, ended bool
}

func (t *trouble) complain(ctx context.Context, cause string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended {
		return
	}
	if !t.begun && t.Holding != nil {
		t.Holding.Add(1)
	}
	t.begun = true
	t.Log.LogAttrs(ctx, slog.LevelWarn, t.Complaint, append(telemetry.LogIDs(t.Letter), slog.String("error", cause))...)
}

func (t *trouble) end() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended = true; t.begun && t.Holding != nil {
		t.Holding.Add(-1)
	}
}
