package console_test

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/everybroker"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console"
)

var orders = router.Route{Topic: "orders", Retry: rig.Quick}

func TestReplayTakesWhatWasPlanned(t *testing.T) {
	broker := ordersInMemory(t, 8)
	service := rig.Start(t, broker, orders, rig.Succeed)
	v := visit(t, broker, console.Config{})
	v.letters()
	id, plan := v.plan("replay")
	plan.says("Replay 6 letters?", "6 exhausted To be sent to orders", "2 permanent Left parked")
	rig.Equal(t, "parked after the plan", parked(t, broker), 8)

	rig.Park(t, broker, "orders", order(8))
	v.run(id).says("Replayed 6 letters")
	v.run(id).says("Replayed 6 letters") // a second click
	v.letters().says("3 letters, read", "order-8")
	rig.Equal(t, "handled", service.AwaitHandled(6).HandledIDs(), []string{"order-0", "order-1", "order-2", "order-4", "order-5", "order-6"})
	v.open("find?q=order-2").says("What operators did", "replayed 6, left 2")
	v.open("letter?queue=orders.dlq&id=order-2").is(http.StatusNotFound).says("no longer parked")
}

func TestOnEveryBroker(t *testing.T) {
	everybroker.Run(t, func(t *testing.T, url string) {
		broker := rig.Open(t, url)
		parkOrders(t, broker, 8)
		service := rig.Start(t, broker, orders, rig.Succeed)
		v := visit(t, broker, console.Config{})
		rig.Poll(t, "the overview", func() bool { return strings.Contains(v.get("").text(), "8 parked oldest") })
		v.letters().says("8 letters, read")
		v.open("find?q=order-3").says("unknown customer 3")
		id, _ := v.plan("replay")
		v.run(id).says("Replayed 6 letters")
		service.AwaitHandled(6)
		id, _ = v.plan("discard", "id", "order-3")
		v.post("copy", "id", id).is(http.StatusOK)
		v.run(id).says("Discarded 1 letter")
		v.letters().says("1 letter, read", "order-7")
		v.open("audit").says("replayed 6, left 2", "removed 1 of 1")
		v.open("doctor").is(http.StatusOK)
	})
}

func TestBadPlans(t *testing.T) {
	broker := ordersInMemory(t, 4)
	v := visit(t, broker, console.Config{})
	for cause, form := range map[string][]string{
		"no letter is selected": {"action", "discard", "ticked", "1"}, "not an action": {"action", "purge"}, "above 0": {"action", "replay", "rate", "NaN"},
		"on, off or empty": {"action", "replay", "canary", "yes"}, "needs one letter": {"action", "edit", "payload", "{}"},
		"maximum backlog": {"action", "replay", "backlog", "0"},
	} {
		v.post("plan", append(form, "queue", "orders.dlq")...).is(http.StatusBadRequest).says(cause)
	}
	v.post("plan", "payload", strings.Repeat("x", 5<<20)).is(http.StatusRequestEntityTooLarge)
	v.post("run", "id", "unknown").is(http.StatusNotFound).says("expired")

	id, _ := v.plan("replay")
	v.post("cancel", "id", id).is(http.StatusSeeOther)
	v.run(id).says("The plan was dropped")
	rig.Equal(t, "parked", parked(t, broker), 4)
}

func TestAPlanWarnsOfItsTarget(t *testing.T) {
	v := visit(t, ordersInMemory(t, 4), console.Config{})
	_, plan := v.plan("replay", "to", "<i>typo")
	plan.says("there is no queue").lacks("<i>typo")
}

func TestAReplayStopsAtTheMaximumBacklog(t *testing.T) {
	broker := ordersInMemory(t, 8)
	v := visit(t, broker, console.Config{})
	id, _ := v.plan("replay", "backlog", "2")
	v.post("run", "id", id)
	rig.Poll(t, "the replay to wait", func() bool {
		page := v.get("job?id=" + id).text()
		return strings.Contains(page, "room in orders, which holds 2") || strings.Contains(page, "did not fall")
	})
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Ready: 2, Parked: 6})
}

func TestOptionsLiftObstacles(t *testing.T) {
	broker := ordersInMemory(t, 0)
	rig.Park(t, broker, "orders", order(0, func(l *deadletter.Letter) { l.Replays = 3 }), order(1, func(l *deadletter.Letter) { l.Origin.Queue = "payroll" }))
	v := visit(t, broker, console.Config{})
	_, plan := v.plan("replay")
	plan.says("Nothing to replay", "three replays", "they came from payroll").lacks(`id="run"`)
	_, plan = v.plan("replay", "force", "on", "trust", "on")
	plan.says("Replay 2 letters?", "payroll unverified origin")
	id, _ := v.plan("replay", "force", "on", "to", "orders")
	v.run(id).says("2 exhausted Sent to orders")
}

