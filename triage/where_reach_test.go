package triage_test

import (
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

// Naming $env has everything decoded, so each condition is compared with itself done the slow way.
func TestDecodingOnlyWhatAConditionNamesChangesNothing(t *testing.T) {
	payloads := []string{
		`{"a":{"b":1,"c":[1,{"d":"x"}]},"s":"é","big":9007199254740993}`, `{"a":{"b":0},"a":{"b":1}}`, ` {"\u0061":{"b":1.0e0},"s":"\u00e9"} `,
		"\uFEFF" + `{"a":null,"s":"\ud800"}`, "{\"s\":\"\xff\"}", `{"a":{"b":1}} x`, `{"a":{"b":1}`, `{"a":{"b":01}}`, `{"a":true,"s":"b"}`, `[{"a":1}]`, `7`, `"a"`, `null`, ``,
		`{"a":{"b":1},"deep":` + strings.Repeat("[", 20_000) + strings.Repeat("]", 20_000) + `}`, `{"a":{"b":1},"long":"` + strings.Repeat("x", 20_000) + `"}`,
	}
	for _, condition := range []string{
		`payload.a.b == 1`, `payload["a"]?.b == nil`, `payload?.a == nil`, `payload.a == true`, `payload.a.b == 1 && len(payload.a) == 2`, `payload.a.c[1].d == "x"`,
		`payload.s == "é"`, `payload.s == "\uFFFD"`, `payload.big == 9007199254740993`, `payload.a.b == 1 && "s" in payload`, `payload[0].a == 1`,
		`any(payload.a.c, # == payload.a.b)`, `let p = payload.a; p.b == 1`, `payload[headers.name].b == 1`, `payload.s == "b" && headers.table.n == 2 && len(headers) == 2`,
	} {
		quick, err := triage.Filter{Where: condition}.Matcher()
		rig.Must(t, err)
		slow, err := triage.Filter{Where: "(" + condition + ") && $env != nil"}.Matcher()
		rig.Must(t, err)
		matches := 0
		for _, payload := range payloads {
			letter := &deadletter.Letter{Message: deadletter.Envelope{
				Payload: []byte(payload), Headers: deadletter.Headers{{Name: "name", Value: "a"}, {Name: "table", Value: deadletter.Headers{{Name: "n", Value: int32(2)}}}},
			}}
			if rig.Equal(t, condition+" on "+payload[:min(len(payload), 60)], quick(letter), slow(letter)); quick(letter) {
				matches++
			}
		}
		rig.Equal(t, condition+" tells payloads apart", matches > 0 && matches < len(payloads), true)
	}
}
