package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/middleware"
)

// incident is a run of letters that were parked before the demo began.
type incident struct {
	subscriber
	letters int
	// They were parked between from and until ago.
	from, until time.Duration
	// spoil makes an order that the handler fails on, and fail stands in for a failure that is over. died is the broker's doing.
	spoil func(*order)
	fail  error
	died  deadletter.Reason
	// mangle damages the payload.
	mangle bool
}

var incidents = []incident{
	{subscriber: billing, letters: 640, from: 215 * time.Minute, until: 130 * time.Minute,
		fail: errors.New(`charge card: Post "https://pay.example.com/v1/charges": dial tcp 10.4.0.17:443: connection refused`)},
	{subscriber: billing, letters: 150, from: 110 * time.Minute, spoil: func(o *order) { o.Customer.ID += firstStranger }},
	{subscriber: billing, letters: 84, from: 160 * time.Minute, until: 120 * time.Minute, died: deadletter.MaxLen},
	{subscriber: billing, letters: 37, from: 135 * time.Minute, until: 105 * time.Minute, died: deadletter.Expired},
	{subscriber: billing, letters: 26, from: 330 * time.Minute, until: 20 * time.Minute, spoil: func(o *order) { o.Coupon = &coupon{Code: "WELCOME"} }},
	{subscriber: billing, letters: 9, from: 300 * time.Minute, until: 240 * time.Minute, mangle: true},
	{subscriber: billing, letters: 2, from: 290 * time.Minute, until: 260 * time.Minute, died: deadletter.DeliveryLimit},
	{subscriber: shipping, letters: 41, from: 50 * time.Minute, until: 25 * time.Minute, fail: errors.New("print label: the carrier answered 503 Service Unavailable")},
	{subscriber: shipping, letters: 5, from: 26 * time.Hour, spoil: func(o *order) { o.Country = "AQ" }},
}

func parkThePast(ctx context.Context, broker *brokers.Broker, c *customers, now time.Time) error {
	type parking struct {
		incident
		at time.Time
	}
	var all []parking
	for _, i := range incidents {
		for range i.letters {
			bell := (c.Float64() + c.Float64()) / 2
			all = append(all, parking{i, now.Add(-i.until - time.Duration(bell*float64(i.from-i.until))).UTC()})
		}
	}
	slices.SortFunc(all, func(a, b parking) int { return a.at.Compare(b.at) })
	byQueue := map[string][]deadletter.Envelope{}
	for _, p := range all {
		letter := p.letter(c, p.at)
		encoded, _ := letter.Encode(math.MaxInt)
		byQueue[p.queue()] = append(byQueue[p.queue()], encoded)
	}
	for queue, letters := range byQueue {
		to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: queue + ".dlq"}}
		if err := intake.Send(ctx, broker.Driver(), to, letters...); err != nil {
			return err
		}
	}
	return nil
}

func (i incident) letter(c *customers, at time.Time) deadletter.Letter {
	o := c.order()
	if i.spoil != nil {
		i.spoil(&o)
	}
	l := deadletter.Letter{
		Message: c.message(o), BusinessID: o.Number, FirstFailedAt: at, LastFailedAt: at,
		Origin: deadletter.Origin{Queue: i.queue(), Topic: topic, Group: i.group, Handler: i.queue(), Host: fmt.Sprint(i.group, "-", 1+c.IntN(3))},
	}
	if i.mangle {
		l.Message.Payload = bytes.Replace(l.Message.Payload, fmt.Appendf(nil, `"cents":%d`, o.Cents), fmt.Appendf(nil, `"cents":"%d"`, o.Cents), 1)
	}
	if i.died != "" {
		l.Reason, l.History = i.died, []deadletter.Event{{Kind: deadletter.EventDeath, At: at, Queue: i.queue(), Reason: i.died, Count: 1}}
	} else {
		l.Error = describe(i.failure(&l.Message))
		l.Reason, l.Attempts = deadletter.Permanent, 1
		if l.Error.Class == deadletter.ClassTransient {
			l.Reason, l.Attempts = deadletter.Exhausted, deadletter.Count(retry.MaxAttempts)
		}
		addAttempts(&l, c, at)
	}
	// Someone tried a replay too early.
	const replayedOneIn = 6
	if l.Attempts > 0 && c.IntN(replayedOneIn) == 0 {
		replayed := l.FirstFailedAt.Add(-time.Second)
		l.History = append(l.History, deadletter.Event{Kind: deadletter.EventReplay, At: replayed, Queue: i.queue(), Traceparent: l.Message.Headers.Text("traceparent")})
		l.Replays, l.Traceparent = 1, c.traceparent()
		addAttempts(&l, c, replayed.Add(-9*time.Minute))
	}
	l.Message.Properties.Timestamp = l.FirstFailedAt.Add(-time.Second).Truncate(time.Second)
	l.ID = l.Message.Fingerprint()
	return l
}

// failure runs the real handler, so that a replay fails in the same way.
func (i incident) failure(sent *deadletter.Envelope) error {
	if i.fail != nil {
		return i.fail
	}
	_, err := middleware.Recover(func(msg *message.Message) ([]*message.Message, error) { return nil, i.handle(msg) })(message.NewMessage(sent.ID, sent.Payload))
	return err
}

func describe(err error) deadletter.Error {
	verdict := middleware.Classify(err, rules...)
	described := deadletter.Error{Message: err.Error(), Class: verdict.Class, Rule: verdict.Rule}
	if panicked, ok := errors.AsType[*middleware.PanicError](err); ok {
		described.Stack = panicked.Stack
	} else {
		for errors.Unwrap(err) != nil {
			err = errors.Unwrap(err)
		}
	}
	described.Type = fmt.Sprintf("%T", err)
	return described
}

// addAttempts adds the attempts that ended at a time to the old end of the letter's history.
func addAttempts(l *deadletter.Letter, c *customers, at time.Time) {
	var retryAt time.Time
	for attempt := int(l.Attempts); attempt > 0; attempt-- {
		l.History = append(l.History, deadletter.Event{
			Kind: deadletter.EventAttempt, At: at, Attempt: attempt, Class: l.Error.Class, Error: l.Error.Message, RetryAt: retryAt,
		})
		wait := float64(retry.Initial) * math.Pow(retry.Multiplier, float64(attempt-2)) * (0.75 + c.Float64()/2)
		l.FirstFailedAt, retryAt, at = at, at, at.Add(-time.Duration(wait))
	}
}
