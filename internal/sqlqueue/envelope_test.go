package sqlqueue

import (
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace-go/tailrace/deadletter"
)

func TestUsualEnvelopesAreReadAsJSONWould(t *testing.T) {
	texts := rapid.OneOf(rapid.SampledFrom([]string{"", "a", `"`, `\`, `\"`, `"},{"`, "<\n>"}), rapid.String())
	rapid.Check(t, func(t *rapid.T) {
		var d decoder
		for range 5 {
			sent := deadletter.Envelope{ID: texts.Draw(t, "id")}
			if rapid.Bool().Draw(t, "keyed") {
				sent.Key = []byte(texts.Draw(t, "key"))
			}
			for range rapid.IntRange(0, 3).Draw(t, "headers") {
				sent.Headers = append(sent.Headers, deadletter.Header{Name: "h" + texts.Draw(t, "name"), Value: texts.Draw(t, "value")})
			}
			whole, _ := sent.MarshalJSON()
			if got, isUsual := d.readUsual(whole); !isUsual || !reflect.DeepEqual(got, sent) {
				t.Fatalf("%s was read as %#v (usual: %t)", whole, got, isUsual)
			}

			at := rapid.IntRange(0, len(whole)-1).Draw(t, "at")
			damage := rapid.SampledFrom([]string{"", `"`, `\`, `,`, `}`, `]`, " ", "\x00", "\xff", `\ud800`}).Draw(t, "damage")
			damaged := slices.Concat(whole[:at], []byte(damage), whole[rapid.IntRange(at, len(whole)).Draw(t, "end"):])
			var want deadletter.Envelope
			if got, isUsual := d.readUsual(damaged); isUsual && (want.UnmarshalJSON(damaged) != nil || !reflect.DeepEqual(got, want)) {
				t.Fatalf("%s was read as %#v, want %#v", damaged, got, want)
			}
		}
	})
}
