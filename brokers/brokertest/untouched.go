package brokertest

import (
	"bytes"
	"math"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// samples have their headers sorted by name, as not every broker keeps an order.
func samples() map[string]deadletter.Envelope {
	instant := time.Date(2024, 2, 29, 12, 0, 1, 0, time.UTC)
	return map[string]deadletter.Envelope{
		"typed": {
			ID: "typed", Key: []byte("k\xff"), Payload: []byte("\x00\x01\xfe binary"),
			Headers: deadletter.Headers{
				{Name: "array", Value: []any{int32(1), "two", nil, []any{true}}},
				{Name: "bool", Value: true},
				{Name: "bytes", Value: []byte{0, 0xff}},
				{Name: "decimal", Value: deadletter.Decimal{Scale: 2, Value: -12345}},
				{Name: "empty", Value: ""},
				{Name: "float32", Value: float32(1.5)},
				{Name: "float64", Value: 0.1},
				{Name: "int16", Value: int16(-300)},
				{Name: "int32", Value: int32(math.MinInt32)},
				{Name: "int64", Value: int64(math.MaxInt64)},
				{Name: "int8", Value: int8(-8)},
				{Name: "invalid", Value: "a\xffb\x00"},
				{Name: "null", Value: nil},
				{Name: "table", Value: deadletter.Headers{{Name: "a", Value: int64(1)}, {Name: "b", Value: deadletter.Headers{{Name: "c", Value: "d"}}}}},
				{Name: "time", Value: instant},
				{Name: "uint16", Value: uint16(60000)},
				{Name: "uint32", Value: uint32(math.MaxUint32)},
				{Name: "uint8", Value: uint8(200)},
			},
			Properties: deadletter.Properties{
				ContentType: "application/octet-stream", ContentEncoding: "identity", CorrelationID: "c-1", ReplyTo: "replies",
				MessageID: "native-1", Type: "order.created", AppID: "shop", Expiration: "600000",
				Timestamp: instant, Priority: 7, DeliveryMode: 1, RoutingKey: "orders.eu",
			},
		},
		"null":      {ID: "null", Properties: deadletter.Properties{DeliveryMode: 2}},
		"empty":     {ID: "empty", Key: []byte{}, Payload: []byte{}, Properties: deadletter.Properties{DeliveryMode: 2}},
		"large":     {ID: "large", Payload: bytes.Repeat([]byte("0123456789"), 90_000), Properties: deadletter.Properties{DeliveryMode: 2}},
		"native-id": {Payload: []byte("x"), Properties: deadletter.Properties{MessageID: "native-id", DeliveryMode: 2}},
		"":          {Payload: []byte("no id at all"), Properties: deadletter.Properties{DeliveryMode: 2}},
	}
}

var messageIsUntouched = []testCase{
	{"MessageIsUntouched/ThroughRetryParkingAndReplay", func(t *testing.T, e *env) {
		route := e.route()
		route.IgnoreKeys = true // so that keys travel through the broker's retries too
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			if middleware.AttemptFrom(msg.Context()).Replays > 0 {
				return nil
			}
			clear(msg.Payload)
			clear(msg.Metadata)
			msg.Metadata.Set("scribbled", "yes")
			return errDown
		})
		sent := samples()
		for _, envelope := range samples() {
			rig.Must(t, e.broker.Send(t.Context(), e.topic, envelope))
		}
		same := func(where string, got deadletter.Envelope) {
			t.Helper()
			got.Properties.Exchange = "" // the broker's to set
			want := sent[got.MessageID()]
			if stamped := got.Properties.Timestamp; want.Properties.Timestamp.IsZero() { // A broker may add one, which must then last.
				want.Properties.Timestamp = stamped
				sent[got.MessageID()] = want
			}
			if len(want.Payload) > 1000 {
				rig.Equal(t, where+": a large payload is whole", bytes.Equal(got.Payload, want.Payload), true)
			} else {
				rig.Equal(t, where, got, want)
			}
		}

		s.AwaitParked(len(sent))
		for range 4 { // enough looks for a broker that renews what it shows
			letters := rig.Letters(t, e.broker, e.dlq)
			rig.Equal(t, "letters", len(letters), len(sent))
			for _, letter := range letters {
				same("parked", letter.Message)
			}
		}
		rig.Replay(t, e.broker, e.dlq, deadletter.Exhausted, len(sent))
		record := s.AwaitHandled(len(sent))
		rig.Equal(t, "calls", len(record.Calls), 4*len(sent))
		for _, call := range record.Calls {
			same("delivered", call.Envelope)
			rig.Equal(t, "metadata entries of "+call.ID, len(call.Metadata), len(sent[call.ID].Headers))
			if call.ID == "typed" {
				rig.Equal(t, "an integer as metadata", call.Metadata["int16"], "-300")
				rig.Equal(t, "a table as metadata", call.Metadata["table"], `{"a":1,"b":{"c":"d"}}`)
			}
		}
	}},
}

