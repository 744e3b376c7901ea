package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

const (
	argQueueType          = "x-queue-type"
	argDeliveryLimit      = "x-delivery-limit"
	argDeadLetterExchange = "x-dead-letter-exchange"
	argDeadLetterKey      = "x-dead-letter-routing-key"
	argDeadLetterStrategy = "x-dead-letter-strategy"
	argOverflow           = "x-overflow"
	argMessageTTL         = "x-message-ttl"
	argMaxLength          = "x-max-length"

	hubSuffix = vhost.HubSuffix
)

// hub names the direct exchange that reaches each of a subscription's queues by
// its name, so that no right on the default exchange is needed. It is not
// <queue>.dlx or <queue>.retry, which an adopted topology may route elsewhere.
func hub(queue string) string { return queue + hubSuffix }

func deadLetterExchange(sub driver.Subscription) string { return sub.Queue + ".dlx" }

// deadLetterExchangeArgs mark the exchange as Tailrace's, in a way that AMQP compares. Making it internal
// would too, but rabbitmqctl exports such an exchange's bindings without it, and then cannot import that file.
func deadLetterExchangeArgs(sub driver.Subscription) amqp.Table {
	return amqp.Table{vhost.AlternateExchange: hub(sub.Queue)}
}

// quorumArgs puts the delivery limit out of reach: every restart, and every look, counts against it.
func quorumArgs() amqp.Table {
	return amqp.Table{argQueueType: "quorum", argDeliveryLimit: int64(math.MaxInt32)}
}

// deadLetterTo makes a quorum queue keep a dead letter until the queue behind the exchange has it.
func deadLetterTo(args amqp.Table, exchange, key string) amqp.Table {
	args[argDeadLetterExchange], args[argDeadLetterKey] = exchange, key
	if args[argQueueType] == "quorum" && args[argMaxLength] == nil {
		// RabbitMQ offers that only to a queue that refuses overflow, which a length limit must instead dead-letter.
		args[argDeadLetterStrategy], args[argOverflow] = vhost.AtLeastOnce, vhost.RejectPublish
	}
	return args
}

func (r *rabbit) plainQueueArgs() amqp.Table {
	if r.config.ClassicQueues {
		return amqp.Table{argQueueType: "classic"}
	}
	return quorumArgs()
}

// withFailurePath adds a work queue's limits, and the way from there to its parking queue.
func withFailurePath(args amqp.Table, sub driver.Subscription) amqp.Table {
	for name, limit := range map[string]int64{
		argMessageTTL:    sub.Limits.TTL.Milliseconds(),
		argMaxLength:     int64(sub.Limits.MaxLength),
		argDeliveryLimit: int64(sub.Limits.Deliveries),
	} {
		if limit > 0 {
			args[name] = limit
		}
	}
	return deadLetterTo(args, deadLetterExchange(sub), sub.DeadLetterQueue)
}

func (r *rabbit) checkLimits(sub driver.Subscription) error {
	switch {
	case r.config.ClassicQueues && sub.Limits.Deliveries > 0:
		return fmt.Errorf("classic queues cannot enforce Limits.Deliveries: %w", errors.ErrUnsupported)
	case r.watermill != nil && sub.Limits != (driver.Limits{}):
		return fmt.Errorf("with a watermill-amqp config, set Limits in its Queue.Arguments: %w", errors.ErrUnsupported)
	}
	return nil
}

func (r *rabbit) Declare(ctx context.Context, sub driver.Subscription) ([]string, error) {
	if err := r.checkLimits(sub); err != nil {
		return nil, err
	}
	warnings, err := administer(ctx, r.consuming, func(a *admin) (warnings []string, err error) {
		if !r.config.NoDeclare {
			warnings, err = r.declareTopology(a, sub)
		}
		if r.config.NoDeclare || hasCode(err, amqp.AccessRefused) && isManagedElsewhere(a, sub) {
			warnings, err = verifyTopology(a, sub)
		}
		if err != nil {
			return nil, err
		}
		more, err := r.prepareSwitch(a, sub)
		return append(warnings, more...), err
	})
	if err == nil {
		err = r.prepareSlots(ctx, sub)
	}
	if err == nil {
		// Under an alarm there is no telling, and consuming is what clears it.
		if err = r.checkWrite(ctx, hub(sub.Queue)); errors.Is(err, errNoVerdict) {
			err = nil
		}
	}
	if hasCode(err, amqp.AccessRefused) {
		err = fmt.Errorf(`%w; grant configure, write and read on ^%s(\..*)?$ and read on the topic's exchange, `+
			"or create the topology beforehand, as `tailrace topology` does, and add declare=false to the URL", err, regexp.QuoteMeta(sub.Queue))
	}
	r.mu.Lock()
	delete(r.queueOnlyUntil, sub.Topic)
	r.mu.Unlock()
	return warnings, err
}

