package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	repairTimeout = 30 * time.Second
	// queueOnlyMemory is how long a topic may gain an exchange elsewhere without this process noticing.
	queueOnlyMemory = time.Second
)

// outgoing is a batch on its way. A message without an error is stored, or not yet tried.
type outgoing struct {
	messages []amqp.Publishing
	// keys has the routing keys that messages ask for themselves, or is nil.
	keys []string
	errs []error
}

// isMissing matches the failures that mean that the destination is not there.
func isMissing(err error) bool { return errors.Is(err, errUnroutable) || hasCode(err, amqp.NotFound) }

func untried(err error) bool { return err == nil }

func (o *outgoing) has(match func(error) bool) bool { return slices.ContainsFunc(o.errs, match) }

func (o *outgoing) replace(match func(error) bool, err error) {
	for i := range o.errs {
		if match(o.errs[i]) {
			o.errs[i] = err
		}
	}
}

// record takes the outcomes that have come, and counts them.
func (o *outgoing) record(outcomes <-chan outcome) (n int) {
	for ; len(outcomes) > 0; n++ {
		result := <-outcomes
		o.errs[result.index] = result.err
	}
	return n
}

// finish is result for a batch that is not used again.
func (o *outgoing) finish() []error {
	errs := o.result()
	for i := 0; errs == nil && i < len(o.messages); i++ { // After a failure, a lane may still hold them.
		recycle(o.messages[i].Headers)
	}
	return errs
}

func (o *outgoing) result() []error {
	if o.has(func(err error) bool { return err != nil }) {
		return o.errs
	}
	return nil
}

func (r *rabbit) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	if to.Kind == driver.ToTopic {
		return r.sendToTopic(ctx, to.Subscription.Topic, messages)
	}
	sub := to.Subscription
	if to.Kind == driver.ToParking {
		if sub.Queue == "" {
			return r.deposit(ctx, sub.DeadLetterQueue, messages)
		}
		batch := r.copies(ctx, sub.DeadLetterQueue, messages)
		r.park(ctx, sub, batch)
		return batch.finish()
	}
	if err := driver.CheckName(sub.Queue); err != nil { // It may come from a forged header.
		return driver.FailAll(len(messages), fmt.Errorf("the queue's name %w", err))
	}
	batch := r.copies(ctx, sub.Queue, messages)
	if to.Delay > 0 {
		r.delay(ctx, sub, to.Delay, batch)
	} else {
		r.enqueue(ctx, sub.Queue, batch)
	}
	return batch.finish()
}

// copies prepares messages that were received before for a queue.
func (r *rabbit) copies(ctx context.Context, queue string, messages []deadletter.Envelope) *outgoing {
	batch := &outgoing{messages: make([]amqp.Publishing, len(messages)), errs: make([]error, len(messages))}
	for i := range messages {
		persist := messages[i].Properties.DeliveryMode != amqp.Persistent && !r.settingsOf(ctx, queue).isQuorum()
		batch.messages[i] = toCopy(&messages[i], r.maxHeaderBytes()-readerReserve, copyOptions{persist: persist})
		batch.errs[i] = r.check(&batch.messages[i], 0)
	}
	return batch
}

func (r *rabbit) park(ctx context.Context, sub driver.Subscription, batch *outgoing) {
	r.publish(ctx, hub(sub.Queue), sub.DeadLetterQueue, batch, untried)
	if batch.has(isMissing) && !r.config.NoDeclare {
		err := r.repair(ctx, hub(sub.Queue)+"\n"+sub.DeadLetterQueue, func(a *admin) error {
			if _, err := r.declareParking(a, sub); err != nil {
				return err
			}
			return r.bindDeaths(a, sub)
		})
		if err != nil {
			batch.replace(isMissing, fmt.Errorf("cannot declare %q again: %w", sub.DeadLetterQueue, err))
			return
		}
		r.publish(ctx, hub(sub.Queue), sub.DeadLetterQueue, batch, isMissing)
	}
	if batch.has(isMissing) {
		batch.replace(isMissing, fmt.Errorf("%w: %q, bound to %q", driver.ErrQueueNotFound, sub.DeadLetterQueue, hub(sub.Queue)))
	}
}

