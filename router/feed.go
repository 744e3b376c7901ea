package router

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/flow"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/isolation"
	"github.com/tailrace-go/tailrace/internal/receipt"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// feed is a running route. Watermill's router would start a goroutine for each
// message, and cannot drain. So a feed, as its subscriber, gives it just one, whose
// context has the values that handlers expect, and serves the route while handling that.
type feed struct {
	*route
	intake   context.Context //nolint:containedctx // It ends when shutdown begins.
	stop     context.CancelCauseFunc
	warden   *isolation.Warden
	keys     flow.Keys
	receipts *receipt.Writer

	starter       chan *message.Message
	stopObserving func()
	// awaitSwitchReader returns once intake has ended.
	awaitSwitchReader func()
}

// job is a delivery on its way to its handler.
type job struct {
	msg *message.Message
	// place is nil if it keeps no order.
	place *flow.Place
	// remembered is set once the journal has its progress.
	remembered bool
}

func jobOf(delivery *intake.Delivery) *job { return delivery.Attachment.(*job) }

func startFeed(ctx context.Context, r *route, stop context.CancelCauseFunc) (*feed, error) {
	f := &feed{route: r, intake: ctx, stop: stop, warden: isolation.New(r.broker.Driver(), r.sub, r.log)}
	f.receipts = receipt.NewWriter(r.broker.Driver(), r.sub, r.log)
	options := r.options
	options.Supervisor = f
	consumer, err := intake.Start(ctx, r.broker.Driver(), r.sub, options)
	if err != nil {
		f.warden.Close()
		return nil, err
	}
	r.consumer.Store(consumer)
	f.awaitSwitchReader = r.obeySwitch(ctx)
	return f, nil
}

func (f *feed) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	f.stopObserving, f.starter = f.observe(), make(chan *message.Message, 1)
	f.starter <- message.NewMessageWithContext(ctx, "", nil)
	return f.starter, nil
}

// serve returns once the route has drained.
func (f *feed) serve(starter *message.Message) ([]*message.Message, error) {
	defer close(f.starter)
	defer f.stopObserving()
	defer f.drain()
	ctx, consumer := starter.Context(), f.consumer.Load()
	prepare := func(delivery *intake.Delivery) bool { return f.prepare(ctx, delivery) }
	intake.Serve(func() *intake.Delivery {
		delivery, err := f.valve.Next(f.intake, consumer, prepare)
		if err != nil {
			f.stop(err)
		}
		return delivery
	}, f.handle)
	return nil, nil
}

func (f *feed) handle(delivery *intake.Delivery) (done bool) {
	j := jobOf(delivery)
	if j.place != nil && !j.place.Await(delivery) {
		return false
	}
	_, err := f.handler(j.msg)
	return err == nil
}

// prepare reports whether the delivery must wait behind another with its key.
func (f *feed) prepare(ctx context.Context, delivery *intake.Delivery) (waits bool) {
	j := &job{msg: delivery.Watermill(ctx)}
	delivery.Attachment = j
	key := f.keyOf(delivery, j.msg)
	if key == "" {
		return false
	}
	delivery.KeepOrder()
	j.place = f.keys.Join(key)
	unlink := func() {}
	if delivery.Lapsed != nil {
		unlink = cancelWith(delivery.Lapsed, j.msg)
	}
	delivery.OnSettled = func(done bool) {
		unlink()
		if done && j.remembered {
			f.warden.Forget(delivery)
		}
		j.place.Leave()
	}
	return !j.place.IsFirst()
}

// cancelWith ends a message's context when another does.
func cancelWith(other context.Context, msg *message.Message) (unlink func()) {
	ctx, cancel := context.WithCancel(msg.Context())
	msg.SetContext(ctx)
	stop := context.AfterFunc(other, cancel)
	return func() {
		stop()
		cancel()
	}
}

// Close is Watermill's, and comes too late to be of use.
func (*feed) Close() error { return nil }

func (f *feed) drain() {
	f.stopped.Store(true)
	_ = f.consumer.Load().Close() // The broker redelivers what could not be acknowledged.
	f.warden.Close()
	f.receipts.Close()
	f.awaitSwitchReader()
}

func (f *feed) Admit(delivery *intake.Delivery) (returned func(), err error) {
	f.receipts.Begin(&delivery.Message)
	return f.warden.Admit(f.intake, delivery) // What has not started by shutdown need not.
}

func (f *feed) Observe(delivery *intake.Delivery, attempt int, class deadletter.Class) {
	if f.valve.Observe(delivery, attempt, class); attempt == 1 {
		f.receipts.End(&delivery.Message, class == "")
	}
}

func (f *feed) Pace(ctx context.Context, attemptsSpent int) bool {
	return f.valve.Pace(ctx, attemptsSpent)
}

func (f *feed) Remember(delivery *intake.Delivery, progress intake.Progress) {
	jobOf(delivery).remembered = true
	f.warden.Remember(delivery, progress)
}

func (f *feed) Recall(delivery *intake.Delivery) intake.Progress {
	progress := f.warden.Recall(f.intake, delivery)
	jobOf(delivery).remembered = progress.Attempts > 0
	return progress
}

func (f *feed) observe() (stop func()) {
	return telemetry.ForSubscription(f.broker.String(), &f.sub).Observe(telemetry.Gauges{
		RouteStates: []string{string(Consuming), string(Paused), string(Reconnecting), string(CannotPark), string(Stalled), string(Stopped)},
		GuardStates: []string{string(GuardWatching), string(GuardProbing), string(GuardRecovering)},
		State: func() (string, string) {
			health := f.health()
			return string(health.State), string(health.Guard)
		},
		Depth: func(ctx context.Context) (driver.Stats, error) {
			if !f.consumer.Load().Connected() { // Waiting for each route in turn would stall the collection.
				return driver.Stats{}, driver.ErrClosed
			}
			return f.broker.Driver().Stats(ctx, f.sub)
		},
	})
}
