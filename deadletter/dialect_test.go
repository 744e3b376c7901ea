package deadletter_test

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// headers takes names and values in turn.
func headers(pairs ...any) (h deadletter.Headers) {
	for pair := range slices.Chunk(pairs, 2) {
		h = append(h, deadletter.Header{Name: pair[0].(string), Value: pair[1]})
	}
	return h
}

func with(message deadletter.Envelope, pairs ...any) deadletter.Envelope {
	message.Headers = slices.Concat(message.Headers, headers(pairs...))
	return message
}

func bare(pairs ...any) deadletter.Envelope { return with(deadletter.Envelope{}, pairs...) }

func names(h deadletter.Headers) (names []string) {
	for _, header := range h {
		names = append(names, header.Name)
	}
	return names
}

// captured is a letter that a running framework wrote; `make interop ARGS=-capture` renews it.
func captured(tb testing.TB, name string) (message deadletter.Envelope) {
	tb.Helper()
	encoded, err := os.ReadFile(filepath.Join("testdata", "captured", name+".json"))
	rig.Must(tb, err)
	rig.Must(tb, json.Unmarshal(encoded, &message))
	return message
}

// These two follow the frameworks' source code; no running one wrote them.
var (
	massTransitFault = []any{
		"MT-Fault-ConsumerType", "Billing.Charge", "MT-Fault-ExceptionType", "System.TimeoutException",
		"MT-Fault-InputAddress", "rabbitmq://mq/shop/billing?temporary=false", "MT-Fault-Message", "too slow",
		"MT-Fault-RetryCount", int32(4), "MT-Fault-StackTrace", "at Charge()", "MT-Fault-Timestamp", "2027-01-02T03:04:20.1234567Z",
		"MT-Host-MachineName", "pod-1", "MT-Reason", "fault",
	}
	nServiceBusFault = []any{
		"NServiceBus.ExceptionInfo.Data.Handler", "Charge", "NServiceBus.ExceptionInfo.ExceptionType", "System.TimeoutException",
		"NServiceBus.ExceptionInfo.Message", "too slow", "NServiceBus.ExceptionInfo.StackTrace", "at Charge()",
		"NServiceBus.FailedQ", "billing", "NServiceBus.MessageId", "m-1", "NServiceBus.ProcessingEndpoint", "Billing",
		"NServiceBus.ProcessingMachine", "pod-1", "NServiceBus.TimeOfFailure", "2027-01-02 03:04:20:123456 Z",
	}
	poisoned = []any{"reason_poisoned", "too slow", "topic_poisoned", "orders", "handler_poisoned", "charge", "subscriber_poisoned", "s"}
)

func topic(name string) deadletter.Origin {
	return deadletter.Origin{Queue: name, Topic: name, TopicOnly: true}
}

func record(name, group, handler string) deadletter.Origin {
	origin := topic(name)
	origin.Group, origin.Handler, origin.Partition, origin.Offset = group, handler, new(int32(0)), new(int64(1))
	return origin
}

type sample struct {
	message  deadletter.Envelope
	dialect  deadletter.Dialect
	reason   deadletter.Reason
	attempts deadletter.Count
	origin   deadletter.Origin
	// cause is the error's type and message.
	cause string
	at    time.Time
	// kept names the headers that a replay keeps.
	kept []string
}

