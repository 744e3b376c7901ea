package nats

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

func (l *link) ensureJournal(ctx context.Context) (stream jetstream.Stream, err error) {
	err = l.insist(ctx, func(ctx context.Context) error {
		stream, err = l.ensureStream(ctx, journalBlueprint())
		return err
	})
	return stream, err
}

func (c *client) Append(ctx context.Context, sub driver.Subscription, record []byte) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	store := func() error {
		var errs [1]error
		l.exchange(ctx, errs[:], func(int) *nats.Msg { return &nats.Msg{Subject: journalSubject(sub.Queue), Data: record} })
		return errs[0]
	}
	if err := store(); !errors.Is(err, nats.ErrNoResponders) {
		return err
	}
	if _, err := l.ensureJournal(ctx); err != nil {
		return err
	}
	return store()
}

func (c *client) Tail(ctx context.Context, sub driver.Subscription, visit func(record []byte)) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	stream, err := l.ensureJournal(ctx)
	if err != nil {
		return err
	}
	var consumer jetstream.Consumer
	err = l.insist(ctx, func(ctx context.Context) (err error) {
		consumer, err = stream.CreateConsumer(ctx, readerBlueprint(journalSubject(sub.Queue), 1))
		return err
	})
	if err != nil {
		return err
	}
	defer l.dropConsumer(consumer.CachedInfo())
	return l.do(ctx, func(ctx context.Context) error {
		records, err := consumer.Messages(jetstream.PullExpiry(readerLifetime/3), jetstream.WithMessagesErrOnMissingHeartbeat(true))
		if err != nil {
			return err
		}
		defer records.Stop()
		for received := uint64(1); ; received++ {
			record, err := records.Next(jetstream.NextContext(ctx))
			if err != nil {
				return err
			}
			if about, _ := readReceipt(record.Reply()); about.number != received {
				return errGap
			}
			visit(record.Data())
		}
	})
}
