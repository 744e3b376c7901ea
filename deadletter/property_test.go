package deadletter_test

import (
	"encoding/json"
	"maps"
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// Names and texts lean to those that the readers look for, so that forgeries get past the first check.
var (
	anyText = rapid.OneOf(
		rapid.Map(rapid.SliceOf(rapid.Byte()), func(b []byte) string { return string(b) }),
		rapid.SampledFrom([]string{
			"1", "-1", "orders", "orders.retry.10ms", "rejected", "expired", "permanent", "2027-01-02T03:04:05Z",
			"9999-12-31T23:59:59-23:00", `[{"kind":"death","at":"0000-01-01T00:00:00+23:00"}]`, `{"queue":1}`, "null",
		}),
	)
	anyName = rapid.OneOf(anyText, rapid.SampledFrom([]string{
		"x-death", "x-first-death-queue", "x-first-death-reason", "queue", "reason", "count", "time", "routing-keys", "traceparent",
		"tailrace-version", "tailrace-subscription", "tailrace-attempts", "tailrace-replays", "tailrace-reason", "tailrace-id",
		"tailrace-history", "tailrace-origin", "tailrace-retry-at", "tailrace-last-failed-at",
	}))
	anyBytes = rapid.OneOf(rapid.Just([]byte(nil)), rapid.Map(anyText, func(s string) []byte { return []byte(s) }))
	anyTime  = rapid.Map(rapid.Int64Range(-1<<50, 1<<50), func(s int64) time.Time { return time.Unix(s, 0).UTC() })
)

func anyValue(depth int) *rapid.Generator[any] {
	values := []*rapid.Generator[any]{
		anyText.AsAny(), anyText.AsAny(), anyBytes.AsAny(), anyTime.AsAny(), rapid.Just[any](nil), rapid.Bool().AsAny(),
		rapid.Int8().AsAny(), rapid.Int16().AsAny(), rapid.Int32().AsAny(), rapid.Int64().AsAny(),
		rapid.Uint8().AsAny(), rapid.Uint16().AsAny(), rapid.Uint32().AsAny(),
		rapid.Float32().AsAny(), rapid.Float64().AsAny(), rapid.Just[any](math.Inf(-1)), rapid.Make[deadletter.Decimal]().AsAny(),
	}
	if depth > 0 {
		values = append(values, rapid.SliceOfN(anyValue(depth-1), 0, 4).AsAny(), anyHeaders(depth-1).AsAny())
	}
	return rapid.OneOf(values...)
}

func anyHeaders(depth int) *rapid.Generator[deadletter.Headers] {
	value := anyValue(depth)
	header := rapid.Custom(func(t *rapid.T) deadletter.Header {
		return deadletter.Header{Name: anyName.Draw(t, "name"), Value: value.Draw(t, "value")}
	})
	return rapid.Map(rapid.SliceOfN(header, 1, 8), func(h []deadletter.Header) deadletter.Headers { return h })
}

var anyEnvelope = rapid.Custom(func(t *rapid.T) deadletter.Envelope {
	message := deadletter.Envelope{
		ID: anyText.Draw(t, "id"), Key: anyBytes.Draw(t, "key"), Payload: anyBytes.Draw(t, "payload"), Headers: anyHeaders(2).Draw(t, "headers"),
		Properties: deadletter.Properties{Type: anyText.Draw(t, "type"), Timestamp: anyTime.Draw(t, "time"), Priority: rapid.Uint8().Draw(t, "priority")},
	}
	if rapid.Bool().Draw(t, "claims to be ours") {
		message.Headers = slices.Concat(
			deadletter.Headers{{Name: "tailrace-version", Value: "1"}, {Name: "tailrace-subscription", Value: "orders"}}, message.Headers)
	}
	if rapid.Bool().Draw(t, "has deaths") {
		message.Headers = append(message.Headers, deadletter.Header{Name: "x-death", Value: rapid.SliceOfN(anyHeaders(1).AsAny(), 0, 5).Draw(t, "deaths")})
	}
	return message
})

func TestJSONIsLossless(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		message := anyEnvelope.Draw(t, "message")
		encoded, err := json.Marshal(message)
		if err != nil {
			t.Fatal(err)
		}
		var decoded deadletter.Envelope
		if err := json.Unmarshal(encoded, &decoded); err != nil || !reflect.DeepEqual(decoded, message) {
			t.Fatalf("%s came back as %#v (%v)", encoded, decoded, err)
		}
	})
}

