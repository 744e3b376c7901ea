package deadletter

var isPoisonHeader = named("reason_poisoned", "topic_poisoned", "handler_poisoned", "subscriber_poisoned")

// watermill reads what Watermill's PoisonQueue middleware writes.
var watermill = Reader{
	Dialect: DialectWatermill,
	Owns: func(name string) bool {
		// The next backoff would grow from the last delay.
		return isPoisonHeader(name) || name == "_watermill_delayed_until" || name == "_watermill_delayed_for" ||
			name == "_watermill_requeuer_retries"
	},
	Read: func(message Envelope) (Failure, bool) {
		h := message.Headers
		return Failure{
			Origin: Origin{Topic: h.label("topic_poisoned"), Handler: h.label("handler_poisoned")},
			Error:  Error{Message: h.prose("reason_poisoned")},
		}, h.has(isPoisonHeader)
	},
}