func TestCloseStopsAReplayInOrder(t *testing.T) {
	broker := ordersInMemory(t, 400)
	service := rig.Start(t, broker, orders, rig.Succeed)
	v := visit(t, broker, console.Config{})
	id, _ := v.plan("replay", "rate", "1", "canary", "off")
	v.post("run", "id", id)
	service.AwaitHandled(1)
	v.get("audit").is(http.StatusOK)
	v.open("").says("A replay of orders.dlq is running")
	rig.Must(t, v.handler.(*console.Console).Close())

	changes, err := triage.Audit(t.Context(), broker, triage.AuditOptions{})
	rig.Must(t, err)
	rig.Equal(t, "outcome", changes[0].Outcome, fmt.Sprintf("interrupted: replayed %d, left %d", changes[0].Count, 400-changes[0].Count))
	rig.Equal(t, "handled and parked", len(service.AwaitHandled(changes[0].Count).Handled)+parked(t, broker), 400)
}

func TestDiscardNeedsACopyOrAWaiver(t *testing.T) {
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)
	broker := ordersInMemory(t, 8)
	v := visit(t, broker, console.Config{})
	id, plan := v.plan("discard", "reason", "permanent")
	plan.says("Discard 2 letters?", "Download 2 letters")
	v.post("run", "id", id).is(http.StatusConflict).says("Save a copy first")

	rig.Park(t, broker, "orders", order(11))
	copied := v.post("copy", "id", id).is(http.StatusOK).lacks("order-11")
	rig.Equal(t, "parked after the copy", parked(t, broker), 9)
	v.run(id).says("Discarded 2 letters")
	rig.Equal(t, "parked", parked(t, broker), 7)
	_, err := triage.Import(t.Context(), broker, "orders.dlq", bytes.NewReader(copied.Body.Bytes()), triage.Operator{})
	rig.Must(t, err)
	v.letters("reason", "permanent").says("order-3 ", "order-7 ", "order-11 ")

	id, _ = v.plan("discard", "id", "order-0")
	v.run(id, "no-copy", "on").says("Discarded 1 letter")
	v.open("audit").says("removed 1 of 1 · without a copy", "removed 2 of 2 · saved to a download")
	left, err := os.ReadDir(scratch)
	rig.Must(t, err)
	rig.Equal(t, "temporary files", len(left), 0)
}

func TestExportFollowsTheFilter(t *testing.T) {
	v := visit(t, ordersInMemory(t, 8), console.Config{})
	file := v.get(v.letters("reason", "permanent").first(`id="export" href="([^"]*)`)).is(http.StatusOK)
	rig.Equal(t, "lines", strings.Count(file.Body.String(), "\n"), 2)
	rig.Equal(t, "a download", strings.HasPrefix(file.Header().Get("Content-Disposition"), "attachment; filename=orders.dlq-"), true)
}

func (v *visitor) editText(id string) string {
	v.tb.Helper()
	text := v.open("edit?queue=orders.dlq&id=" + id).is(http.StatusOK).first(`(?s)<textarea[^>]*>\n(.*)</textarea>`)
	return strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\n", "\r\n") // as a browser sends it
}

func TestAnEditChangesOnlyWhatWasEdited(t *testing.T) {
	broker := ordersInMemory(t, 0)
	service := rig.Start(t, broker, orders, rig.Succeed)
	v := visit(t, broker, console.Config{})
	for i, payload := range []string{
		`{"a":"old","n":1.50,"s":"<\u00e9>"}`, "{\n\t\"a\": \"old\"\n}\n", "{\r\n\"a\": \"old\"}", "\uFEFF" + `{"a":"old"}`, "\nan old line\n",
	} {
		rig.Park(t, broker, "orders", order(i, func(l *deadletter.Letter) { l.Message.Payload = []byte(payload) }))
		letter := fmt.Sprint("order-", i)
		id, _ := v.plan("edit", "id", letter, "payload", strings.Replace(v.editText(letter), "old", "new", 1))
		v.run(id).says("Replayed 1 letter")
		call := service.AwaitHandled(i + 1).Calls[i]
		rig.Equal(t, "payload", string(call.Envelope.Payload), strings.Replace(payload, "old", "new", 1))
		rig.Equal(t, "a header", call.Metadata["region"] != "", true)
	}
	v.open("audit").says("The payload before the edit", "an old line")

	rig.Park(t, broker, "orders", order(8), order(9, func(l *deadletter.Letter) { l.Message.Payload = []byte{0xff} }))
	v.editText("order-8")
	v.post("plan", "queue", "orders.dlq", "action", "edit", "id", "order-8", "payload", "{\n\"mine\"").is(http.StatusUnprocessableEntity).says("no longer JSON, on line 2", `"mine"`)
	v.open("edit?queue=orders.dlq&id=order-9").is(http.StatusBadRequest).says("binary")
}

func TestPause(t *testing.T) {
	v := visit(t, ordersInMemory(t, 0), console.Config{})
	v.post("pause", "subscription", "orders", "paused", "true").is(http.StatusSeeOther)
	v.open("").says("Paused Resume")
	v.post("pause", "subscription", "orders", "paused", "false").is(http.StatusSeeOther)
	v.open("").lacks("Paused")
	v.post("pause", "subscription", "orders.dlq", "paused", "true").is(http.StatusNotFound)
	v.open("audit").says("pause orders", "resume orders")
}

