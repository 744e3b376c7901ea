package deadletter

import (
	"cmp"
	"math"
	"strconv"
)

// This file writes what the tags of Letter and its parts say. encoding/json takes
// several times as long, and a test holds the two to the same bytes.

// AppendJSON appends the letter as json.Marshal encodes it, only faster.
func (l *Letter) AppendJSON(out []byte) ([]byte, error) {
	if err := cmp.Or(l.Message.Headers.validate(math.MaxInt), l.FailureHeaders.validate(math.MaxInt)); err != nil {
		return out, err
	}
	o := openObject(out)
	o.always("id", l.ID)
	o.always("message_id", l.MessageID)
	o.always("reason", string(l.Reason))
	o.out = l.Attempts.append(o.member("attempts"))
	o.out = strconv.AppendInt(o.member("replays"), int64(l.Replays), 10)
	o.always("dialect", string(l.Dialect))
	o.always("trace_id", l.TraceID)
	o.string("traceparent", l.Traceparent)
	o.string("business_id", l.BusinessID)
	o.out = appendOrigin(o.member("origin"), &l.Origin)
	o.out = appendError(o.member("error"), &l.Error)
	o.time("first_failed_at", l.FirstFailedAt)
	o.time("last_failed_at", l.LastFailedAt)
	o.time("retry_at", l.RetryAt)
	if len(l.History) > 0 {
		o.out = appendArray(o.member("history"), l.History, appendEvent)
	}
	if len(l.FailureHeaders) > 0 {
		o.out = appendArray(o.member("failure_headers"), l.FailureHeaders, appendHeader)
	}
	o.out = appendEnvelope(o.member("message"), &l.Message)
	return o.close(), nil
}

func (c Count) append(out []byte) []byte {
	if c == 0 {
		return append(out, "null"...)
	}
	return strconv.AppendInt(out, int64(c), 10)
}

func appendError(out []byte, failure *Error) []byte {
	o := openObject(out)
	o.always("message", failure.Message)
	o.string("class", string(failure.Class))
	o.string("rule", failure.Rule)
	o.string("type", failure.Type)
	o.string("stack", failure.Stack)
	return o.close()
}

func appendOrigin(out []byte, origin *Origin) []byte {
	o := openObject(out)
	o.always("queue", origin.Queue)
	o.bool("inferred", origin.Inferred)
	o.bool("topic_only", origin.TopicOnly)
	o.string("broker", origin.Broker)
	o.string("topic", origin.Topic)
	o.string("group", origin.Group)
	o.string("exchange", origin.Exchange)
	if len(origin.RoutingKeys) > 0 {
		o.out = appendArray(o.member("routing_keys"), origin.RoutingKeys, appendString)
	}
	o.string("handler", origin.Handler)
	o.string("host", origin.Host)
	if origin.Partition != nil {
		o.out = strconv.AppendInt(o.member("partition"), int64(*origin.Partition), 10)
	}
	if origin.Offset != nil {
		o.out = strconv.AppendInt(o.member("offset"), *origin.Offset, 10)
	}
	return o.close()
}

func appendEvent(out []byte, event Event) []byte {
	o := openObject(out)
	o.always("kind", string(event.Kind))
	o.time("at", event.At)
	o.int("attempt", event.Attempt)
	o.string("class", string(event.Class))
	o.string("error", event.Error)
	o.time("retry_at", event.RetryAt)
	o.string("queue", event.Queue)
	o.string("reason", string(event.Reason))
	o.int("count", event.Count)
	o.string("traceparent", event.Traceparent)
	return o.close()
}
