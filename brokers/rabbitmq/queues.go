package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

var _ driver.Inspector = (*rabbit)(nil)

func (r *rabbit) Queue(ctx context.Context, name string) (driver.Queue, error) {
	depth, err := r.depthOf(ctx, name)
	if err != nil {
		return driver.Queue{}, err
	}
	var described driver.Queue
	if host, err := r.recentSurvey(ctx, name); err == nil && host.Queue(name) != nil {
		described = describe(host, host.Queue(name))
	} else {
		described = r.settingsOf(ctx, name).describe(name)
	}
	r.setDepth(ctx, &described, depth)
	return described, ctx.Err()
}

// setDepth notes when a parking queue only looks shallow, as AMQP does not count what a scan holds.
// Asking after the scan's lock leaves a line in the broker's log, so it asks only if the depth may have fallen.
func (r *rabbit) setDepth(ctx context.Context, queue *driver.Queue, depth int) {
	if queue.Depth = depth; !queue.Parking {
		return
	}
	if before, known := r.parkedDepths.Load(queue.Name); !known || depth < before.(int) {
		_, err := r.depthOf(ctx, queue.Name+vhost.ScanSuffix)
		if queue.Partial = hasCode(err, amqp.ResourceLocked); queue.Partial {
			return
		}
		if again, err := r.depthOf(ctx, queue.Name); err == nil { // A scan may just have ended.
			queue.Depth = again
		}
	}
	r.parkedDepths.Store(queue.Name, queue.Depth)
}

func describe(host *vhost.Host, q *vhost.Queue) driver.Queue {
	settings := host.Settings(q.Name)
	limit, limited := settings.Number(vhost.MaxLength)
	described := driver.Queue{
		Name: q.Name, Parking: host.Role(q) == vhost.Parking, Limit: int(limit),
		// Neither a limit in bytes nor a limit of zero can be told as a depth.
		LimitUnknown: settings.Has(vhost.MaxLengthBytes) || limited && limit == 0,
	}
	if !described.Parking {
		described.ParksIn = host.ParksIn(q.Name)
	}
	return described
}

// describe tells what AMQP alone shows, which leaves out policies and bindings.
func (s settings) describe(name string) driver.Queue {
	limit, _ := s.args[argMaxLength].(int64)
	described := driver.Queue{Name: name, Parking: vhost.IsParkingName(name), Limit: int(limit), LimitUnknown: true}
	exchange := s.args[argDeadLetterExchange]
	key, _ := s.args[argDeadLetterKey].(string)
	if !described.Parking && vhost.IsParkingName(key) && (exchange == amqp.DefaultExchange || exchange == deadLetterExchange(driver.Subscription{Queue: name})) {
		described.ParksIn = key
	}
	return described
}

func (r *rabbit) Queues(ctx context.Context) ([]driver.Queue, error) {
	host, err := r.survey(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot list queues: %w", err)
	}
	var all []driver.Queue
	waiting := map[string]int{}
	for i := range host.Queues {
		q := &host.Queues[i]
		role := host.Role(q)
		if role == vhost.Switch || role == vhost.Passing {
			continue
		}
		depth, err := r.listedDepth(ctx, host.Settings(q.Name))
		switch targets := host.Deaths(q.Name).Queues; {
		case errors.Is(err, driver.ErrQueueNotFound):
		case err != nil:
			return nil, err
		case role == vhost.Slot:
			waiting[slotOwner(host, q)] += depth
		case role == vhost.Delay && len(targets) == 1 && host.Role(host.Queue(targets[0])) == vhost.Work:
			waiting[targets[0]] += depth
		default:
			described := describe(host, q)
			r.setDepth(ctx, &described, depth)
			all = append(all, described)
		}
	}
	for i := range all {
		all[i].Waiting = waiting[all[i].Name]
	}
	return all, nil
}

func slotOwner(host *vhost.Host, slot *vhost.Queue) string {
	return strings.TrimSuffix(host.Deaths(slot.Name).Exchange, hubSuffix)
}

// listedDepth asks over AMQP, whose answer is current, unless that is refused, the queue is down, or it would keep an unused queue from expiring.
func (r *rabbit) listedDepth(ctx context.Context, settings vhost.Settings) (int, error) {
	if !settings.Has(vhost.Expires) {
		if depth, err := r.depthOf(ctx, settings.Queue.Name); !hasCode(err, amqp.AccessRefused) && !hasCode(err, amqp.NotFound) {
			return depth, err
		}
	}
	counts, err := r.counts(ctx, settings.Queue.Name)
	if isAbsent(err) {
		err = driver.ErrQueueNotFound
	}
	return counts.MessagesReady, err
}

// depthOf counts a queue's ready messages in one round trip, on a channel that is kept for that.
func (r *rabbit) depthOf(ctx context.Context, queue string) (int, error) {
	if queue == "" || len(queue) > maxShortString {
		return 0, fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue)
	}
	conn, err := r.consuming.get(ctx)
	if err != nil {
		return 0, err
	}
	return await(ctx, func() (int, error) {
		r.counter.Lock()
		defer r.counter.Unlock()
		if r.counter.conn != conn {
			r.counter.admin = admin{conn: conn}
		}
		return r.counter.requireDepth(queue)
	}, nil)
}

var _ driver.SubscriptionChecker = (*rabbit)(nil)

func (r *rabbit) IsSubscription(ctx context.Context, queue string) bool {
	hasHub, _ := administer(ctx, r.consuming, func(a *admin) (bool, error) { return a.hasExchange(hub(queue)) })
	return hasHub
}
