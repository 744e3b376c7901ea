package deadletter

const connectPrefix = "__connect.errors."

// kafkaConnect reads a sink's context headers. The record keeps its source's timestamp, so the time is unknown.
var kafkaConnect = Reader{
	Dialect: DialectKafkaConnect,
	Owns:    prefixed(connectPrefix),
	Read: func(message Envelope) (Failure, bool) {
		h := message.Headers
		return Failure{
			Origin: Origin{
				Topic: h.label(connectPrefix + "topic"), Handler: h.label(connectPrefix + "connector.name"),
				Partition: decimal[int32](h, connectPrefix+"partition"), Offset: decimal[int64](h, connectPrefix+"offset"),
			},
			Error: Error{
				Type:    h.label(connectPrefix + "exception.class.name"),
				Message: h.prose(connectPrefix + "exception.message"), Stack: h.prose(connectPrefix + "exception.stacktrace"),
			},
		}, true
	},
}
