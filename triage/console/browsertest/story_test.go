package browsertest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage/console"
)

func traceOf(n int) string { return fmt.Sprintf("4bf92f3577b34da6%016x", n) }

// failOrders has a real route park n orders in an outage, and one more for good. The outage is then over.
func failOrders(t *testing.T, broker *brokers.Broker, n int) *rig.Service {
	t.Helper()
	var healed atomic.Bool
	route := router.Route{Topic: "orders", Retry: rig.Quick, Guard: router.OutageGuard{Disabled: true}}
	service := rig.Start(t, broker, route, func(msg *message.Message) error {
		switch {
		case msg.UUID == "stranger":
			return middleware.Permanent(errors.New("unknown customer"))
		case healed.Load():
			return nil
		default:
			return fmt.Errorf("charge %s: the bank is unavailable", msg.UUID)
		}
	})
	var messages []*message.Message
	for i, id := range append(rig.IDs("order", n), "stranger") {
		messages = append(messages, message.NewMessage(id, fmt.Appendf(nil, `{"cents":%d}`, 100+i)))
		messages[i].Metadata.Set("traceparent", "00-"+traceOf(i)+"-00f067aa0ba902b7-01")
	}
	rig.Must(t, broker.Publish("orders", messages...))
	service.AwaitParked(n + 1)
	healed.Store(true)
	return service
}

func TestFromATraceToAHandledMessage(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) *brokers.Broker{
		"SQLite": openSQLite,
		"RabbitMQ": func(t *testing.T) *brokers.Broker {
			return rabbittest.NewHost(t, rabbittest.Require(t), "rabbitmq").Open(t)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const orders = 120 // enough for a canary
			broker := open(t)
			service := failOrders(t, broker, orders)
			base, _ := serve(t, broker, console.Config{TraceURL: "https://jaeger.example.com/trace/{trace_id}"})
			b := newTab(t, base)
			b.open("?token=" + token)
			b.see(".parked", "121 parked")
			b.until(`location.search === ""`)

			b.search(traceOf(42))
			b.see("h1", "order-000042")
			rig.Equal(t, "the trace's link", evaluate[string](b, `document.getElementById("open-trace").href`), "https://jaeger.example.com/trace/"+traceOf(42))
			rig.Equal(t, "the timeline", evaluate[[]string](b, `[...document.querySelectorAll("#timeline p:not(.at)")].map(p => p.textContent.trim().replace(/waited \d.*/, "waited"))`), []string{
				"attempt 1 failed (transient)", "charge order-000042: the bank is unavailable", "waited",
				"attempt 2 failed (transient) · the same error", "waited", "attempt 3 failed (transient) · the same error", "parked as exhausted",
			})
			b.see("#payload", `"cents": 142`)

			b.click("#same-cause", "")
			b.click(b.causeButton("the bank is unavailable", "replay"), "")
			b.see("#canary-note", "Canary first")
			rig.Equal(t, "handled before the confirmation", len(service.Record().Handled), 0)
			b.click("#run", "Replay 120 letters")
			b.see("h1", "Replayed 120 letters")
			b.see("#canaries", "Passed")
			rig.Equal(t, "handled", service.AwaitHandled(orders).HandledIDs(), rig.IDs("order", orders))

			b.click("#back", "")
			b.see("#freshness", "1 letter, read")
			b.search(traceOf(42))
			b.see("#changes", "replayed 120, left 0")
		})
	}
}

func TestWatchAndStopAReplay(t *testing.T) {
	t.Parallel()
	const orders = 400
	broker := openSQLite(t)
	service := failOrders(t, broker, orders)
	base, _ := serve(t, broker, console.Config{})
	b := newTab(t, base)
	b.open("queue?queue=orders.dlq&token=" + token)
	b.click("#replay", "")
	b.click(".options summary", "")
	b.click("[name=rate]", "")
	b.press("2")
	b.until(`run.disabled`)
	b.press(kb.Enter)
	b.see(".options summary", "2 a second")
	b.click("#run", "")
	b.see("#canaries", "handled")
	sent := evaluate[int](b, `document.querySelector("progress").value`)
	b.until(`document.querySelector("progress").value > %d`, sent)
	b.inspect("running")
	b.click("#cancel", "Stop")
	b.see(".notice", "Stopped")

	sent = evaluate[int](b, `document.querySelector("progress").value`)
	rig.Equal(t, "handled", len(service.AwaitHandled(sent).Handled), sent)
	rig.Equal(t, "parked", len(rig.Letters(t, broker, "orders.dlq")), orders+1-sent)
}

