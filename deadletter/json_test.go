package deadletter_test

import (
	"encoding/json"
	"math"
	"reflect"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// A letter is written by hand, and read by its tags. A new field must reach both.
func TestAppendJSONWritesWhatTheTagsSay(t *testing.T) {
	letters := rapid.MakeCustom[deadletter.Letter](rapid.MakeConfig{Types: map[reflect.Type]*rapid.Generator[any]{
		reflect.TypeFor[time.Time]():           rapid.Map(rapid.Int64(), func(ns int64) time.Time { return time.Unix(0, ns) }).AsAny(),
		reflect.TypeFor[string]():              rapid.OneOf(anyText, rapid.String()).AsAny(),
		reflect.TypeFor[deadletter.Envelope](): anyEnvelope.AsAny(),
		reflect.TypeFor[deadletter.Headers]():  anyHeaders(1).AsAny(),
	}})
	rapid.Check(t, func(t *rapid.T) {
		for _, letter := range []deadletter.Letter{letters.Draw(t, "letter"), {History: []deadletter.Event{{}}}} {
			want, _ := json.Marshal(letter)
			if got, err := letter.AppendJSON(nil); string(got) != string(want) {
				t.Fatalf("got %s (%v), want %s", got, err, want)
			}
		}
	})
}

func BenchmarkLetter(b *testing.B) {
	letter := goldenLetter()
	letter.History, letter.Message.Payload = letter.History[:1], make([]byte, 1024)
	letter.Message.Payload[0] = 0xff
	parked, _ := letter.Encode(math.MaxInt)
	stored, err := parked.MarshalJSON()
	rig.Must(b, err)
	var line []byte
	for _, c := range []struct {
		name string
		work func()
	}{
		{"Encode", func() { letter.Encode(math.MaxInt) }},
		{"Read", func() { deadletter.Read(parked, "orders.dlq") }},
		{"store", func() { _, _ = parked.MarshalJSON() }},
		{"load", func() { rig.Must(b, new(deadletter.Envelope).UnmarshalJSON(stored)) }},
		{"export", func() { line, _ = letter.AppendJSON(line[:0]) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				c.work()
			}
		})
	}
}
