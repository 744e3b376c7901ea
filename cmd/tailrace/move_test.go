package main

import (
	"errors"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/everybroker"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func routeOn(topic string) router.Route { return router.Route{Topic: topic, Retry: rig.Quick} }

var richMessage = deadletter.Envelope{
	ID: "rich", Key: []byte{0xfe, 'k'}, Payload: []byte{0, 0xff, '\r', '\n', 'x'},
	Headers: deadletter.Headers{
		{Name: "Nats-Msg-Id", Value: "same"}, {Name: "array", Value: []any{int8(-1), "x", nil}}, {Name: "bytes", Value: []byte{0xc3, 0}},
		{Name: "decimal", Value: deadletter.Decimal{Scale: 2, Value: 199}}, {Name: "empty", Value: ""}, {Name: "float", Value: float32(0.1)},
		{Name: "int", Value: int64(1<<62 + 1)}, {Name: "null", Value: nil}, {Name: "odd: name", Value: " two\r\nlines "},
		{Name: "table", Value: deadletter.Headers{{Name: "yes", Value: true}}}, {Name: "time", Value: time.Unix(1700000000, 0).UTC()},
		{Name: "traceparent", Value: "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"},
	},
	Properties: deadletter.Properties{
		ContentType: "application/x-rich", CorrelationID: "c", ReplyTo: "r", MessageID: "m", Type: "t", AppID: "a",
		Timestamp: time.Unix(1600000000, 0).UTC(), Priority: 3, DeliveryMode: 2, RoutingKey: "eu.paid",
	},
}

// testRoundTrip moves letters from RabbitMQ to a broker and back: one of ours, and one for each of RabbitMQ's own reasons.
func testRoundTrip(t *testing.T, url string) {
	home := rabbittest.NewHost(t, rabbittest.Require(t), "rabbitmq")
	rabbit := home.Open(t)
	broken := rig.Start(t, rabbit, routeOn("trip"), rig.Fail(errors.New("down")))
	rig.Must(t, rabbit.Send(t.Context(), "trip", richMessage))
	broken.AwaitParked(1)
	first := broken.Stop().Calls[0].Envelope
	home.Dial(t).DeadLetterEachWay("trip.dlq")
	byID := func(broker *brokers.Broker) map[string]deadletter.Letter {
		letters := map[string]deadletter.Letter{}
		for _, letter := range rig.Letters(t, broker, "trip.dlq") {
			letters[letter.ID] = letter
		}
		return letters
	}
	before := byID(rabbit)
	rig.Equal(t, "letters", len(before), 5)

	succeed(t, home.URL, "move", "trip.dlq", "--to-broker", url, "--yes")
	rig.Equal(t, "letters at home", len(byID(rabbit)), 0)
	rig.Equal(t, "letters abroad", byID(rig.Open(t, url)), before)
	succeed(t, url, "move", "trip.dlq", "--to-broker", home.URL, "--yes")
	rig.Equal(t, "letters back home", byID(rabbit), before)

	fixed := rig.Start(t, rabbit, routeOn("trip"), rig.Succeed)
	succeed(t, home.URL, "replay", "trip.dlq", "rich", "--yes")
	arrived := fixed.AwaitHandled(1).Calls[0].Envelope
	rig.Equal(t, "the message", arrived, first)
	rig.Equal(t, "headers, key and payload", []any{arrived.Headers, arrived.Key, arrived.Payload}, []any{richMessage.Headers, richMessage.Key, richMessage.Payload})
}

// testBacklogMove moves a subscription's work from a broker to SQLite and back.
func testBacklogMove(t *testing.T, url string) {
	broker, elsewhere := rig.Open(t, url), everybroker.SQLite(t)
	route := router.Route{Topic: "work", Group: "billing", Retry: rig.Quick}
	first := rig.Start(t, broker, route, func(msg *message.Message) error {
		if msg.UUID == "soon" {
			return middleware.RetryAfter(errors.New("busy"), 15*time.Second)
		}
		return middleware.RetryAfter(errors.New("busy"), time.Hour)
	})
	rig.Publish(t, broker, "work", "late", "soon")
	var due time.Time
	for _, letter := range first.AwaitRetried(2).Retried {
		if letter.MessageID == "soon" {
			due = letter.RetryAt
		}
	}
	first.Stop()
	ready := rig.IDs("ready", 1500)
	rig.Publish(t, broker, "work", ready...)

	for _, way := range [][2]string{{url, elsewhere}, {elsewhere, url}} {
		output := succeed(t, way[0], "move", "--backlog", "work", "--group", "billing", "--to-broker", way[1], "--yes")
		want := `moved 1500 ready and 2 waiting`
		if time.Now().After(due) { // One that falls due while it is being moved can be in both places.
			want = `moved 150[0-2] ready and [12] waiting`
		}
		if !regexp.MustCompile(want).MatchString(output) {
			t.Fatalf("move printed:\n%s", output)
		}
	}
	record := rig.Start(t, broker, route, rig.Succeed).Await("every message", func(r rig.Record) bool {
		return len(r.Handled) > len(ready) && len(slices.Compact(r.HandledIDs())) > len(ready)
	})
	handled := record.HandledIDs()
	rig.Equal(t, "handled", [2][]string{handled[:len(ready)], slices.Compact(handled[len(ready):])}, [2][]string{ready, {"soon"}})
	for _, call := range record.Calls {
		if call.ID == "soon" && (call.Attempt.Number != 2 || call.At.Before(due)) {
			t.Errorf("the retry that was due at %v ran at %v as attempt %d", due, call.At, call.Attempt.Number)
		}
	}
}
