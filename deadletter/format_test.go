package deadletter_test

import (
	"encoding/json"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func second(n int) time.Time { return time.Date(2027, 1, 2, 3, 4, n, 0, time.UTC) }

func goldenLetter() deadletter.Letter {
	return deadletter.Letter{
		ID: "0123456789abcdef", MessageID: "order-3", Reason: deadletter.Exhausted, Attempts: 2, Replays: 1,
		Dialect: deadletter.DialectTailrace, TraceID: "4bf92f3577b34da6a3ce929d0e0e4736",
		Origin: deadletter.Origin{
			Queue: "orders.billing", Broker: "amqp://mq:5672/", Topic: "orders", Group: "billing",
			Exchange: "orders", RoutingKeys: []string{"eu"}, Handler: "charge", Host: "pod-1",
		},
		Error:         deadletter.Error{Message: "the bank is down", Class: "transient", Rule: "default", Type: "*net.OpError", Stack: "main.charge()"},
		FirstFailedAt: second(5), LastFailedAt: second(9),
		History: []deadletter.Event{
			{Kind: "attempt", At: second(9), Attempt: 2, Class: "transient", Error: "the bank is down"},
			{Kind: "attempt", At: second(7), Attempt: 1, Class: "transient", Error: "timeout", RetryAt: second(8)},
			{Kind: "replay", At: second(6), Queue: "orders.billing"},
			{Kind: "death", At: second(5), Queue: "orders.billing", Reason: "expired", Count: 1},
		},
		Message: deadletter.Envelope{
			ID: "order-3", Key: []byte("customer-42"), Payload: []byte{0xff, 0},
			Headers: deadletter.Headers{
				{Name: "retries", Value: int32(7)},
				{Name: "traceparent", Value: "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"},
			},
			Properties: deadletter.Properties{ContentType: "application/cbor", Timestamp: second(0), DeliveryMode: 2},
		},
	}
}

// testdata/headers_v1.json is a letter in format version 1. It must never change.
func golden(tb testing.TB) (stored deadletter.Envelope) {
	tb.Helper()
	encoded, err := os.ReadFile("testdata/headers_v1.json")
	rig.Must(tb, err)
	rig.Must(tb, json.Unmarshal(encoded, &stored))
	return stored
}

func TestVersion1(t *testing.T) {
	letter := goldenLetter()
	rig.Equal(t, "read", deadletter.Read(golden(t), "anywhere"), letter)
	written, _ := letter.Encode(math.MaxInt)
	rig.Equal(t, "written", written, golden(t))
}

func TestEncodeShedsDetailToFit(t *testing.T) {
	letter := goldenLetter()
	letter.Error.Message, letter.Error.Stack = strings.Repeat("e", 200_000), strings.Repeat("s", 200_000)
	for range 1000 {
		letter.History = append(letter.History, deadletter.Event{Kind: "attempt", Error: letter.Error.Message})
	}
	for _, room := range []int{-1, 0, 30, 70, 150, 400, 1000, 3000, 9000, 1 << 20} {
		written, counted := letter.Encode(room)
		used := 0
		for _, header := range written.Headers[2:] {
			used += len(header.Name) + len(header.Text()) + 6
		}
		if used > max(0, min(room, 16<<10)) {
			t.Errorf("with room for %d, it used %d", room, used)
		}
		read := deadletter.Read(written, "anywhere")
		rig.Equal(t, "message", read.Message, letter.Message)
		rig.Equal(t, "counted", counted, room >= 150)
		rig.Equal(t, "the count is there", read.Attempts == 2 && read.Origin.Queue != "", counted)
		rig.Equal(t, "the reason is there", read.Reason == deadletter.Exhausted, room >= 70)
	}
}

func TestResume(t *testing.T) {
	waiting := goldenLetter()
	waiting.Reason, waiting.RetryAt = "", second(20)
	retry, _ := waiting.Encode(math.MaxInt)

	here := deadletter.Resume(retry, "orders.billing")
	rig.Equal(t, "attempts and due time", [2]any{here.Attempts, here.RetryAt}, [2]any{deadletter.Count(2), second(20)})

	rig.Equal(t, "in another subscription", deadletter.Resume(retry, "invoices"), deadletter.Letter{
		MessageID: "order-3", TraceID: waiting.TraceID, Origin: deadletter.Origin{Queue: "invoices"}, Message: waiting.Message,
	})

	shovelled := deadletter.Resume(golden(t), "orders.billing")
	rig.Equal(t, "attempts and replays of a letter that was moved back", [2]int{int(shovelled.Attempts), shovelled.Replays}, [2]int{0, 2})
}

func TestUnknownsInJSON(t *testing.T) {
	letter := deadletter.Read(deadletter.Envelope{}, "errors")
	letter.ID = "0"
	encoded, err := json.Marshal(letter)
	rig.Must(t, err)
	rig.Equal(t, "JSON", string(encoded), `{"id":"0","message_id":"","reason":"unknown","attempts":null,"replays":0,`+
		`"dialect":"unknown","trace_id":"","origin":{"queue":""},"error":{"message":""},"message":{"payload":null}}`)
}

func TestParseReason(t *testing.T) {
	reason, err := deadletter.ParseReason("Delivery_Limit")
	rig.Must(t, err)
	rig.Equal(t, "reason", reason, deadletter.DeliveryLimit)
	_, err = deadletter.ParseReason("broken")
	rig.ErrorHas(t, err, `"broken"`, "exhausted")
}
