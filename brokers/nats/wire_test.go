package nats

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"pgregory.net/rapid"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestVersion1OfTheHeaders(t *testing.T) {
	t.Parallel()
	message := deadletter.Envelope{
		ID: "m", Key: []byte("two\nlines"), Properties: deadletter.Properties{ContentType: "text/plain"},
		Headers: deadletter.Headers{
			{Name: "zone", Value: "eu"}, {Name: "count", Value: int32(7)}, {Name: "Nats-Msg-Id", Value: "42"},
			{Name: "odd: name", Value: " padded "}, {Name: "null"},
		},
	}
	sample, err := os.ReadFile("testdata/headers_v1.json")
	rig.Must(t, err)
	var golden nats.Header
	rig.Must(t, json.Unmarshal(sample, &golden))
	d := newDraft()
	rig.Must(t, d.write(&message))
	rig.Equal(t, "written", d.Header, golden)
	rig.Equal(t, "read", toEnvelope(golden, nil), message)
}

// TestAnyEnvelopeIsWrittenAsLinesAndReadBack has its counterpart on a server in TestOddHeadersSurviveRetryParkingAndReplay.
func TestAnyEnvelopeIsWrittenAsLinesAndReadBack(t *testing.T) {
	t.Parallel()
	text := rapid.OneOf(rapid.StringN(0, 4, -1), rapid.SampledFrom([]string{
		"", "a", "b", " a", "a\r\nNats-Rollup: all", "\xff", "Nats-Msg-Id", "Nats~Msg-Id", headerUUID,
	}))
	value := rapid.OneOf(text.AsAny(), rapid.Int32().AsAny(), rapid.Just[any](nil), rapid.Map(text, func(s string) any { return []byte(s) }))
	bytes := rapid.OneOf(rapid.Just[[]byte](nil), rapid.Map(text, func(s string) []byte { return []byte(s) }))
	rapid.Check(t, func(r *rapid.T) {
		message := deadletter.Envelope{ID: text.Draw(r, "id"), Key: bytes.Draw(r, "key"), Payload: bytes.Draw(r, "payload")}
		for range rapid.IntRange(0, 6).Draw(r, "headers") {
			message.Headers = append(message.Headers, deadletter.Header{Name: text.Draw(r, "name"), Value: value.Draw(r, "value")})
		}
		if rapid.Bool().Draw(r, "is a letter") {
			message.Headers = append(message.Headers, deadletter.Header{Name: "tailrace-error", Value: value.Draw(r, "error")})
		}
		d := newDraft()
		rig.Must(t, d.write(&message))
		for name, values := range d.Header {
			if strings.HasPrefix(name, "Nats-") || strings.ContainsAny(name, ": \r\n") || slices.ContainsFunc(values, func(v string) bool { return !isLine(v) }) {
				r.Fatalf("it wrote %q: %q", name, values)
			}
		}
		if size, most := blockOverhead+d.size, mostHeaderBytes(&message); size > most {
			r.Fatalf("%d bytes are past the bound of %d", size, most)
		}
		want, _ := json.Marshal(message)
		if got, _ := json.Marshal(toEnvelope(maps.Clone(d.Header), message.Payload)); string(got) != string(want) {
			r.Fatalf("got %s, want %s", got, want)
		}
	})
}

func TestDamagedHeadersLoseNothingElse(t *testing.T) {
	t.Parallel()
	for _, damaged := range []string{
		"", "{", `{"v":2}`, `{"v":1,"order":[0,0]}`, `{"v":1,"order":[1,2]}`, `{"v":1,"order":[-1,0]}`, `{"v":1,"order":[0]}`, `{"v":1,"message":7}`,
	} {
		got := toEnvelope(nats.Header{headerRest: {damaged}, "a": {"1"}, "b": {"2"}}, []byte("x"))
		rig.Equal(t, damaged, got.Headers.Without(deadletter.IsBookkeeping), deadletter.Headers{{Name: "a", Value: "1"}, {Name: "b", Value: "2"}})
	}
}

func TestVersion1OfTheNames(t *testing.T) {
	t.Parallel()
	rig.Equal(t, "names", []string{
		token("orders.eu"), token("a b/c~d+é*"), token(strings.Repeat("/", 220))[200:], retryStream("orders.eu"), journalStream,
		topicSubject("orders.*"), topicSubject("a..b"), topicSubject("$JS.API.INFO"),
		dueSubject("a.b"), waitSubject("a.b", "*"), parkedSubject("a.b"), journalSubject("a.b"), holdSubject("a.b"), censusSubject("a.b"),
	}, []string{
		"orders~eu", "a%20b%2Fc%7Ed%2Bé%2A", "F%2F%2%%8827a08bed9ebda8472ae32b659b6ae4", "orders~eu+retry", "tailrace+journal",
		"orders.*", "_tailrace.topic.a~~b", "_tailrace.topic.$JS~API~INFO",
		"_tailrace.due.a~b", "_tailrace.wait.a~b.*", "_tailrace.parked.a~b", "_tailrace.journal.a~b", "_tailrace.hold.a~b", "_tailrace.census.a~b",
	})
}
