package deadletter

import (
	"strings"
	"time"
)

var (
	isNServiceBusFault = prefixed("NServiceBus.FailedQ", "NServiceBus.TimeOfFailure", "NServiceBus.ExceptionInfo.")
	isNServiceBusRetry = prefixed("NServiceBus.Retries", "NServiceBus.FLRetries", "ServiceControl.EditOf")
)

// nServiceBus reads the letters in NServiceBus's error queue. It removes its counters on the way there.
var nServiceBus = Reader{
	Dialect: DialectNServiceBus,
	Owns:    func(name string) bool { return isNServiceBusFault(name) || isNServiceBusRetry(name) },
	Read: func(message Envelope) (Failure, bool) {
		const exception = "NServiceBus.ExceptionInfo."
		h := message.Headers
		f := Failure{
			Origin: Origin{
				Queue:   h.label("NServiceBus.FailedQ"),
				Handler: h.label("NServiceBus.ProcessingEndpoint"), Host: h.label("NServiceBus.ProcessingMachine"),
			},
			Error: Error{Type: h.label(exception + "ExceptionType"), Message: h.prose(exception + "Message"), Stack: h.prose(exception + "StackTrace")},
			At:    parseWireTime(h.prose("NServiceBus.TimeOfFailure")),
		}
		if !parseWireTime(h.prose("NServiceBus.Retries.Timestamp")).IsZero() { // It has been through delayed retries.
			f.Reason = Exhausted
		}
		return f, h.has(isNServiceBusFault)
	},
}

// parseWireTime reads 2026-01-02 03:04:05:123456 Z, whose last colon Go's layouts cannot express.
func parseWireTime(s string) time.Time {
	colon := strings.LastIndexByte(s, ':')
	if colon < 0 {
		return time.Time{}
	}
	t, _ := time.Parse("2006-01-02 15:04:05.000000 Z", s[:colon]+"."+s[colon+1:]) // zero on failure
	return t
}
