package deadletter

import (
	"cmp"
	"strings"
)

// springGroup is the one header that Spring Kafka's two families share.
const springGroup = "kafka_dlt-original-consumer-group"

var isRetryTopicFailure = prefixed("kafka_original-", "kafka_exception-", "kafka_key-exception-")

func isRecovererFailure(name string) bool {
	return strings.HasPrefix(name, "kafka_dlt-") && name != springGroup
}

// springKafka reads what DeadLetterPublishingRecoverer and @RetryableTopic write.
var springKafka = Reader{
	Dialect: DialectSpringKafka,
	Owns: prefixed("kafka_dlt-", "kafka_original-", "kafka_exception-", "kafka_key-exception-",
		"retry_topic-", "springDeserializerException"),
	Read:   readSpringKafka,
	stamps: true,
}

func readSpringKafka(message Envelope) (f Failure, found bool) {
	h, family := message.Headers, "kafka_dlt-"
	recoverer, retryTopic := h.lastIndex(isRecovererFailure), h.lastIndex(isRetryTopicFailure)
	if retryTopic > recoverer {
		family = "kafka_"
		if f.Attempts = retryTopicAttempts(h); f.Attempts > 1 {
			f.Reason = Exhausted
		}
	}
	f.Origin = Origin{
		Topic: h.label(family + "original-topic"), Group: h.label(springGroup),
		Partition: bigEndian[int32](h, family+"original-partition"), Offset: bigEndian[int64](h, family+"original-offset"),
	}
	exception := family + "exception-"
	if !h.has(named(exception+"fqcn", exception+"message")) && h.has(prefixed(family+"key-exception-")) {
		exception = family + "key-exception-"
	}
	f.Error = Error{
		Type:    cmp.Or(h.label(family+"exception-cause-fqcn"), h.label(exception+"fqcn")),
		Message: h.prose(exception + "message"), Stack: h.prose(exception + "stacktrace"),
	}
	// The wrapper's text is the same for every failure of a listener.
	if wrapper, cause, wrapped := strings.Cut(f.Error.Message, "; "); wrapped && strings.HasPrefix(wrapper, "Listener ") {
		f.Error.Message = cause
	}
	return f, max(recoverer, retryTopic) >= 0
}

// retryTopicAttempts decodes a header that holds the number of the next attempt.
func retryTopicAttempts(h Headers) Count {
	const name = "retry_topic-attempts"
	if next := bigEndian[int32](h, name); next != nil {
		return Count(*next) - 1
	}
	if next := h.prose(name); len(next) == 1 && next[0] < 0x80 { // before Spring Kafka 2.8
		return Count(next[0]) - 1
	}
	return 0
}
