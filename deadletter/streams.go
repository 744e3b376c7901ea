package deadletter

const streamsPrefix = "__streams.errors."

// kafkaStreams reads what Kafka Streams' exception handlers write. The record
// keeps its source's timestamp, so the time is unknown.
var kafkaStreams = Reader{
	Dialect: DialectKafkaStreams,
	Owns:    prefixed(streamsPrefix),
	Read: func(message Envelope) (Failure, bool) {
		h := message.Headers
		return Failure{
			Origin: Origin{
				Topic:     h.label(streamsPrefix + "topic"),
				Partition: decimal[int32](h, streamsPrefix+"partition"), Offset: decimal[int64](h, streamsPrefix+"offset"),
			},
			Error: Error{
				Type: h.label(streamsPrefix + "exception"), Message: h.prose(streamsPrefix + "message"), Stack: h.prose(streamsPrefix + "stacktrace"),
			},
		}, true
	},
}
