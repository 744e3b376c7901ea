package rabbitmq

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// The journal is a stream, which every replica can read in full. It is declared on first use.

var _ driver.Journal = (*rabbit)(nil)

const journalPrefetch = 2000

func journalName(sub driver.Subscription) string { return sub.Queue + vhost.JournalSuffix }

func journalArgs() amqp.Table {
	return amqp.Table{argQueueType: "stream", "x-max-age": "1D", "x-max-length-bytes": int64(8 << 20), "x-stream-max-segment-size-bytes": int64(1 << 20)}
}

func (r *rabbit) declareJournal(ctx context.Context, sub driver.Subscription) error {
	name := journalName(sub)
	return r.repair(ctx, name, func(a *admin) error {
		if r.config.NoDeclare {
			_, err := a.requireDepth(name)
			return err
		}
		// Never adopted: reading anything but a stream would consume it.
		err := a.declareQueue(name, journalArgs())
		if hasCode(err, amqp.AccessRefused) && isManagedElsewhere(a, sub) {
			_, err = a.requireDepth(name)
			return err
		}
		if err == nil {
			err = a.ensureExchange(hub(sub.Queue))
		}
		if err != nil {
			return err
		}
		return a.bind(name, name, hub(sub.Queue))
	})
}

func (r *rabbit) Append(ctx context.Context, sub driver.Subscription, record []byte) error {
	batch := &outgoing{messages: []amqp.Publishing{{Body: record, DeliveryMode: amqp.Persistent}}, errs: []error{nil}}
	r.publish(ctx, hub(sub.Queue), journalName(sub), batch, untried)
	if batch.has(isMissing) {
		if err := r.declareJournal(ctx, sub); err != nil {
			return err
		}
		r.publish(ctx, hub(sub.Queue), journalName(sub), batch, isMissing)
	}
	return batch.errs[0]
}

func (r *rabbit) Tail(ctx context.Context, sub driver.Subscription, visit func([]byte)) error {
	if err := r.declareJournal(ctx, sub); err != nil {
		return err
	}
	conn, err := r.consuming.get(ctx)
	if err != nil {
		return err
	}
	channel, err := await(ctx, conn.Channel, func(ch *amqp.Channel) { _ = ch.Close() })
	if err != nil {
		return err
	}
	defer func() { go channel.Close() }() // It hangs on a half-open connection, until that ends.
	deliveries, err := await(ctx, func() (<-chan amqp.Delivery, error) {
		if err := channel.Qos(journalPrefetch, 0, false); err != nil {
			return nil, err
		}
		return channel.Consume(journalName(sub), "", false, false, false, false, amqp.Table{"x-stream-offset": "first"})
	}, nil)
	if err != nil {
		return fmt.Errorf("cannot read %q: %w", journalName(sub), err)
	}
	for {
		select {
		case delivery, open := <-deliveries:
			if !open {
				return errors.New("lost the journal's consumer")
			}
			visit(delivery.Body)
			if delivery.DeliveryTag%(journalPrefetch/4) == 0 { // On a stream this only gives credit.
				_ = delivery.Ack(true)
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