func samples(tb testing.TB) map[string]sample {
	const java, dotNet = "java.lang.IllegalStateException: the bank is down", "System.TimeoutException: too slow"
	const rejected, exhausted = deadletter.Rejected, deadletter.Exhausted
	var never time.Time
	plain, retryable, binder := captured(tb, "spring-kafka"), captured(tb, "spring-kafka-retryable"), captured(tb, "spring-cloud-stream-kafka")
	billing := deadletter.Origin{Queue: "billing", Handler: "Billing.Charge", Host: "pod-1"}
	endpoint := deadletter.Origin{Queue: "billing", Handler: "Billing", Host: "pod-1"}
	faulted, failed := second(20).Add(123456700), second(20).Add(123456000)
	return map[string]sample{
		"Spring Kafka": {plain, "spring-kafka", rejected, 0, record("orders-plain", "orders-plain-billing", ""), java, plain.Properties.Timestamp, nil},
		"Spring Kafka's retry topics": {
			retryable, "spring-kafka", exhausted, 3, record("orders-retryable", "orders-retryable-billing", ""), java, retryable.Properties.Timestamp, nil,
		},
		"Spring AMQP": {
			captured(tb, "spring-amqp"), "spring-amqp", rejected, 0,
			deadletter.Origin{Queue: "orders-amqp", TopicOnly: true, Exchange: "orders-amqp", RoutingKeys: []string{"eu.created"}}, java, never, nil,
		},
		"Spring AMQP on the default exchange": {
			bare("retry-count", int64(2), "x-exception-message", "too slow", "x-original-exchange", "", "x-original-routingKey", "billing"),
			"spring-amqp", rejected, 2, deadletter.Origin{Queue: "billing", RoutingKeys: []string{"billing"}}, ": too slow", never, nil,
		},
		"Cloud Stream on RabbitMQ": {
			captured(tb, "spring-cloud-stream-rabbit"), "spring-cloud-stream", rejected, 1,
			deadletter.Origin{Queue: "orders-stream.billing", Exchange: "orders-stream", RoutingKeys: []string{"eu.created"}}, java, never, nil,
		},
		"Cloud Stream on Kafka": {binder, "spring-cloud-stream", rejected, 0, record("orders-stream", "", ""), java, binder.Properties.Timestamp, nil},
		"Connect":               {captured(tb, "kafka-connect"), "kafka-connect", rejected, 0, record("orders-connect", "", "orders-connect-sink"), java, never, nil},
		"Streams":               {captured(tb, "kafka-streams"), "kafka-streams", rejected, 0, record("orders-streams", "", ""), java, never, nil},
		"Watermill": {
			with(bare(poisoned...), "_watermill_delayed_for", "1m", "_watermill_requeuer_retries", "2", "correlation_id", "c"), "watermill", rejected, 0,
			deadletter.Origin{Queue: "orders", Topic: "orders", TopicOnly: true, Handler: "charge"}, ": too slow", never, []string{"correlation_id"},
		},
		"MassTransit": {bare(massTransitFault...), "masstransit", exhausted, 5, billing, dotNet, faulted, []string{"MT-Host-MachineName"}},
		"MassTransit after redeliveries": {
			with(bare(massTransitFault...), "MT-Redelivery-Count", "2"), "masstransit", exhausted, 0, billing, dotNet, faulted, []string{"MT-Host-MachineName"},
		},
		"MassTransit without a consumer": {bare("MT-Reason", "dead-letter"), "masstransit", rejected, 0, deadletter.Origin{}, ": ", never, nil},
		"NServiceBus": {
			bare(nServiceBusFault...), "nservicebus", rejected, 0, endpoint, dotNet, failed,
			[]string{"NServiceBus.MessageId", "NServiceBus.ProcessingEndpoint", "NServiceBus.ProcessingMachine"},
		},
		"NServiceBus after delayed retries": {
			with(bare(nServiceBusFault...), "NServiceBus.Retries.Timestamp", "2027-01-02 03:03:20:000000 Z"), "nservicebus", exhausted, 0, endpoint, dotNet, failed,
			[]string{"NServiceBus.MessageId", "NServiceBus.ProcessingEndpoint", "NServiceBus.ProcessingMachine"},
		},
	}
}

func TestDialects(t *testing.T) {
	for name, want := range samples(t) {
		t.Run(name, func(t *testing.T) {
			letter := deadletter.Read(want.message, "anywhere")
			rig.Equal(t, "letter", sample{
				want.message, letter.Dialect, letter.Reason, letter.Attempts, letter.Origin,
				letter.Error.Type + ": " + letter.Error.Message, letter.LastFailedAt, names(letter.Message.Headers),
			}, want)
			rig.Equal(t, "raw headers", len(letter.FailureHeaders), len(want.message.Headers)-len(want.kept))

			replayed := letter.Replayed(second(40))
			copied, _ := replayed.Encode(math.MaxInt)
			rig.Equal(t, "the copy's headers", names(copied.Headers.Without(deadletter.IsBookkeeping)), want.kept)
			rig.Equal(t, "what a handler gets", deadletter.Resume(want.message, "alerts").Message, want.message)
		})
	}
}

func TestDamagedFieldsAreUnknown(t *testing.T) {
	for name, damaged := range map[string]deadletter.Envelope{
		"short numbers": bare("kafka_dlt-original-topic", "\xff", "kafka_dlt-original-partition", "\x00\x00", "kafka_dlt-original-offset", "\x00\x00\x00\x01"),
		"long and negative numbers": bare("kafka_original-partition", "\x00\x00\x00\x00\x01", "kafka_original-offset", strings.Repeat("\xff", 8),
			"retry_topic-attempts", "\x00\x04"),
		"nulls":            bare("x-original-topic", nil, "x-original-offset", nil, "x-exception-fqcn", nil),
		"binary for text":  bare("__connect.errors.topic", "a\x00", "__connect.errors.partition", "\x00\x00\x00\x01", "__connect.errors.offset", "-1"),
		"overflows":        bare("__streams.errors.topic", strings.Repeat("t", 300), "__streams.errors.partition", "4294967296", "__streams.errors.offset", "1e99"),
		"a cut stack":      bare("x-exception-stacktrace", "a.Wrapper\nCaused by: java.lang.Illeg", "retry-count", "many"),
		"a table":          bare("topic_poisoned", headers("a", "b"), "reason_poisoned", []any{"x"}),
		"a bad address":    bare("MT-Fault-InputAddress", "rabbitmq://mq/%zz", "MT-Fault-Timestamp", "2027-01-02T03", "MT-Fault-RetryCount", int32(-3)),
		"a cut address":    bare("MT-Fault-InputAddress", "rabbitmq://m"),
		"a truncated time": bare("NServiceBus.TimeOfFailure", "2027-01-02 03:04:", "NServiceBus.Retries.Timestamp", "soon"),
	} {
		letter := deadletter.Read(damaged, "anywhere")
		rig.Equal(t, name,
			[]any{letter.Reason, letter.Origin, letter.Attempts, letter.LastFailedAt, letter.Error.Type, letter.Error.Message, letter.FailureHeaders},
			[]any{deadletter.Rejected, deadletter.Origin{}, deadletter.Count(0), time.Time{}, "", "", damaged.Headers})
	}
}