func TestRedactionHolds(t *testing.T) {
	const card, key, email = "4111111111111111", "sesame-open", "someone@example.com"
	broker := ordersInMemory(t, 0)
	for n := range 3 {
		rig.Park(t, broker, "orders", order(n, func(l *deadletter.Letter) {
			l.Message.Payload = []byte(`{"card":{"number":"` + card + `"},"email":"` + email + `","cents":0}`)
			l.Message.Headers = append(l.Message.Headers, deadletter.Header{Name: "Authorization", Value: "Bearer " + key})
			l.BusinessID, l.Error.Message, l.Error.Stack = email, "card "+card+" was declined for "+key, "charge("+card+")"
		}))
	}
	service := rig.Start(t, broker, orders, func(*message.Message) error { return middleware.Permanent(errors.New("declined again")) })
	v := visit(t, broker, console.Config{Redaction: triage.Redaction{Headers: []string{"authorization"}, Fields: []string{"card.number", "email"}}})
	lookEverywhere := func() {
		t.Helper()
		for _, page := range append(everyPage, "edit?queue=orders.dlq&id=order-1", "letter?queue=orders.dlq&id=0000000000000002", "find?all=1&q=order-1", "find?all=1&q=order-0") {
			v.open(page).is(http.StatusOK).lacks(card, key, email)
		}
	}
	lookEverywhere()
	v.open("letter?queue=orders.dlq&id=order-1").says("card [redacted] was declined", `"email": "[redacted]"`, "Authorization [redacted]")

	// A right guess gets the same answer as a wrong one.
	for _, guess := range [][]string{
		{"where", `payload.card.number startsWith "4"`}, {"where", `body contains "4111"`}, {"where", `headers.Authorization contains "sesame"`},
		{"where", `business_id contains "@"`}, {"error", "4111"},
	} {
		v.letters(guess...).says("No letter matches")
		rig.Equal(t, "the export's size", v.get("export?queue=orders.dlq&"+query(guess...)).Body.Len(), 0)
		for _, action := range []string{"replay", "discard"} {
			_, plan := v.plan(action, guess...)
			plan.says("Nothing to " + action)
		}
	}
	rig.Equal(t, "matches of an open field", v.letters("where", "payload.cents == 0").first(`id="matches">([^<]*)`), "3")

	cause := v.open("letter?queue=orders.dlq&id=order-1").first(`href="queue\?cause=(\w+)`)
	hashed := triage.CauseOf(&rig.Letters(t, broker, "orders.dlq")[0]) // Guesses could be tried against this.
	v.letters("cause", cause).says("Letters 3").lacks(hashed)
	_, plan := v.plan("replay", "cause", cause, "canary", "on")
	plan.says("Replay 3 letters?")
	v.letters("cause", hashed).says("No letter matches")

	id, plan := v.plan("discard", "id", "order-0")
	plan.lacks(`id="save"`)
	v.post("copy", "id", id).is(http.StatusForbidden).lacks(card)
	v.run(id, "no-copy", "on").says("Discarded 1 letter")
	v.open("find?q=" + email).says("No letter or change")

	text := v.editText("order-1")
	moved := strings.Replace(text, `"cents": 0`, `"cents": "[redacted 1]"`, 1)
	v.post("plan", "queue", "orders.dlq", "action", "edit", "id", "order-1", "payload", moved).is(http.StatusUnprocessableEntity).says("was moved").lacks(card)
	// The card is replaced, so only the letter's history still has the old one.
	id, plan = v.plan("edit", "id", "order-1", "payload", strings.Replace(text, "[redacted 1]", "5500", 1))
	plan.lacks(card, key, email)
	v.run(id).lacks(card, key, email)
	sent := service.AwaitParked(1).Calls[0]
	rig.Equal(t, "payload", string(sent.Envelope.Payload), `{"card":{"number":"5500"},"email":"`+email+`","cents":0}`)
	rig.Equal(t, "header", sent.Metadata["Authorization"], "Bearer "+key)
	v.post("refresh", "queue", "orders.dlq")
	lookEverywhere()
	v.open("audit").says("The payload before the edit", `"number": "[redacted]"`)
}

func TestRedactionFindsAValueThatIsEscapedOrCut(t *testing.T) {
	const secret = `sesame<&>"é\` + "\a" + `-and-so-on-for-quite-a-while`
	broker := ordersInMemory(t, 0)
	for n, failure := range []string{"refused " + secret, fmt.Sprintf("refused %q", secret), strings.Repeat("x ", 85) + secret} {
		rig.Park(t, broker, "orders", order(n, func(l *deadletter.Letter) {
			l.Message.Headers, l.Error.Message = deadletter.Headers{{Name: "key", Value: secret}}, failure
			l.Message.Properties.CorrelationID = secret
		}))
	}
	v := visit(t, broker, console.Config{Redaction: triage.Redaction{Headers: []string{"key"}}})
	for _, page := range append(everyPage, "letter?queue=orders.dlq&id=order-0", "letter?queue=orders.dlq&id=order-2") {
		v.open(page).is(http.StatusOK).lacks("sesame")
	}
	v.open("find?" + query("q", secret)).says("No letter or change")
}
