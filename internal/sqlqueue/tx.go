package sqlqueue

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
)

// txKey carries a caller's transaction from a txPublisher, through its broker, to Send.
type txKey struct{}

// txPublisher publishes inside a transaction. Its messages are delivered if that commits.
type txPublisher struct {
	broker *brokers.Broker
	tx     Runner
	err    error
}

// InTx returns a publisher for a transaction on a broker's database, whose name must have the given scheme.
func InTx(broker *brokers.Broker, scheme string, tx Runner) brokers.TxPublisher {
	p := &txPublisher{broker: broker, tx: tx}
	if d, ok := broker.Driver().(*Driver); !ok || d.scheme() != scheme {
		p.err = fmt.Errorf("%s cannot publish in a %s transaction: %w", broker, scheme, errors.ErrUnsupported)
	}
	return p
}

// Publish is [brokers.Broker.Publish], inside the transaction.
func (p *txPublisher) Publish(topic string, messages ...*message.Message) error {
	if p.err != nil {
		return p.err
	}
	if len(messages) > 0 && messages[0] != nil {
		first := messages[0].Copy()
		first.SetContext(context.WithValue(messages[0].Context(), txKey{}, p.tx))
		messages = slices.Concat([]*message.Message{first}, messages[1:])
	}
	return p.broker.Publish(topic, messages...)
}

// Send is [brokers.Broker.Send], inside the transaction.
func (p *txPublisher) Send(ctx context.Context, topic string, messages ...deadletter.Envelope) error {
	if p.err != nil {
		return p.err
	}
	return p.broker.Send(context.WithValue(ctx, txKey{}, p.tx), topic, messages...)
}

// Close does nothing: the transaction and the broker stay the caller's.
func (*txPublisher) Close() error { return nil }

func (d *Driver) sendIn(ctx context.Context, tx Runner, to address, bodies []Body) (*insert, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if d.dialect.isFile() { // To interrupt a write, SQLite rolls back the whole transaction, and commits each later statement by itself.
		ctx = context.WithoutCancel(ctx)
	}
	db := newSession(ctx, d.dialect, tx)
	if !d.hasSchema.Load() { // Naming a missing table would abort the transaction.
		switch version, err := db.schemaVersion(); {
		case err != nil:
			return nil, fmt.Errorf("%s: %w", d, err)
		case version == 0:
			return nil, errNoSchema
		}
		d.hasSchema.Store(true)
	}
	sent := db.insert(to, bodies)
	if err := db.sync(); err != nil {
		return nil, fmt.Errorf("%s: %w", d, err)
	}
	return sent, nil
}

// Tx runs statements in a transaction of database/sql.
type Tx struct{ *sql.Tx }

// Run implements [Runner].
func (tx Tx) Run(ctx context.Context, statements []Statement) error {
	for _, statement := range statements {
		rows, err := tx.QueryContext(ctx, statement.SQL, statement.Args...)
		if err != nil {
			return err
		}
		if err := ReadRows(rows, statement.Read); err != nil {
			return err
		}
	}
	return nil
}

// ReadRows passes each row to read, if that is set, and closes them.
func ReadRows(rows *sql.Rows, read func(Row) error) error {
	defer rows.Close()
	for rows.Next() {
		if read == nil {
			continue
		}
		if err := read(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