func TestDiscardASelectionByKeyboard(t *testing.T) {
	t.Parallel()
	broker := openSQLite(t)
	failOrders(t, broker, 4)
	base, _ := serve(t, broker, console.Config{})
	b, downloads := newTab(t, base), t.TempDir()
	_, err := chromedp.CallBrowser(b.ctx, browser.SetDownloadBehavior, browser.SetDownloadBehaviorParams{Behavior: "allow", DownloadPath: downloads})
	rig.Must(t, err)
	tabTo := func(id string) {
		t.Helper()
		for presses := 0; evaluate[string](b, `document.activeElement.id`) != id; presses++ {
			if b.press(kb.Tab); presses > 40 {
				t.Fatalf("Tab does not reach #%s", id)
			}
		}
	}
	b.open("?token=" + token)
	b.see(".parked", "5 parked")
	b.press("j")
	evaluate[bool](b, `document.getElementById("overview").old = true`)
	b.until(`!document.getElementById("overview").old && document.activeElement.matches(".parked")`) // A refresh keeps the focus.
	b.press(kb.Enter)
	b.see("#freshness", "5 letters, read")
	b.press("jxjjx")
	b.see(".selection", "2 selected")
	ticked := evaluate[[]string](b, `[...document.querySelectorAll("tr:has(td :checked) a")].map(a => a.innerText)`)
	tabTo("discard-ticked")
	b.press(kb.Enter)
	b.see("h1", "Discard 2 letters?")
	b.until(`run.disabled`)
	tabTo("save")
	b.press(kb.Enter)
	b.until(`!run.disabled`)
	var saved []byte
	rig.Poll(t, "the download", func() bool {
		files, _ := filepath.Glob(filepath.Join(downloads, "orders.dlq-*.jsonl"))
		if len(files) == 1 {
			saved, _ = os.ReadFile(files[0])
		}
		return strings.Count(string(saved), "\n") == 2
	})
	tabTo("run")
	b.press(kb.Enter)
	b.see("h1", "Discarded 2 letters")

	left := rig.Letters(t, broker, "orders.dlq")
	rig.Equal(t, "parked", len(left), 3)
	for _, id := range ticked {
		rig.Equal(t, id+" is in the copy", strings.Contains(string(saved), id), true)
		rig.Equal(t, id+" is parked", strings.Contains(fmt.Sprint(left), id), false)
	}
}

func TestMarkupStaysText(t *testing.T) {
	t.Parallel()
	const markup = `"'></textarea></title><script>alert(1)</script><img class=planted src=x onerror=alert(2)><b hx-get=doctor hx-trigger=load>&`
	broker := openSQLite(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: markup}))
	letter := deadletter.Letter{
		Reason: deadletter.Permanent, Attempts: 1, BusinessID: markup, LastFailedAt: time.Now(), Origin: deadletter.Origin{Queue: markup, Host: markup},
		Error:   deadletter.Error{Message: markup, Type: markup, Stack: markup},
		History: []deadletter.Event{{Kind: deadletter.EventAttempt, Attempt: 1, Error: markup}},
		Message: deadletter.Envelope{ID: markup, Key: []byte(markup), Payload: []byte(markup), Headers: deadletter.Headers{{Name: markup, Value: markup}}},
	}
	parked, _ := letter.Encode(1 << 20)
	rig.Park(t, broker, markup, parked)
	base, _ := serve(t, broker, console.Config{})
	b := newTab(t, base)
	isText := func(where ...string) {
		t.Helper()
		for _, selector := range where {
			b.see(selector, markup)
		}
		rig.Equal(t, "planted elements", evaluate[int](b, `document.querySelectorAll(".planted, body script, b[hx-get]").length`), 0)
	}
	b.open("?token=" + token)
	b.click("[name=paused]", "Pause")
	rig.Equal(t, "the question", rig.Receive(t, "a dialog", b.dialogs), "Pause "+markup+" in every replica?")
	b.see(".tag", "Paused")
	isText("h3", ".parked")
	b.inspect("markup-overview")
	b.click(".parked", "")
	isText("h1", "td.error")
	b.inspect("markup-queue")
	b.click("#letter-0", "")
	isText(".error-text", ".stack", "#timeline", "#payload", "#headers dt", "#headers dd", "aside")
	b.inspect("markup-letter")
	b.click("#edit", "")
	b.until(`text.value === %q`, markup)
	isText(".error-text")
	b.click("#review", "")
	isText("#groups", ".code")
	b.click("#run", "")
	b.see("h1", "Replayed 1 letter")
	b.search(markup)
	b.click("#changes summary", "")
	isText("#changes b", "#changes .code")
}