func (r *rabbit) delay(ctx context.Context, sub driver.Subscription, delay time.Duration, batch *outgoing) {
	for round, pending := range []func(error) bool{untried, isMissing} {
		if !batch.has(pending) {
			return
		}
		slot, err := r.slotFor(ctx, sub, delay, round > 0)
		if err != nil {
			batch.replace(pending, err)
			return
		}
		r.publish(ctx, hub(sub.Queue), slot, batch, pending)
	}
}

// enqueue reaches one queue, which may be a Tailrace subscription or anyone's. It
// waits for room in one that would make room by pushing other messages out.
func (r *rabbit) enqueue(ctx context.Context, queue string, batch *outgoing) {
	limit, evicts := r.settingsOf(ctx, queue).evictsAbove()
	for sent := 0; sent < len(batch.messages); {
		room := len(batch.messages)
		if evicts {
			var err error
			if room, err = r.awaitRoom(ctx, queue, limit); err != nil {
				(&outgoing{errs: batch.errs[sent:]}).replace(untried, err)
				return
			}
		}
		end := min(sent+room, len(batch.messages))
		part := &outgoing{messages: batch.messages[sent:end], errs: batch.errs[sent:end]}
		r.publish(ctx, hub(queue), queue, part, untried)
		r.publish(ctx, amqp.DefaultExchange, queue, part, func(err error) bool { return isMissing(err) || hasCode(err, amqp.AccessRefused) })
		part.replace(isMissing, fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue))
		sent = end
	}
}

func (r *rabbit) awaitRoom(ctx context.Context, queue string, limit int) (int, error) {
	const patience, poll = 2 * time.Second, 10 * time.Millisecond
	return administer(ctx, r.consuming, func(a *admin) (int, error) {
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(poll) {
			if depth, err := a.requireDepth(queue); err != nil || depth < limit {
				return limit - depth, err
			}
		}
		return 0, fmt.Errorf("queue %q is full, at its limit of %d", queue, limit)
	})
}

func (r *rabbit) sendToTopic(ctx context.Context, topic string, messages []deadletter.Envelope) []error {
	batch := &outgoing{messages: make([]amqp.Publishing, len(messages)), errs: make([]error, len(messages))}
	for i := range messages {
		batch.messages[i] = toOriginal(&messages[i])
		if batch.errs[i] = r.check(&batch.messages[i], deathReserve(topic)); batch.errs[i] != nil {
			return driver.FailAll(len(messages), batch.errs[i]) // Nothing of a bad batch is sent.
		}
		if key := messages[i].Properties.RoutingKey; len(key) > maxShortString {
			return driver.FailAll(len(messages), tooLong("the routing key", key))
		} else if key != "" {
			if batch.keys == nil {
				batch.keys = make([]string, len(messages))
			}
			batch.keys[i] = key
		}
	}
	if r.watermill != nil {
		r.publish(ctx, r.watermill.Exchange.GenerateName(topic), r.watermill.Publish.GenerateRoutingKey(topic), batch, untried)
	} else {
		r.publishToExchangeOrQueue(ctx, topic, batch)
	}
	batch.replace(isMissing, driver.ErrNoSubscription)
	return batch.finish()
}

// publishToExchangeOrQueue also reaches a stock subscriber in queue configuration, which has no exchange.
func (r *rabbit) publishToExchangeOrQueue(ctx context.Context, topic string, batch *outgoing) {
	r.mu.Lock()
	until, queueOnly := r.queueOnlyUntil[topic]
	r.mu.Unlock()
	if queueOnly && time.Now().Before(until) {
		r.publish(ctx, amqp.DefaultExchange, topic, batch, untried)
		return
	}
	noExchange := func(err error) bool { return hasCode(err, amqp.NotFound) }
	r.publish(ctx, topic, "", batch, untried)
	if !batch.has(noExchange) {
		return
	}
	r.publish(ctx, amqp.DefaultExchange, topic, batch, noExchange)
	batch.replace(func(err error) bool { return hasCode(err, amqp.AccessRefused) }, errUnroutable)
	if batch.result() == nil {
		r.mu.Lock()
		r.queueOnlyUntil[topic] = time.Now().Add(queueOnlyMemory)
		r.mu.Unlock()
	}
}

// repair changes topology once for all the senders that need the same change.
func (r *rabbit) repair(ctx context.Context, key string, change func(*admin) error) error {
	done := r.repairs.DoChan(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(r.open, repairTimeout)
		defer cancel()
		return administer(ctx, r.consuming, func(a *admin) (struct{}, error) { return struct{}{}, change(a) })
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}
