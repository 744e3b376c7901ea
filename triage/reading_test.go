package triage_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func failedWith(text string) *deadletter.Letter {
	return &deadletter.Letter{Reason: deadletter.Exhausted, Origin: deadletter.Origin{Queue: "orders"}, Error: deadletter.Error{Message: text}}
}

func add(diagnosis *triage.Diagnosis, letter *deadletter.Letter) {
	diagnosis.Add(triage.CauseOf(letter), letter)
}

func TestErrorsFold(t *testing.T) {
	for pattern, texts := range map[string][]string{
		"dial tcp *: connection refused": {"dial tcp 10.0.0.7:5432: connection refused", "dial tcp [::1]:80: connection refused", "dial tcp db.internal:5432: connection refused"},
		"order * not found.":             {"order 17 not found.", "order -3 not found.", "order 3fa85f64-5717-4562-b3fc-2c963f66afa6 not found.", `order "a \" b" not found.`},
		"can't mail *":                   {"can't mail sales@example.org", "can't mail 'root'"},
		"read *: timeout after *":        {"read 1.2.3.4:5->6.7.8.9:10: timeout after 1.5s", "read 1.2.3.4:6->6.7.8.9:10: timeout after 300ms"},
		"missing [*] at *":               {"missing [1, 2, 3] at 2026-01-02T03:04:05Z", "missing [9] at 03:04"},
		"GET /orders/*/items":            {"GET /orders/12/items", "GET /orders/ab3/items"},
	} {
		diagnosis := triage.Diagnosis{Queue: "orders.dlq"}
		for _, text := range texts {
			add(&diagnosis, failedWith(text))
		}
		causes := diagnosis.Causes()
		rig.Equal(t, pattern, []any{len(causes), causes[0].Pattern, causes[0].ID}, []any{1, pattern, triage.CauseOf(failedWith(texts[0]))})
	}
	if triage.CauseOf(failedWith("bank is down")) == triage.CauseOf(failedWith("mail is down")) {
		t.Error("different errors share a cause")
	}
}

func TestCausesAreBoundedAndStillCountEverything(t *testing.T) {
	diagnosis, total := triage.Diagnosis{}, 0
	for i := range 12_000 {
		add(&diagnosis, failedWith(strings.Map(func(r rune) rune { return r - '0' + 'a' }, fmt.Sprint(i))))
	}
	causes := diagnosis.Causes()
	for _, cause := range causes {
		total += cause.Count
	}
	rig.Equal(t, "causes, letters and the rest", []int{len(causes), total, causes[0].Count}, []int{10_001, 12_000, 2000})
}

func TestWhere(t *testing.T) {
	letter := &deadletter.Letter{Attempts: 5, Message: deadletter.Envelope{
		Payload: []byte("\uFEFF" + `{"id":9007199254740993,"total":1.5,"items":[{"sku":"a"}]}`),
		Headers: deadletter.Headers{{Name: "x-n", Value: int8(7)}, {Name: "raw", Value: []byte("eu")}},
	}}
	for condition, want := range map[string]bool{
		`payload.id == 9007199254740993`: true, `payload.id == 9007199254740992`: false, `payload.total > 1 && attempts == 5`: true,
		`any(payload.items, .sku == "a")`: true, `headers["x-n"] == 7 && headers.raw == "eu"`: true, `body contains "sku"`: true,
		`payload.missing.deeper > 1`: false, `payload.missing == nil`: true, `payload.total`: false,
	} {
		matches, err := triage.Filter{Where: condition}.Matcher()
		rig.Must(t, err)
		rig.Equal(t, condition, matches(letter), want)
	}
}

func TestALetterWithoutATimeMatchesNoPeriod(t *testing.T) {
	for _, filter := range []triage.Filter{{Since: time.Unix(1, 0)}, {Before: time.Now()}} {
		matches, err := filter.Matcher()
		rig.Must(t, err)
		rig.Equal(t, "matches", matches(&deadletter.Letter{}), false)
	}
}

func TestRedaction(t *testing.T) {
	redaction := triage.Redaction{Headers: []string{"authorization"}, Fields: []string{"card.number", "SSN"}}
	for payload, want := range map[string]string{
		`{"card": {"number": 41114111, "exp": 1}, "number": 2}`: `{"card": {"number": "[redacted]", "exp": 1}, "number": 2}`,
		`[{"a":{"ssn":{"x":"41114111"}}},{"\u0073sn":null}]`:    `[{"a":{"ssn":"[redacted]"}},{"\u0073sn":"[redacted]"}]`,
		`{"body":"{\"ssn\":\"41114111\"}"}`:                     `{"body":"{\"ssn\":\"[redacted]\"}"}`,
		`{"ssn":"41114111",`:                                    `[redacted]`,
		"\x00\x0141114111":                                      `[redacted]`,
	} {
		letter := failedWith("refused tok-123 for " + payload)
		letter.History = []deadletter.Event{{Error: letter.Error.Message}}
		letter.Message = deadletter.Envelope{Payload: []byte(payload), Headers: deadletter.Headers{{Name: "Authorization", Value: "Bearer tok-123"}}}
		before := fmt.Sprintf("%v", *letter)
		hidden := redaction.Apply(letter)
		rig.Equal(t, "payload", string(hidden.Message.Payload), want)
		if all := fmt.Sprintf("%v", hidden); strings.Contains(all, "41114111") || strings.Contains(all, "tok-123") {
			t.Errorf("a secret shows in %s", all)
		}
		rig.Equal(t, "the original", fmt.Sprintf("%v", *letter), before)
	}
}

func TestRedactionHidesAQuotedValue(t *testing.T) {
	const secret = `p<ss\w"rd`
	letter := failedWith(fmt.Sprintf("refused %q", secret))
	letter.Message.Headers = deadletter.Headers{{Name: "pw", Value: secret}}
	rig.Equal(t, "error", triage.Redaction{Headers: []string{"pw"}}.Apply(letter).Error.Message, `refused "[redacted]"`)
}

func TestRedactionOfOurOwnHeaders(t *testing.T) {
	letter := failedWith("secret")
	letter.History = []deadletter.Event{{Error: "secret"}}
	if all := fmt.Sprint(triage.Redaction{Headers: []string{"Tailrace-Error"}}.Apply(letter)); strings.Contains(all, "secret") {
		t.Errorf("the error shows in %s", all)
	}
}

func TestACommandDoesNotVouchForAGuessInAHeader(t *testing.T) {
	for origin, want := range map[string]string{"orders": "--to orders", "payments": "tailrace show orders.dlq"} {
		diagnosis := triage.Diagnosis{Queue: "orders.dlq"}
		add(&diagnosis, &deadletter.Letter{ID: "a", Reason: deadletter.Exhausted, Origin: deadletter.Origin{Queue: origin, Inferred: true}})
		if command := diagnosis.Causes()[0].Command; !strings.Contains(command, want) {
			t.Errorf("got %s, want %s", command, want)
		}
	}
}