// isManagedElsewhere reports whether a subscription has a hub that this user could not have made.
func isManagedElsewhere(a *admin, sub driver.Subscription) bool {
	hasHub, _ := a.hasExchange(hub(sub.Queue))
	return hasHub && hasCode(a.declareExchange(hub(sub.Queue), amqp.ExchangeDirect), amqp.AccessRefused)
}

func verifyTopology(a *admin, sub driver.Subscription) (warnings []string, err error) {
	for _, queue := range []string{sub.Queue, sub.DeadLetterQueue} {
		if _, err := a.requireDepth(queue); err != nil {
			return nil, fmt.Errorf("declaring is off, and %w", err)
		}
	}
	exists, err := a.hasExchange(hub(sub.Queue))
	if err == nil && !exists {
		err = fmt.Errorf("declaring is off, and there is no exchange %q: create it as direct, "+
			"and bind the work, retry and parking queues to it by their names", hub(sub.Queue))
	}
	if _, hasJournal, _ := a.depth(journalName(sub)); !hasJournal {
		warnings = []string{fmt.Sprintf("declaring is off, and there is no stream %q, so a message that kills the process "+
			"is never parked; create it, and bind it to %q by its name", journalName(sub), hub(sub.Queue))}
	}
	return warnings, err
}

// declareTopology works backwards, so that no message arrives before its way out exists.
func (r *rabbit) declareTopology(a *admin, sub driver.Subscription) (warnings []string, err error) {
	parking, err := r.declareParking(a, sub)
	if err != nil {
		return nil, err
	}
	ownExchange, err := ensureDeadLetterExchange(a, sub)
	if err != nil {
		return nil, err
	}
	work, err := r.declareWorkQueue(a, sub)
	if err != nil {
		return nil, err
	}
	// Someone else's exchange, which came with an adopted queue, may feed its owner's own retry loop.
	if ownExchange || work.args[argDeadLetterExchange] == deadLetterExchange(sub) && work.args[argDeadLetterKey] == sub.DeadLetterQueue {
		r.mu.Lock()
		r.parksDeaths[sub.Queue] = true
		r.mu.Unlock()
		if err := r.bindDeaths(a, sub); err != nil {
			return nil, err
		}
	}
	if err := a.bind(sub.Queue, sub.Queue, hub(sub.Queue)); err != nil {
		return nil, err
	}
	if r.watermill == nil && (work.expected || sub.Queue == sub.DefaultQueue()) {
		if warnings, err = joinTopic(a, sub, work.expected); err != nil {
			return nil, err
		}
	}
	return slices.Concat(warnings, work.workWarnings(sub, r.uri.Vhost, a.conn.majorVersion()), parking.parkingWarnings(sub.DeadLetterQueue)), nil
}

// ensureDeadLetterExchange reports whether the exchange is Tailrace's, by its arguments.
func ensureDeadLetterExchange(a *admin, sub driver.Subscription) (own bool, err error) {
	name := deadLetterExchange(sub)
	existed, err := a.hasExchange(name)
	if err != nil {
		return false, err
	}
	err = a.call(func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(name, amqp.ExchangeFanout, true, false, false, false, deadLetterExchangeArgs(sub))
	})
	if existed && (hasCode(err, amqp.PreconditionFailed) || hasCode(err, amqp.AccessRefused)) {
		return false, nil
	}
	return err == nil, err
}

// bindDeaths leads what the broker itself dead-letters to the parking queue, where that is Tailrace's to do.
func (r *rabbit) bindDeaths(a *admin, sub driver.Subscription) error {
	r.mu.Lock()
	wanted := r.parksDeaths[sub.Queue]
	r.mu.Unlock()
	if !wanted {
		return nil
	}
	return a.bind(sub.DeadLetterQueue, sub.DeadLetterQueue, deadLetterExchange(sub))
}

func (r *rabbit) declareParking(a *admin, sub driver.Subscription) (settings, error) {
	parking, err := r.ensureQueue(a, sub, sub.DeadLetterQueue, r.plainQueueArgs())
	if err != nil {
		return parking, err
	}
	if err := a.ensureExchange(hub(sub.Queue)); err != nil {
		return parking, err
	}
	return parking, a.bind(sub.DeadLetterQueue, sub.DeadLetterQueue, hub(sub.Queue))
}

