package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// Moved says what MoveBacklog did.
type Moved struct {
	Ready   int `json:"ready"`
	Waiting int `json:"waiting"`
	// Left counts what the source still had at the end, as when producers go on publishing to it.
	Left int `json:"left"`
}

const (
	// A backlog has ended after so long without a delivery: longer while more are expected.
	backlogPatience, backlogQuiet = 20 * time.Second, 1500 * time.Millisecond
	// gatherTime is how long a page waits for its next message.
	gatherTime = 20 * time.Millisecond
)

// MoveBacklog carries a subscription's ready messages and waiting retries to the same
// subscription on another broker, which it declares. Retries keep their attempts and
// their due times. Each message is removed only after its copy is confirmed. Stop or
// pause the source's consumers first: what they hold is not moved. progress may be nil.
func MoveBacklog(ctx context.Context, from, to *brokers.Broker, sub brokers.Subscription, operator Operator, progress func(moved int)) (moved Moved, err error) {
	drainer, err := capability[driver.Drainer](from, "hand over its waiting retries")
	if err = cmp.Or(err, refuseSame(from, to)); err != nil {
		return moved, err
	}
	if sub, err = sub.Resolve(from.Driver()); err != nil {
		return moved, err
	}
	before, err := from.Stats(ctx, sub)
	if err != nil {
		return moved, err
	}
	if err := to.Declare(ctx, sub); err != nil {
		return moved, fmt.Errorf("%s: %w", to, err)
	}
	audit, err := operator.begin(ctx, from, Change{Action: "move", Queue: sub.Queue, Detail: "the backlog, to " + to.String()})
	if err != nil {
		return moved, err
	}
	if err := refuseAlias(ctx, audit, to); err != nil {
		return moved, audit.end(ctx, "moved nothing", err)
	}
	m := backlogMove{to: to, sub: sub, audit: audit, expected: before.Ready + before.Waiting, progress: progress}
	if m.stream, err = drainer.Drain(ctx, sub, 2*pageLetters); err == nil {
		err = m.run(ctx)
		err = cmp.Or(err, m.stream.Close())
	}
	if err == nil {
		m.Left, err = remaining(ctx, from, sub)
	}
	return m.Moved, audit.end(ctx, fmt.Sprintf("moved %d ready and %d waiting", m.Ready, m.Waiting), err)
}

// remaining gives the last acknowledgements a moment to count.
func remaining(ctx context.Context, broker *brokers.Broker, sub brokers.Subscription) (int, error) {
	for deadline := time.Now().Add(backlogQuiet); ; {
		stats, err := broker.Stats(ctx, sub)
		if left := stats.Ready + stats.Waiting; err != nil || left == 0 || time.Now().After(deadline) || !intake.Sleep(ctx, backlogQuiet/10) {
			return left, err
		}
	}
}

type backlogMove struct {
	Moved
	to       *brokers.Broker
	sub      brokers.Subscription
	stream   driver.Stream
	audit    *recorder
	expected int
	progress func(int)
}

func (m *backlogMove) run(ctx context.Context) error {
	// Producers that are still running must not keep it going for ever.
	for moved := 0; moved < 2*m.expected+pageLetters; moved = m.Ready + m.Waiting {
		wait := backlogQuiet
		if moved < m.expected {
			wait = backlogPatience
		}
		page, err := m.gather(ctx, wait)
		if err != nil || len(page) == 0 {
			return err
		}
		if err := m.forward(ctx, page); err != nil {
			return err
		}
		if m.progress != nil {
			m.progress(m.Ready + m.Waiting)
		}
	}
	return nil
}

func (m *backlogMove) gather(ctx context.Context, wait time.Duration) (page []driver.Delivery, err error) {
	brief, cancel := context.WithCancel(ctx)
	defer cancel()
	idle := time.AfterFunc(wait, cancel)
	defer idle.Stop()
	for size := 0; len(page) < pageLetters && size < pageBytes; idle.Reset(gatherTime) {
		delivery, err := m.stream.Next(brief)
		if errors.Is(err, context.Canceled) {
			return page, ctx.Err()
		} else if err != nil {
			return nil, err
		}
		page, size = append(page, delivery), size+len(delivery.Message.Payload)
	}
	return page, nil
}

// forward sends a page in one call for each delay, which keeps the ready messages in their order.
func (m *backlogMove) forward(ctx context.Context, page []driver.Delivery) (err error) {
	byDelay := map[time.Duration]*parcel{}
	for i := range page {
		message, to := page[i].Message, driver.Destination{Kind: driver.ToQueue, Subscription: m.sub}
		letter := deadletter.Resume(message, m.sub.Queue)
		if early := time.Until(letter.RetryAt); early > 0 {
			to.Delay = min(early, longestDelay).Truncate(time.Second) + time.Second
		}
		// Like any retry, it must lose the source's x-death, which RabbitMQ could take for a cycle.
		if slices.ContainsFunc(message.Headers, func(h deadletter.Header) bool { return deadletter.IsBookkeeping(h.Name) }) {
			message, _ = intake.Encode(m.to.Driver(), to, &letter)
		}
		if byDelay[to.Delay] == nil {
			byDelay[to.Delay] = &parcel{}
		}
		byDelay[to.Delay].add(i, &message, changedLetter(&letter, ""))
	}
	var stored []ChangedLetter
	for delay, p := range byDelay {
		confirmed, refused, failure := p.send(ctx, m.to, driver.Destination{Kind: driver.ToQueue, Subscription: m.sub, Delay: delay})
		for _, index := range confirmed.indexes {
			m.stream.Ack(page[index].Tag)
		}
		if stored = append(stored, confirmed.letters...); delay > 0 {
			m.Waiting += len(confirmed.letters)
		} else {
			m.Ready += len(confirmed.letters)
		}
		if failure != nil {
			err = fmt.Errorf("%s did not store message %q: %w", m.to, refused.MessageID, failure)
			break
		}
	}
	return cmp.Or(m.audit.noteLater(ctx, stored), err)
}

// longestDelay bounds a forged due time. A route sends a retry that comes early back to wait.
const longestDelay = 24 * time.Hour
