package driver

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// Subscription is a queue that receives a topic's messages, with its waiting
// room and its parking queue. Drivers get it with every name filled in.
type Subscription struct {
	Topic string
	// Group separates the subscriptions of one topic. Each group gets every
	// message, and the replicas within a group share them.
	Group string

	// Queue defaults to <Topic>, or <Topic>.<Group>. Name an existing queue to adopt it.
	Queue string
	// RetryQueue starts the names of the queues where retries wait. It defaults to <Queue>.retry.
	RetryQueue string
	// DeadLetterQueue defaults to <Queue>.dlq. Subscriptions may share one.
	DeadLetterQueue string

	// Limits apply when the queue is created.
	Limits Limits
	// RetryWaits lists the ranges in which retries are expected to wait, step by
	// step, so that a driver can prepare for them.
	RetryWaits []WaitRange
}

// Limits make the broker itself move messages to the parking queue. Zero means none.
type Limits struct {
	// TTL parks messages that waited this long, as expired.
	TTL time.Duration
	// MaxLength parks the oldest messages of a longer queue, as maxlen.
	MaxLength int
	// Deliveries parks a message that was returned unsettled more often than this,
	// as delivery_limit. Every restart of a consumer counts against what it held.
	Deliveries int
}

// WaitRange is the jitter window of one retry.
type WaitRange struct{ Shortest, Longest time.Duration }

// maxNameBytes leaves room for suffixes inside the 255 bytes that brokers allow.
const maxNameBytes = 220

// Resolve validates the subscription and fills in its default names for d.
func (s Subscription) Resolve(d Driver) (Subscription, error) {
	if s.Topic == "" {
		return s, errors.New("Topic is empty")
	}
	if namer, ok := d.(QueueNamer); ok && s.Queue == "" {
		s.Queue = namer.QueueName(s.Topic, s.Group)
	}
	s.Queue = cmp.Or(s.Queue, s.DefaultQueue())
	for _, name := range [][2]string{
		{"Topic", s.Topic}, {"Group", s.Group}, {"Queue", s.Queue},
		{"RetryQueue", s.RetryQueue}, {"DeadLetterQueue", s.DeadLetterQueue},
	} {
		if err := CheckName(name[1]); err != nil {
			return s, fmt.Errorf("%s %w", name[0], err)
		}
	}
	s.RetryQueue = cmp.Or(s.RetryQueue, s.Queue+".retry")
	s.DeadLetterQueue = cmp.Or(s.DeadLetterQueue, s.Queue+".dlq")
	switch {
	case s.DeadLetterQueue == s.Queue:
		return s, fmt.Errorf("DeadLetterQueue %q is also the work queue, which would loop", s.Queue)
	case s.Limits.TTL < 0 || s.Limits.TTL > 0 && s.Limits.TTL < time.Millisecond:
		return s, fmt.Errorf("Limits.TTL is %v; it must be zero or at least 1ms", s.Limits.TTL)
	case s.Limits.MaxLength < 0:
		return s, fmt.Errorf("Limits.MaxLength is %d; it must not be negative", s.Limits.MaxLength)
	case s.Limits.Deliveries < 0:
		return s, fmt.Errorf("Limits.Deliveries is %d; it must not be negative", s.Limits.Deliveries)
	}
	return s, nil
}

// ResolveAll resolves one or more subscriptions that are to exist together.
func ResolveAll(d Driver, subs []Subscription) (resolved []Subscription, err error) {
	if len(subs) == 0 {
		return nil, errors.New("no subscription was given")
	}
	for _, sub := range subs {
		if sub, err = sub.Resolve(d); err != nil {
			return nil, err
		}
		for i := range resolved {
			if err := Collision(&sub, &resolved[i]); err != nil {
				return nil, fmt.Errorf("subscription %q: %w", sub.Queue, err)
			}
		}
		resolved = append(resolved, sub)
	}
	return resolved, nil
}

// Collision explains why two resolved subscriptions on one broker cannot both exist.
func Collision(a, b *Subscription) error {
	switch {
	case a.Queue == b.Queue:
		return fmt.Errorf("its queue %q is also that of the route for topic %q; give one of them another Group or Queue",
			a.Queue, b.Topic)
	case a.RetryQueue == b.RetryQueue:
		return fmt.Errorf("its RetryQueue %q is also that of subscription %q", a.RetryQueue, b.Queue)
	}
	for _, pair := range [][2]*Subscription{{a, b}, {b, a}} {
		queue, owner := pair[0].Queue, pair[1]
		if queue == owner.DeadLetterQueue || slices.Contains([]string{owner.Queue + ".journal", owner.Queue + ".pause", owner.Queue + ".audit-trail"}, queue) ||
			queue == owner.RetryQueue || strings.HasPrefix(queue, owner.RetryQueue+".") {
			return fmt.Errorf("the queue name %q collides with the parking, retry, journal, pause or audit queues of subscription %q", queue, owner.Queue)
		}
	}
	return nil
}

// DefaultQueue returns Tailrace's name for the subscription's queue.
func (s Subscription) DefaultQueue() string {
	if s.Group == "" {
		return s.Topic
	}
	return s.Topic + "." + s.Group
}

// CheckName refuses a name that could not be stored, or shown, everywhere.
func CheckName(name string) error {
	if len(name) > maxNameBytes {
		return fmt.Errorf("is %d bytes long; the limit is %d", len(name), maxNameBytes)
	}
	if !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%q holds a control character or invalid UTF-8", name)
	}
	return nil
}

// RefuseLimits is for drivers whose broker cannot enforce Limits.
func (s Subscription) RefuseLimits(broker string) error {
	if s.Limits == (Limits{}) {
		return nil
	}
	return fmt.Errorf("%s cannot enforce Limits (TTL, MaxLength, Deliveries): %w", broker, errors.ErrUnsupported)
}

// NotParkingError is a scan's answer to the name of a work queue.
func NotParkingError(queue string) error {
	return fmt.Errorf("%q is a work queue, not a parking queue; try %q", queue, queue+".dlq")
}