func (r *rabbit) declareWorkQueue(a *admin, sub driver.Subscription) (settings, error) {
	if r.watermill != nil {
		if err := r.buildWatermillTopology(a, sub); err != nil {
			return settings{}, err
		}
	}
	return r.ensureQueue(a, sub, sub.Queue, withFailurePath(r.plainQueueArgs(), sub))
}

// ensureQueue creates a queue, or learns the settings of the one that exists.
func (r *rabbit) ensureQueue(a *admin, sub driver.Subscription, name string, args amqp.Table) (found settings, err error) {
	_, exists, err := a.depth(name)
	switch {
	case err != nil:
	case exists:
		found, err = a.inspect(name, args)
	default:
		found, err = settings{known: true, expected: true, durable: true, args: args}, a.declareQueue(name, args)
		if err == nil && found.isQuorum() {
			a.secureNewQueues(sub)
		}
	}
	if err == nil {
		r.noteSettings(name, found)
	}
	return found, err
}

func (r *rabbit) buildWatermillTopology(a *admin, sub driver.Subscription) error {
	config := *r.watermill
	params := wamqp.BuildTopologyParams{Topic: sub.Topic, QueueName: sub.Queue, ExchangeName: config.Exchange.GenerateName(sub.Topic)}
	if config.QueueBind.GenerateRoutingKey != nil {
		params.RoutingKey = config.QueueBind.GenerateRoutingKey(sub.Topic)
	}
	if config.TopologyBuilder == nil {
		config.TopologyBuilder = &wamqp.DefaultTopologyBuilder{}
	}
	_, existed, err := a.depth(sub.Queue)
	if err != nil {
		return err
	}
	err = a.call(func(ch *amqp.Channel) error {
		return config.TopologyBuilder.BuildTopology(ch, params, config, watermill.NopLogger{})
	})
	if !existed && config.Queue.Arguments[argQueueType] == "quorum" {
		a.secureNewQueues(sub)
	}
	switch {
	case err == nil || existed && (hasCode(err, amqp.AccessRefused) || hasCode(err, amqp.PreconditionFailed)):
		return nil
	case params.ExchangeName != "" && (hasCode(err, amqp.AccessRefused) || hasCode(err, amqp.PreconditionFailed)):
		// The exchange may be someone else's. The new queue must not be left unbound, to be adopted so next time.
		if a.call(func(ch *amqp.Channel) error {
			return ch.QueueBind(sub.Queue, params.RoutingKey, params.ExchangeName, false, config.QueueBind.Arguments)
		}) == nil {
			return nil
		}
	}
	return err
}

// joinTopic binds the queue to its topic's exchange. Until that exists, publishes
// go to a queue with the topic's name, which must go on receiving them.
func joinTopic(a *admin, sub driver.Subscription, ownQueue bool) (warnings []string, err error) {
	hadExchange, err := a.hasExchange(sub.Topic)
	if err != nil && !hasCode(err, amqp.AccessRefused) {
		return nil, err
	}
	if err := bindToTopic(a, sub, ownQueue); err != nil || hadExchange || sub.Queue == sub.Topic {
		return nil, err
	}
	if _, hasNamesake, _ := a.depth(sub.Topic); hasNamesake && a.bind(sub.Topic, "", sub.Topic) != nil {
		warnings = []string{fmt.Sprintf("queue %q no longer gets what Tailrace publishes to the topic; bind it to exchange %[1]q", sub.Topic)}
	}
	return warnings, nil
}

// bindToTopic subscribes the queue to everything that its topic's exchange
// carries. An adopted queue keeps its bindings, unless the exchange is a fanout.
func bindToTopic(a *admin, sub driver.Subscription, ownQueue bool) error {
	err := a.declareExchange(sub.Topic, amqp.ExchangeFanout)
	setting, kind, _, _ := currentSetting(err)
	switch {
	case err == nil || setting != "" && setting != "type":
		return a.bind(sub.Queue, "", sub.Topic)
	case setting == "" && !hasCode(err, amqp.AccessRefused):
		return err
	case !ownQueue:
		return nil
	case setting == "" || kind == amqp.ExchangeTopic: // A fanout ignores the key, so it serves when the type is hidden.
		if bindErr := a.bind(sub.Queue, "#", sub.Topic); setting != "" || !hasCode(bindErr, amqp.NotFound) {
			return bindErr
		}
		return err
	default:
		return fmt.Errorf("exchange %q is of type %s, which needs binding keys; open the broker with rabbitmq.OpenWatermill", sub.Topic, kind)
	}
}
