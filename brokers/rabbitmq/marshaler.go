package rabbitmq

import (
	"fmt"
	"strings"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
)

// Marshaler replaces watermill-amqp's DefaultMarshaler, whose subscriber loops
// on any header that is not a string, such as the x-death of a message that
// waited for a retry. It writes the same format. It reads typed headers as text,
// and leaves out the broker's own.
type Marshaler struct{}

var _ wamqp.Marshaler = Marshaler{}

// Marshal implements watermill-amqp's Marshaler.
func (Marshaler) Marshal(msg *message.Message) (amqp.Publishing, error) {
	return wamqp.DefaultMarshaler{}.Marshal(msg)
}

// Unmarshal implements watermill-amqp's Marshaler. It never fails.
func (Marshaler) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
	envelope := fromConsumed(&delivery)
	return convert.ToMessage(&envelope, func(name string) bool {
		// Tailrace's own stay, so that its middleware on a stock router goes on counting.
		return name == headerUUID || deadletter.IsBookkeeping(name) && !strings.HasPrefix(name, "tailrace-")
	}), nil
}

// adaptMarshaler runs a service's own marshaler, which sees only string headers.
func adaptMarshaler(marshaler wamqp.Marshaler) *driver.Marshaling {
	switch standard := marshaler.(type) {
	case Marshaler:
		return nil
	case wamqp.DefaultMarshaler:
		if standard.PostprocessPublishing == nil && !standard.NotPersistentDeliveryMode && standard.MessageUUIDHeaderKey == "" {
			return nil
		}
	}
	return &driver.Marshaling{
		Marshal: func(msg *message.Message) (deadletter.Envelope, error) {
			p, err := marshaler.Marshal(msg)
			return fromDelivery(asDelivery(&p), false), err
		},
		Unmarshal: func(envelope *deadletter.Envelope) (msg *message.Message, err error) {
			defer func() {
				if value := recover(); value != nil { // It would kill the process at every delivery.
					err = fmt.Errorf("the marshaler panicked: %v", value)
				}
			}()
			plain := envelope.Clone()
			plain.Headers, plain.Key = convert.ToEnvelope(convert.ToMessage(envelope, deadletter.IsBookkeeping)).Headers, nil
			p := toPublishing(&plain)
			delete(p.Headers, headerNullPayload)
			delivery := asDelivery(&p)
			delivery.Exchange, delivery.RoutingKey = plain.Properties.Exchange, plain.Properties.RoutingKey
			return marshaler.Unmarshal(*delivery)
		},
	}
}

func asDelivery(p *amqp.Publishing) *amqp.Delivery {
	return &amqp.Delivery{
		Headers: p.Headers, Body: p.Body,
		ContentType: p.ContentType, ContentEncoding: p.ContentEncoding, CorrelationId: p.CorrelationId, ReplyTo: p.ReplyTo,
		MessageId: p.MessageId, Type: p.Type, AppId: p.AppId, UserId: p.UserId, Expiration: p.Expiration,
		Timestamp: p.Timestamp, Priority: p.Priority, DeliveryMode: p.DeliveryMode,
	}
}
