package deadletter

import (
	"cmp"
	"strings"
)

const (
	springExchange   = "x-original-exchange"
	springRoutingKey = "x-original-routingKey"
	springMessage    = "x-exception-message"
	springStack      = "x-exception-stacktrace"
	springRetries    = "retry-count"
)

var isRepublishHeader = named(springExchange, springRoutingKey, springMessage, springStack, springRetries)

// springAMQP reads what RepublishMessageRecoverer writes.
var springAMQP = Reader{
	Dialect: DialectSpringAMQP,
	Owns:    isRepublishHeader,
	Read: func(message Envelope) (Failure, bool) {
		failure, found := readRepublished(message.Headers)
		return failure, found && !isFromRabbitBinder(&message)
	},
}

func readRepublished(h Headers) (f Failure, found bool) {
	f.Origin.Exchange = h.label(springExchange)
	if key := h.label(springRoutingKey); key != "" {
		f.Origin.RoutingKeys = []string{key}
		if exchange, ok := h.raw(springExchange); ok && exchange == "" { // The default exchange routes by queue name.
			f.Origin.Queue = key
		}
	}
	f.Error, f.Attempts = springError(h), h.count(springRetries)
	return f, h.has(named(springRoutingKey)) || h.has(named(springMessage, springStack)) && !h.has(isKafkaBinderHeader)
}

// springError takes the class from the stack trace, and a wrapper's text off the message.
func springError(h Headers) Error {
	stack := h.prose(springStack)
	class, cause := directCause(stack)
	message := cmp.Or(h.prose(springMessage), cause)
	if i := strings.Index(message, "; "+cause); i >= 0 && cause != "" {
		message = message[i+len("; "):]
	}
	return Error{Type: class, Message: message, Stack: stack}
}