var failureStaysLocal = []testCase{
	{"FailureStaysLocal/OtherGroupsSeeItOnce", func(t *testing.T, e *env) {
		failing, healthy := e.route(), e.route()
		failing.Group, healthy.Group = "billing", "shipping"
		billing := rig.Start(t, e.broker, failing, func(msg *message.Message) error {
			if msg.UUID == "m" && middleware.AttemptFrom(msg.Context()).Replays == 0 {
				return errDown
			}
			return nil
		})
		others := []*rig.Service{rig.Start(t, e.broker, healthy, rig.Succeed), rig.Start(t, e.broker, e.route(), rig.Succeed)}
		e.publish(t, "m")
		billing.AwaitParked(1)
		rig.Equal(t, "origin group", rig.OnlyLetter(t, e.broker, e.topic+".billing.dlq").Origin.Group, "billing")
		rig.Replay(t, e.broker, e.topic+".billing.dlq", deadletter.Exhausted, 1)
		rig.Equal(t, "attempts", billing.AwaitHandled(1).Attempts("m"), []int{1, 2, 3, 1})

		e.publish(t, "sentinel") // Any stray copy is ahead of it.
		for _, other := range others {
			other.Await("the sentinel", func(r rig.Record) bool { return len(r.Attempts("sentinel")) > 0 && len(r.Attempts("m")) > 0 })
			rig.Equal(t, "another group's messages", other.Stop().HandledIDs(), []string{"m", "sentinel"})
		}
	}},

	{"FailureStaysLocal/CountersDoNotLeakIntoOutputs", func(t *testing.T, e *env) {
		outputTopic := rig.Topic()
		downstream := rig.Start(t, e.broker, router.Route{Topic: outputTopic, Retry: rig.Quick}, rig.Succeed)
		s := rig.New(t, e.broker, router.Config{})
		rig.Must(t, s.Router.Pipe(e.route(), outputTopic, func(msg *message.Message) ([]*message.Message, error) {
			if !middleware.AttemptFrom(msg.Context()).IsLast() {
				return nil, errDown
			}
			rig.Equal(t, "a retry's metadata", msg.Metadata, message.Metadata{})
			return []*message.Message{msg}, nil
		}))
		rig.Must(t, s.Run())
		e.publish(t, "m")
		rig.Equal(t, "the output's attempt", downstream.AwaitHandled(1).Calls[0].Attempt, middleware.Attempt{Number: 1, Max: 3})
	}},

	{"FailureStaysLocal/SharedParkingQueue", func(t *testing.T, e *env) {
		var services []*rig.Service
		for _, group := range []string{"a", "b"} {
			route := e.route()
			route.Group, route.DeadLetterQueue, route.RetryQueue = group, e.topic+"-errors", e.topic+"-wait-"+group
			services = append(services, rig.Start(t, e.broker, route, func(msg *message.Message) error {
				if msg.UUID == group && middleware.AttemptFrom(msg.Context()).Replays == 0 {
					return errDown
				}
				return nil
			}))
		}
		e.publish(t, "a", "b")
		for _, s := range services {
			rig.Equal(t, "history", len(s.AwaitParked(1).Parked[0].History), 3)
		}
		rig.Replay(t, e.broker, e.topic+"-errors", deadletter.Exhausted, 2)
		for _, s := range services {
			rig.Equal(t, "handled", s.AwaitHandled(2).HandledIDs(), []string{"a", "b"})
		}
	}},
}
