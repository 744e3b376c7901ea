package rabbitmq

import (
	"context"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
	"github.com/tailrace-go/tailrace/deadletter"
)

// This file reaches a parking queue by its name alone, as an import and the audit trail do.

// entrancesOf lists the exchanges that may reach a parking queue, best first.
func entrancesOf(queue string) []string {
	exchanges := []string{amqp.DefaultExchange}
	for _, suffix := range []string{".dlq", vhost.AuditSuffix} {
		if subscription, conventional := strings.CutSuffix(queue, suffix); conventional {
			exchanges = append(exchanges, hub(subscription))
		}
	}
	if own := ownEntrance(queue); len(own) <= maxShortString {
		exchanges = append(exchanges, own)
	}
	return exchanges
}

// ownEntrance is made for a user who may use no other. It is not hub(queue), which marks a work queue.
func ownEntrance(queue string) string { return hub(queue + ".entrance") }

// isSubscription gives the benefit of the doubt to a user who may not ask.
func (a *admin) isSubscription(queue string) bool {
	if strings.HasSuffix(queue, ".dlq") { // A route may well consume a parking queue.
		return false
	}
	hasHub, _ := a.hasExchange(hub(queue))
	return hasHub
}

func (r *rabbit) deposit(ctx context.Context, queue string, messages []deadletter.Envelope) []error {
	if queue == "" || len(hub(queue)) > maxShortString {
		return driver.FailAll(len(messages), fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue))
	}
	var batch *outgoing
	for round, pending := range []func(error) bool{untried, isMissing} {
		if round > 0 && !batch.has(pending) {
			break
		}
		exchange, err := r.entrance(ctx, queue, round > 0)
		if batch == nil {
			batch = r.copies(ctx, queue, messages)
		}
		if err != nil {
			batch.replace(pending, err)
			break
		}
		r.publish(ctx, exchange, queue, batch, pending)
	}
	batch.replace(isMissing, fmt.Errorf("%w: %q, or its binding", driver.ErrQueueNotFound, queue))
	return batch.result()
}

// entrance returns the exchange that reaches a parking queue. It declares one that is missing.
func (r *rabbit) entrance(ctx context.Context, queue string, repair bool) (string, error) {
	known := func() (exchange string, found bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		exchange, found = r.entrances[queue]
		return exchange, found
	}
	if exchange, found := known(); found && !repair {
		return exchange, nil
	}
	err := r.repair(ctx, "entrance\n"+queue, func(a *admin) error {
		if err := r.requireParking(a, queue); err != nil {
			return err
		}
		exchange, err := r.openEntrance(a, queue)
		if err == nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.entrances[queue] = exchange
		}
		return err
	})
	exchange, _ := known()
	return exchange, err
}

// requireParking refuses a queue that shows signs of work: a hub or, unless its name says
// otherwise, a consumer or a dead-letter exchange.
func (r *rabbit) requireParking(a *admin, queue string) (err error) {
	if a.isSubscription(queue) {
		return driver.NotParkingError(queue)
	}
	var found settings
	if r.config.NoDeclare {
		_, err = a.requireDepth(queue)
	} else {
		found, err = r.ensureQueue(a, driver.Subscription{Queue: queue}, queue, r.plainQueueArgs())
	}
	if err != nil || vhost.IsParkingName(queue) {
		return err
	}
	if subscription, cut := strings.CutSuffix(queue, vhost.PauseSuffix); cut && a.isSubscription(subscription) || found.args[argQueueType] == vhost.Stream {
		return fmt.Errorf("%q is a pause switch or a stream, not a parking queue", queue)
	}
	consumers, err := a.consumers(queue)
	if consumers > 0 || found.has(argDeadLetterExchange) {
		return driver.NotParkingError(queue)
	}
	return err
}

func (r *rabbit) openEntrance(a *admin, queue string) (string, error) {
	exchanges := entrancesOf(queue)
	for i, exchange := range exchanges {
		if i > 0 && !r.config.NoDeclare {
			// A refusal is no verdict, as whoever made the queue may have bound it.
			if exchange == ownEntrance(queue) {
				_ = a.ensureExchange(exchange)
			}
			_ = a.bind(queue, queue, exchange)
		}
		switch err := r.checkWrite(r.open, exchange); {
		case err == nil:
			return exchange, nil
		case !hasCode(err, amqp.AccessRefused) && !hasCode(err, amqp.NotFound):
			return "", err
		}
	}
	return "", fmt.Errorf("user %q cannot publish to %q; give it write permission on amq.default", r.uri.Username, queue)
}
