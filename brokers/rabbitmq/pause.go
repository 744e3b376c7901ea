package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// A subscription is paused while its switch, a queue, holds a message.

var _ driver.Pauser = (*rabbit)(nil)

// pauseType marks that message, so that resuming removes no other.
const pauseType = "tailrace-pause-v1"

func switchName(queue string) string { return queue + vhost.PauseSuffix }

// switchArgs has a length limit, which also tells the switch from someone else's queue of that name.
func (r *rabbit) switchArgs() amqp.Table {
	args := r.plainQueueArgs()
	args[argMaxLength] = int64(1)
	return args
}

// prepareSwitch declares or finds a subscription's switch. A subscription can run without one.
func (r *rabbit) prepareSwitch(a *admin, sub driver.Subscription) (warnings []string, err error) {
	name := switchName(sub.Queue)
	_, usable, err := a.depth(name)
	if err == nil && !r.config.NoDeclare {
		usable, err = r.declareSwitch(a, sub, usable)
	}
	if err != nil && !hasCode(err, amqp.AccessRefused) {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if usable && err == nil {
		delete(r.noSwitchUntil, sub.Queue)
		return nil, nil
	}
	r.noSwitchUntil[sub.Queue] = time.Now().Add(missingMemory)
	if err == nil && !r.config.NoDeclare { // It is someone else's, and its messages mean nothing here.
		r.noSwitchUntil[sub.Queue] = time.Now().AddDate(100, 0, 0)
	}
	return []string{fmt.Sprintf("queue %q is missing, out of this user's reach or in other use, so `tailrace pause` cannot stop this route; "+
		"`tailrace topology` has its definition", name)}, nil
}

func (r *rabbit) declareSwitch(a *admin, sub driver.Subscription, exists bool) (usable bool, err error) {
	name := switchName(sub.Queue)
	if !exists {
		err = a.declareQueue(name, r.switchArgs())
	} else if found, err := a.inspect(name, r.switchArgs()); err != nil || found.known && found.args[argMaxLength] != int64(1) {
		return false, err
	}
	if err != nil {
		return false, err
	}
	if err = a.bind(name, name, hub(sub.Queue)); exists && hasCode(err, amqp.AccessRefused) {
		err = nil // Whoever made it has bound it.
	}
	return true, err
}

func (r *rabbit) Paused(ctx context.Context, queue string) (bool, error) {
	r.mu.Lock()
	until := r.noSwitchUntil[queue]
	r.mu.Unlock()
	if time.Now().Before(until) {
		return false, nil
	}
	depth, err := r.depthOf(ctx, switchName(queue))
	if errors.Is(err, driver.ErrQueueNotFound) || hasCode(err, amqp.AccessRefused) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.noSwitchUntil[queue], err = time.Now().Add(missingMemory), nil
	}
	return depth > 0, err
}

func (r *rabbit) SetPaused(ctx context.Context, queue string, paused bool) error {
	if _, err := r.depthOf(ctx, queue); err != nil {
		return err
	}
	name := switchName(queue)
	depth, err := r.depthOf(ctx, name)
	if errors.Is(err, driver.ErrQueueNotFound) {
		return fmt.Errorf("%w, so %q cannot be paused; if it is a route's work queue, `tailrace topology --apply` adds the switch", err, queue)
	} else if err != nil {
		return err
	}
	if found := r.settingsOf(ctx, name); found.known && found.args[argMaxLength] != int64(1) {
		return errNotASwitch(name)
	}
	switch {
	case !paused:
		_, err = administer(ctx, r.consuming, func(a *admin) (struct{}, error) {
			return struct{}{}, a.call(func(ch *amqp.Channel) error { return clearSwitch(ch, name) })
		})
	case depth == 0:
		batch := &outgoing{messages: []amqp.Publishing{{Type: pauseType, Timestamp: time.Now(), DeliveryMode: amqp.Persistent}}, errs: []error{nil}}
		r.publish(ctx, hub(queue), name, batch, untried)
		if err = batch.errs[0]; isMissing(err) {
			err = fmt.Errorf("%w: %q, bound to %q", driver.ErrQueueNotFound, name, hub(queue))
		}
	}
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.noSwitchUntil, queue)
	}
	return err
}

func errNotASwitch(name string) error {
	return fmt.Errorf("queue %q is in other use, and cannot serve as a pause switch", name)
}

func clearSwitch(ch *amqp.Channel, name string) error {
	for {
		message, found, err := ch.Get(name, false)
		switch {
		case err != nil || !found:
			return err
		case message.Type != pauseType:
			return errNotASwitch(name)
		}
		if err := message.Ack(false); err != nil {
			return err
		}
	}
}
