package rabbitmq

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"golang.org/x/sync/singleflight"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// rabbit is the driver. It publishes on a connection of its own, because a
// memory alarm freezes every connection that publishes, and only consumers can clear it.
type rabbit struct {
	*dialer
	// watermill is set if names and topology follow a watermill-amqp configuration.
	watermill  *wamqp.Config
	marshaling *driver.Marshaling

	consuming  *link // also declares
	publishing *link
	open       context.Context //nolint:containedctx // It is the driver's lifetime.
	shut       context.CancelFunc
	repairs    singleflight.Group
	// maxPayload is the broker's limit, once a refusal has revealed it.
	maxPayload atomic.Int64

	api      *management
	surveyed lastSurvey
	// parkedDepths has each parking queue's last whole depth, by name.
	parkedDepths sync.Map
	// counter keeps a channel for asking after depths.
	counter struct {
		sync.Mutex
		admin
	}

	mu    sync.Mutex
	lanes map[string]*lane        // by exchange
	rooms map[string]*waitingRoom // by Subscription.RetryQueue
	// settings has those of the queues that were declared or sent to.
	settings map[string]settings
	// parksDeaths notes the work queues whose dead-letter exchange Tailrace binds.
	parksDeaths map[string]bool
	// queueOnlyUntil notes the topics that were just found to be a bare queue.
	queueOnlyUntil map[string]time.Time
	// noSwitchUntil notes the work queues that were found to have no pause switch.
	noSwitchUntil map[string]time.Time
	// entrances has the exchange that reaches each parking queue that was sent to by its name alone.
	entrances map[string]string
}

var (
	_ driver.HeaderLimiter = (*rabbit)(nil)
	_ driver.DelayRounder  = (*rabbit)(nil)
	_ driver.QueueNamer    = (*rabbit)(nil)
	_ driver.Marshaler     = (*rabbit)(nil)
)

func newDriver(dialer *dialer, watermill *wamqp.Config) *rabbit {
	r := &rabbit{
		dialer: dialer, watermill: watermill,
		lanes: map[string]*lane{}, rooms: map[string]*waitingRoom{},
		settings: map[string]settings{}, parksDeaths: map[string]bool{}, queueOnlyUntil: map[string]time.Time{},
		noSwitchUntil: map[string]time.Time{}, entrances: map[string]string{},
	}
	r.open, r.shut = context.WithCancel(context.Background())
	r.consuming, r.publishing = newLink(r.open, dialer, "consume"), newLink(r.open, dialer, "publish")
	if watermill != nil {
		r.marshaling = adaptMarshaler(watermill.Marshaler)
	}
	return r
}

func (r *rabbit) String() string { return r.name }

func (r *rabbit) Marshaling() *driver.Marshaling { return r.marshaling }

func (r *rabbit) QueueName(topic, _ string) string {
	if r.watermill == nil {
		return ""
	}
	return r.watermill.Queue.GenerateName(topic)
}

func (r *rabbit) Stats(ctx context.Context, sub driver.Subscription) (driver.Stats, error) {
	return administer(ctx, r.consuming, func(a *admin) (stats driver.Stats, err error) {
		if stats.Ready, err = a.requireDepth(sub.Queue); err != nil {
			return stats, err
		}
		if stats.Parked, _, err = a.depth(sub.DeadLetterQueue); err != nil {
			return stats, err
		}
		room := r.room(sub)
		for _, slot := range room.candidates(sub) {
			waiting, exists, err := a.depth(slotName(sub, slot))
			if err != nil {
				return stats, err
			}
			if !exists {
				room.noteMissing(slot)
			}
			stats.Waiting += waiting
		}
		return stats, nil
	})
}

func (r *rabbit) Close() error {
	r.shut()
	var closing sync.WaitGroup
	closing.Go(r.consuming.close)
	closing.Go(r.publishing.close)
	closing.Wait()
	return nil
}
