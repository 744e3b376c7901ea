package nats

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// JetStream counts a message as pending from its first delivery until its acknowledgement,
// also once it is given back or its consumer is dead. So live replicas say what they hold.

const (
	// censusTime is how long a count waits for a further replica. One that is slower makes Ready too high.
	censusTime = 150 * time.Millisecond
	// reclaimSpan bounds the sequence numbers that a start goes through. Older orphans wait for their leases.
	reclaimSpan = 20_000
)

// countHeld returns how many deliveries the replicas hold, up to most. alone is set if it is certain that there is no replica.
func (l *link) countHeld(ctx context.Context, queue string, most int) (held int, alone bool, err error) {
	answers := make(chan *nats.Msg, maxPulls)
	inbox, err := l.conn.ChanSubscribe(l.conn.NewInbox(), answers)
	if err != nil {
		return 0, false, err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := l.conn.PublishRequest(censusSubject(queue), inbox.Subject, nil); err != nil {
		return 0, false, err
	}
	if err := l.conn.FlushTimeout(answerTimeout); err != nil {
		return 0, false, err
	}
	for held < most {
		select {
		case answer := <-answers:
			if statusOf(answer) == statusNoResponders {
				return 0, true, nil
			}
			n, _ := strconv.ParseUint(string(answer.Data), 10, 31)
			held += int(n)
		case <-time.After(censusTime):
			return held, false, nil
		case <-ctx.Done():
			return 0, false, ctx.Err()
		}
	}
	return most, false, nil
}

// join makes the stream answer the census. If it is the only replica, it first takes back what the last one
// held, so that those messages neither wait for their leases nor are overtaken by later ones.
func (s *stream) join(ctx context.Context, queue string) (err error) {
	l, pending, alone := s.link, 0, false
	for _, source := range s.sources {
		pending += source.info.NumAckPending
	}
	if pending > 0 {
		if alone, err = s.findOrphans(ctx, queue); err != nil {
			return err
		}
	}
	s.census, err = l.conn.Subscribe(censusSubject(queue), func(question *nats.Msg) {
		s.mu.Lock()
		held := len(s.held)
		s.mu.Unlock()
		_ = question.Respond(strconv.AppendInt(nil, int64(held), 10)) // Then it is not counted.
	})
	if err != nil || !alone {
		return err
	}
	// Where replicas may not subscribe, each would seem to be alone.
	if _, err := l.conn.RequestWithContext(ctx, censusSubject(queue), nil); errors.Is(err, nats.ErrNoResponders) {
		return nil
	}
	for _, source := range s.sources {
		if err := l.reclaim(ctx, source.info); err != nil {
			return errors.Join(err, s.census.Unsubscribe())
		}
	}
	return nil
}

// findOrphans reports whether all that its sources' info then shows as pending belongs to replicas that
// have ended. One may take more until its end, so that info is read between two counts that find none.
func (s *stream) findOrphans(ctx context.Context, queue string) (alone bool, err error) {
	if _, alone, err = s.link.countHeld(ctx, queue, 1); !alone {
		return false, err
	}
	for _, source := range s.sources {
		if source.info, err = s.link.consumer(ctx, source.info.Stream, source.info.Name); err != nil {
			return false, err
		}
	}
	_, alone, err = s.link.countHeld(ctx, queue, 1)
	return alone, err
}

// reclaim gives back, in order, whatever was pending when info was taken. The server ignores the other sequence numbers.
func (l *link) reclaim(ctx context.Context, info *jetstream.ConsumerInfo) error {
	if info.NumAckPending == 0 || info.Config.Metadata[metaVersion] == "" { // Others may share an adopted consumer.
		return nil
	}
	var subject string
	last := info.Delivered.Stream
	for sequence := max(info.AckFloor.Stream, last-min(last, reclaimSpan)) + 1; sequence <= last; sequence++ {
		subject = receiptFor(info, sequence)
		// A delay takes it out of the line for redelivery, where it may be ahead of its turn.
		if err := errors.Join(l.conn.Publish(subject, []byte(verdictRelease+" 1s")), l.conn.Publish(subject, []byte(verdictRelease))); err != nil {
			return err
		}
	}
	if subject == "" {
		return nil
	}
	if err := l.awaitVerdicts(ctx, subject); !errors.Is(err, nats.ErrNoResponders) {
		return err
	}
	return nil // The leases will do it.
}
