package brokers

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
)

// TxPublisher publishes inside a database transaction: its messages are delivered if
// that commits, and otherwise never. sqlite.InTx and postgres.InTx return one. Its
// Close does nothing, as the transaction and the broker stay the caller's.
type TxPublisher interface {
	message.Publisher
	// Send is as [Broker.Send].
	Send(ctx context.Context, topic string, messages ...deadletter.Envelope) error
}
