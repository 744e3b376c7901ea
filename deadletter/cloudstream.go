package deadletter

import (
	"cmp"
	"strings"
)

// cloudStreamRabbit reads what Spring Cloud Stream's Rabbit binder writes: the
// headers of Spring AMQP, on a letter whose routing key is the queue that failed.
var cloudStreamRabbit = Reader{
	Dialect: DialectSpringCloudStream,
	Owns:    isRepublishHeader,
	Read: func(message Envelope) (Failure, bool) {
		failure, found := readRepublished(message.Headers)
		failure.Origin.Queue = asLabel(message.Properties.RoutingKey)
		return failure, found && isFromRabbitBinder(&message)
	},
}

// isFromRabbitBinder knows the binder by its names: the exchange <prefix>DLX and the queue <destination>.<group>.
func isFromRabbitBinder(message *Envelope) bool {
	h, p := message.Headers, &message.Properties
	if !strings.HasSuffix(p.Exchange, "DLX") {
		return false
	}
	if destination := h.label(springExchange); destination != "" {
		return strings.HasPrefix(p.RoutingKey, destination+".")
	}
	return p.RoutingKey == h.label(springRoutingKey) // It had been replayed, straight to its queue.
}

var isKafkaBinderHeader = named("x-original-topic", "x-original-partition", "x-original-offset",
	"x-original-timestamp", "x-original-timestamp-type", "x-exception-fqcn")

// cloudStreamKafka reads what Spring Cloud Stream's Kafka binder writes.
var cloudStreamKafka = Reader{
	Dialect: DialectSpringCloudStream,
	Owns: func(name string) bool {
		return isKafkaBinderHeader(name) || name == springMessage || name == springStack
	},
	Read: func(message Envelope) (Failure, bool) {
		h := message.Headers
		cause := springError(h)
		cause.Type = cmp.Or(cause.Type, h.label("x-exception-fqcn"))
		return Failure{
			Origin: Origin{
				Topic:     h.label("x-original-topic"),
				Partition: bigEndian[int32](h, "x-original-partition"), Offset: bigEndian[int64](h, "x-original-offset"),
			},
			Error: cause,
		}, h.has(isKafkaBinderHeader)
	},
	stamps: true,
}