// checkReaders holds for any message at all.
func checkReaders(message deadletter.Envelope, fail func(format string, args ...any)) {
	before := message.Clone()
	letter := deadletter.Read(message, "orders.dlq")
	if _, err := deadletter.ParseReason(string(letter.Reason)); err != nil || len(letter.ID) != 16 {
		fail("reason %q, id %q", letter.Reason, letter.ID)
	}
	if _, err := json.Marshal(letter); err != nil {
		fail("it cannot be listed: %v", err)
	}
	if slices.ContainsFunc(letter.Message.Headers, func(h deadletter.Header) bool { return deadletter.IsBookkeeping(h.Name) }) {
		fail("bookkeeping is left in %v", letter.Message.Headers)
	}
	// Read contains a reader's panic, and then gives no reason.
	if letter.Reason == deadletter.Unknown && !slices.Contains([]deadletter.Dialect{"tailrace", "rabbitmq", "unknown", acme.Dialect}, letter.Dialect) {
		fail("the reader of %s panicked", letter.Dialect)
	}
	if shown, sent := len(letter.Message.Headers)+len(letter.FailureHeaders), len(message.Headers.Without(deadletter.IsBookkeeping)); shown != sent {
		fail("%d of %d headers are shown", shown, sent)
	}
	if origin := letter.Origin; letter.Attempts < 0 || len(letter.FailureHeaders) > 0 && origin.Offset != nil && *origin.Offset < 0 {
		fail("negative numbers: %+v", letter)
	}

	// Whatever was forged, a failure raises the count by one, and that count comes back.
	resumed := deadletter.Resume(message, "orders")
	if resumed.Attempts < 0 || resumed.Replays < 0 {
		fail("negative counters: %+v", resumed)
	}
	resumed.Attempts++
	retry, counted := resumed.Encode(1000)
	if back := deadletter.Resume(retry, "orders").Attempts; !counted || back != min(resumed.Attempts, 1<<30) {
		fail("%d attempts came back as %d", resumed.Attempts, back)
	}

	want, _ := json.Marshal(before)
	if got, _ := json.Marshal(message); string(got) != string(want) {
		fail("reading changed the message")
	}
}

func TestReadersSurviveAnyHeaders(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { checkReaders(anyEnvelope.Draw(t, "message"), t.Fatalf) })
}

// TestReadersSurviveDamagedDialects stacks real letters on any message, and cuts, retypes or drops their headers.
func TestReadersSurviveDamagedDialects(t *testing.T) {
	all := samples(t)
	anySample, value := rapid.SampledFrom(slices.Sorted(maps.Keys(all))), anyValue(1)
	rapid.Check(t, func(t *rapid.T) {
		message := anyEnvelope.Draw(t, "message")
		for _, name := range rapid.SliceOfN(anySample, 1, 3).Draw(t, "dialects") {
			p := all[name].message.Properties
			message.Properties.Exchange, message.Properties.RoutingKey = p.Exchange, p.RoutingKey
			for _, header := range all[name].message.Headers {
				switch rapid.SampledFrom([]string{"keep", "cut", "retype", "drop"}).Draw(t, header.Name) {
				case "cut":
					header.Value = header.Text()[:rapid.IntRange(0, len(header.Text())).Draw(t, "length")]
				case "retype":
					header.Value = value.Draw(t, "value")
				case "drop":
					continue
				}
				message.Headers = append(message.Headers, header)
			}
		}
		checkReaders(message, t.Fatalf)
	})
}

func FuzzReaders(f *testing.F) {
	threeHops := died(golden(f), "a", "expired", death("c", "maxlen", 1), death("a", "expired", 1), death("b", "rejected", 2))
	seeds := []deadletter.Envelope{golden(f), threeHops, died(deadletter.Envelope{}, "orders", "rejected", death("orders", "rejected", 4))}
	for _, sample := range samples(f) {
		seeds = append(seeds, sample.message, died(sample.message, "errors", "expired", death("errors", "expired", 1)))
	}
	for _, seed := range seeds {
		encoded, err := json.Marshal(seed)
		rig.Must(f, err)
		f.Add(encoded)
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var message deadletter.Envelope
		if json.Unmarshal(encoded, &message) == nil {
			checkReaders(message, t.Fatalf)
		}
	})
}
