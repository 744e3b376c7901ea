package deadletter

import (
	"net/url"
	"strings"
)

const massTransitRedeliveries = "MT-Redelivery-Count"

func isMassTransitFault(name string) bool {
	return name == "MT-Reason" || strings.HasPrefix(name, "MT-Fault-")
}

// massTransit reads the letters in MassTransit's _error and _skipped queues.
var massTransit = Reader{
	Dialect: DialectMassTransit,
	Owns:    func(name string) bool { return isMassTransitFault(name) || name == massTransitRedeliveries },
	Read: func(message Envelope) (Failure, bool) {
		h := message.Headers
		f := Failure{
			Origin: Origin{
				Queue:   endpointQueue(h.prose("MT-Fault-InputAddress")),
				Handler: h.label("MT-Fault-ConsumerType"), Host: h.label("MT-Host-MachineName"),
			},
			Error: Error{Type: h.label("MT-Fault-ExceptionType"), Message: h.prose("MT-Fault-Message"), Stack: h.prose("MT-Fault-StackTrace")},
			At:    parseTime(h.prose("MT-Fault-Timestamp")),
		}
		if key := message.Properties.RoutingKey; key != "" { // The move keeps it.
			f.Origin.RoutingKeys = []string{key}
		}
		switch retries := h.count("MT-Fault-RetryCount"); {
		case h.count(massTransitRedeliveries) > 0: // The retries of earlier deliveries are not recorded.
			f.Reason = Exhausted
		case retries > 0:
			f.Reason, f.Attempts = Exhausted, retries+1
		}
		return f, h.has(isMassTransitFault)
	},
}

// endpointQueue returns the last path segment of an address such as rabbitmq://host/vhost/queue.
func endpointQueue(address string) string {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return ""
	}
	return asLabel(parsed.Path[strings.LastIndexByte(parsed.Path, '/')+1:])
}
