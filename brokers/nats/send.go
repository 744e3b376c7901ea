package nats

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	headerSchedule       = "Nats-Schedule"
	headerScheduleTarget = "Nats-Schedule-Target"
	// scheduleOverhead bounds what a schedule adds to the headers, as it waits or once it is due, apart from the queue's token.
	scheduleOverhead = 160

	// A stream drops what exceeds its queue of unwritten messages, so a long send waits for its confirms in parts.
	partMessages = 4096
	partBytes    = 8 << 20
)

// spare is the room that a destination's messages must leave.
func spare(to driver.Destination) int {
	if to.Kind != driver.ToQueue || to.Delay <= 0 {
		return 0
	}
	return scheduleOverhead + len(token(to.Subscription.Queue))
}

func (c *client) HeaderRoom(to driver.Destination, message *deadletter.Envelope) int {
	l := c.current.Load()
	t := l.targets.get(keyOf(to))
	if t == nil { // An adopted stream may have a limit of its own.
		ctx, cancel := context.WithTimeout(c.open, reconnectPatience)
		defer cancel()
		if t, _ = l.target(ctx, keyOf(to), nil); t == nil { // Send reports why.
			t = &target{limit: int(l.conn.MaxPayload())}
		}
	}
	if ample := min(t.limit-len(message.Payload), maxHeaderBytes) - spare(to) - mostHeaderBytes(message); ample >= maxHeaderBytes/2 {
		return ample
	}
	d := newDraft()
	defer d.discard()
	if d.write(message) != nil {
		return 0
	}
	return d.room(t.limit) - spare(to)
}

func (c *client) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	l, err := c.link(ctx)
	if err != nil {
		return driver.FailAll(len(messages), err)
	}
	errs := make([]error, len(messages))
	for start, end := 0, 0; start < len(messages); start = end {
		for bytes := 0; end < len(messages) && end-start < partMessages && bytes < partBytes; end++ {
			bytes += len(messages[end].Payload)
		}
		if err := l.send(ctx, to, messages[start:end], errs[start:end]); err != nil {
			copy(errs[start:], driver.FailAll(len(messages)-start, err))
			break
		}
		if i := slices.IndexFunc(errs[start:end], func(err error) bool { return errors.Is(err, errNoAnswer) }); i >= 0 {
			copy(errs[end:], driver.FailAll(len(messages)-end, errs[start+i]))
			break
		}
	}
	if cmp.Or(errs...) == nil {
		return nil
	}
	return errs
}

// send returns an error that holds for all the messages. If their stream has gone, it looks once more.
func (l *link) send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope, errs []error) error {
	var t *target
	key, d := keyOf(to), newDraft()
	defer d.discard()
	unheard := func(err error) bool { return errors.Is(err, nats.ErrNoResponders) }
	for again := false; ; again = true {
		var err error
		if t, err = l.target(ctx, key, t); err != nil {
			return err
		}
		l.exchange(ctx, errs, func(i int) *nats.Msg {
			if again && !unheard(errs[i]) {
				return nil
			}
			if errs[i] = d.fit(&messages[i], t.limit, spare(to), to.Kind); errs[i] != nil {
				return nil
			}
			if d.Subject = t.subject; spare(to) > 0 {
				d.Subject = waitSubject(to.Subscription.Queue, rand.Text())
				d.add(headerSchedule, "@at "+time.Now().Add(to.Delay).UTC().Format(time.RFC3339Nano))
				d.add(headerScheduleTarget, t.subject)
			}
			return &d.Msg
		})
		if err := l.stillReceived(ctx, key, t); err != nil || again || !slices.ContainsFunc(errs, unheard) {
			return err
		}
	}
}