func TestCountersAloneAreNoDialect(t *testing.T) {
	message := bare("retry-count", int64(1), "retry_topic-attempts", "\x02", "_watermill_delayed_for", "1s", "MT-Redelivery-Count", "1", "NServiceBus.Retries", "1")
	letter := deadletter.Read(message, "anywhere")
	rig.Equal(t, "letter", []any{letter.Dialect, letter.Reason, letter.Message}, []any{deadletter.DialectUnknown, deadletter.Unknown, message})
}

func TestSpringKafkaVariants(t *testing.T) {
	once := deadletter.Read(bare("kafka_original-topic", "orders", "retry_topic-attempts", "\x02"), "anywhere")
	rig.Equal(t, "one attempt, counted in a byte", []any{once.Reason, once.Attempts}, []any{deadletter.Rejected, deadletter.Count(1)})

	twice := deadletter.Read(with(captured(t, "spring-kafka"), "kafka_dlt-original-offset", "00000009"), "anywhere")
	rig.Equal(t, "the latest offset, as binary even if it looks like text", *twice.Origin.Offset, 0x3030303030303039)

	key := deadletter.Read(bare("kafka_dlt-key-exception-fqcn", "a.BadKey", "kafka_dlt-key-exception-message", "no; really"), "anywhere")
	rig.Equal(t, "a key's error", key.Error, deadletter.Error{Type: "a.BadKey", Message: "no; really"})
}

func TestSpringAMQPReportsTheDirectCause(t *testing.T) {
	const stack = "a.Wrapper: Listener threw\n\tat a.b()\nCaused by: a.Declined: no\nreally\n\tat a.c()\nCaused by: a.Root: deep\n"
	letter := deadletter.Read(bare("x-exception-message", "no\nreally", "x-exception-stacktrace", stack), "anywhere")
	rig.Equal(t, "error", letter.Error, deadletter.Error{Type: "a.Declined", Message: "no\nreally", Stack: stack})
}

func TestOriginFromTheQueuesName(t *testing.T) {
	for _, queue := range []string{"orders.dlq", "orders-dlt", "orders.DLT", "orders_error", "orders_skipped", "orders-DLQ", "orders.dead-letter"} {
		letter := deadletter.Read(deadletter.Envelope{}, queue)
		rig.Equal(t, queue, []any{letter.Reason, letter.Origin}, []any{deadletter.Unknown, deadletter.Origin{Queue: "orders", Inferred: true}})
	}
	for _, queue := range []string{"error", ".dlq", "terror", "error.orders.billing"} {
		rig.Equal(t, queue, deadletter.Read(deadletter.Envelope{}, queue).Origin, deadletter.Origin{})
	}
}

var acme = deadletter.Reader{
	Dialect: "acme",
	Owns:    func(name string) bool { return strings.HasPrefix(name, "acme-") },
	Read: func(message deadletter.Envelope) (deadletter.Failure, bool) {
		h := message.Headers
		return deadletter.Failure{
			Reason: deadletter.Reason(h.Text("acme-reason")), Attempts: -1, At: time.Unix(1<<50, 0),
			Origin: deadletter.Origin{Queue: h.Text("acme-queue")[len("q:"):]}, // It panics on a short value.
		}, true
	},
}

var registerAcme = sync.OnceValue(func() error { return deadletter.Register(acme) })

func TestRegisteredDialect(t *testing.T) {
	rig.Must(t, registerAcme())
	rig.ErrorHas(t, deadletter.Register(acme), `"acme" exists`)
	rig.ErrorHas(t, deadletter.Register(deadletter.Reader{Dialect: "empty"}), "needs")

	for _, c := range []struct {
		queue, reason string
		want          []any
	}{
		{"q:billing", "", []any{deadletter.Rejected, "billing"}},
		{"q:billing", "permanent", []any{deadletter.Permanent, "billing"}},
		{"q:billing", "bored", []any{deadletter.Unknown, "billing"}},
		{"", "permanent", []any{deadletter.Unknown, ""}},
	} {
		letter := deadletter.Read(bare("acme-queue", c.queue, "acme-reason", c.reason, "tenant", "t"), "anywhere")
		rig.Equal(t, "reason and origin", []any{letter.Reason, letter.Origin.Queue}, c.want)
		rig.Equal(t, "the rest", []any{letter.Dialect, letter.Attempts, letter.LastFailedAt, len(letter.FailureHeaders), letter.Message.Headers},
			[]any{acme.Dialect, deadletter.Count(0), time.Time{}, 2, headers("tenant", "t")})
	}
}
