package intake

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// Delivery is an unsettled message. It holds a place in the window until it is
// settled, and a worker from TakeWorker to FreeWorker. One goroutine has it at a time.
type Delivery struct {
	driver.Delivery
	// DecodeErr is set if the message is unreadable, or the broker's custom marshaler refused it.
	DecodeErr error
	// Postpone, if set, sends a retry back to wait that much longer, with no attempt spent.
	Postpone time.Duration
	// Attachment and OnSettled are for whoever consumes it.
	Attachment any
	OnSettled  func(done bool)
	// Runner is nil outside [Serve]. Unfinished is what one that was replaced left for the next.
	Runner     *Runner
	Unfinished any

	context   deliveryContext
	consumer  *Consumer
	stream    driver.Stream
	hasWorker atomic.Bool
	inPlace   bool
	// inMemory is set once the consumer's memory has its progress.
	inMemory bool
	// returned tells the supervisor that the handler has.
	returned func()
}

// DeliveryKey is the context key of a message's *Delivery.
type DeliveryKey struct{}

// EnvelopeKey is the context key of the *deadletter.Envelope that a handler may look at.
type EnvelopeKey struct{}

// From returns the delivery that a message's context carries, or nil.
func From(ctx context.Context) *Delivery {
	delivery, _ := ctx.Value(DeliveryKey{}).(*Delivery)
	return delivery
}

type deliveryContext struct {
	context.Context //nolint:containedctx // It is a context.
	delivery        *Delivery
}

func (c *deliveryContext) Value(key any) any {
	switch key.(type) {
	case DeliveryKey:
		return c.delivery
	case EnvelopeKey:
		return &c.delivery.Message
	default:
		return c.Context.Value(key)
	}
}

// Watermill returns the delivery as a message whose context carries it.
func (d *Delivery) Watermill(ctx context.Context) *message.Message {
	msg, err := d.consumer.marshaling.Unmarshal(&d.Message)
	if err = cmp.Or(d.Unreadable, err); err != nil {
		d.DecodeErr, msg = err, message.NewMessage(d.Message.MessageID(), nil)
	}
	d.context = deliveryContext{ctx, d}
	msg.SetContext(&d.context)
	return msg
}

// Subscription returns the subscription that it came from.
func (d *Delivery) Subscription() *driver.Subscription { return &d.consumer.sub }

// BrokerName names the broker that it came from.
func (d *Delivery) BrokerName() string { return d.consumer.driver.String() }

// Interrupted reports whether a failure now would be none of the message's
// doing: shutdown has begun, or the broker has already taken the message back.
func (d *Delivery) Interrupted() bool {
	return d.consumer.intake.Err() != nil || d.Revoked != nil && d.Revoked.Err() != nil || d.stream.Lost()
}

// Telemetry returns the instruments of its subscription.
func (d *Delivery) Telemetry() *telemetry.Subscription { return d.consumer.telemetry }

// Admit waits until the handler may run, as [Supervisor] does.
func (d *Delivery) Admit() (err error) {
	if supervisor := d.consumer.supervisor; supervisor != nil {
		d.returned, err = supervisor.Admit(d)
	}
	return err
}

// Observe reports an attempt to the [Supervisor].
func (d *Delivery) Observe(attempt int, class deadletter.Class) {
	if supervisor := d.consumer.supervisor; supervisor != nil {
		supervisor.Observe(d, attempt, class)
	}
}

// TakeWorker reports whether it got one before ctx ended.
func (d *Delivery) TakeWorker(ctx context.Context) bool {
	select {
	case d.consumer.workers <- struct{}{}: // A select with one case is several times cheaper.
	default:
		select {
		case d.consumer.workers <- struct{}{}:
		case <-ctx.Done():
			return false
		}
	}
	d.hasWorker.Store(true)
	return true
}

// FreeWorker lets another handler start while this delivery waits, as for a confirm.
func (d *Delivery) FreeWorker() {
	if d.hasWorker.Swap(false) {
		if d.returned != nil {
			d.returned()
		}
		d.returned = nil
		<-d.consumer.workers
	}
}

// Settle acknowledges the delivery if it is done, and otherwise gives it back.
// It is called exactly once.
func (d *Delivery) Settle(done bool) {
	if done {
		if d.inMemory {
			d.consumer.memory.forget(&d.Message)
		}
		d.stream.Ack(d.Tag)
	} else if !d.consumer.ordered.Load() || d.consumer.intake.Err() == nil {
		d.stream.Release(d.Tag)
	}
	d.FreeWorker()
	if d.OnSettled != nil {
		d.OnSettled(done)
	}
	d.consumer.unsettled.Done()
}

// RoundDelay returns the delay that the broker would give in place of delay.
func (d *Delivery) RoundDelay(delay time.Duration) time.Duration {
	if rounder, ok := d.consumer.driver.(driver.DelayRounder); ok {
		return rounder.RoundDelay(d.consumer.sub, delay)
	}
	return delay
}

// ErrNoRoom means that a retry's attempt counter would not fit in the message's headers.
var ErrNoRoom = errors.New("the message's headers leave no room to count its attempts")

// Retry stores a copy that comes back after delay. Like Park it keeps trying
// until the copy is stored or the delivery is interrupted, and settles nothing.
func (d *Delivery) Retry(ctx context.Context, letter *deadletter.Letter, delay time.Duration) error {
	to := driver.Destination{Kind: driver.ToQueue, Subscription: d.consumer.sub, Delay: delay}
	copied, counted := Encode(d.consumer.driver, to, letter)
	if !counted {
		return ErrNoRoom
	}
	return d.forward(ctx, "cannot store a retry; holding the message", letter, to, copied)
}

// Park stores the letter in the parking queue.
func (d *Delivery) Park(ctx context.Context, letter *deadletter.Letter) error {
	to := driver.Destination{Kind: driver.ToParking, Subscription: d.consumer.sub}
	copied, _ := Encode(d.consumer.driver, to, letter)
	return d.forward(ctx, CannotPark, letter, to, copied)
}

func (d *Delivery) forward(ctx context.Context, complaint string, letter *deadletter.Letter, to driver.Destination, copied deadletter.Envelope) error {
	return Hold{
		Log: d.consumer.log, Complaint: complaint, Letter: letter, GiveUp: d.Interrupted, Holding: &d.consumer.holding,
	}.Until(ctx, func() error { return Send(ctx, d.consumer.driver, to, copied) })
}
