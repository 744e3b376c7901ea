package browsertest

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/demo"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console"
)

var screenshots = flag.String("screenshots", "", "a folder for pictures of every page")

//go:embed testdata/inspect.js
var inspection string

// inspect checks the page in light, in dark and at a phone's width.
func (b *tab) inspect(name string) {
	b.t.Helper()
	for _, look := range []struct {
		name, scheme string
		width        int64
	}{{"phone", "light", 375}, {"dark", "dark", 1280}, {"light", "light", 1280}} {
		b.resize(look.width, 800, look.scheme)
		rig.Equal(b.t, "the flaws of "+name+", "+look.name, evaluate[[]string](b, "%s", inspection), []string{})
		if *screenshots != "" {
			picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
			rig.Must(b.t, err)
			rig.Must(b.t, os.WriteFile(filepath.Join(*screenshots, name+"-"+look.name+".png"), picture, 0o600))
		}
	}
}

func startDemo(t *testing.T) *brokers.Broker {
	t.Helper()
	broker := openSQLite(t)
	wait, err := demo.Start(t.Context(), broker)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, wait()) })
	return broker
}

// TestTheDemo does what the demo suggests, and inspects each page on the way.
func TestTheDemo(t *testing.T) {
	t.Parallel()
	base, _ := serve(t, startDemo(t), console.Config{
		TraceURL:  "https://jaeger.example.com/trace/{trace_id}",
		Authorize: func(*http.Request) (console.User, error) { return console.User{Name: "on-call"}, nil },
	})
	b := newTab(t, base)
	b.open("audit")
	b.see("h2", "No changes yet")
	b.inspect("audit-empty")
	b.open("")
	b.until(`document.querySelector(".parked")?.innerText.match(/oldest \d+ h/)`)
	b.inspect("overview")
	b.click(".parked", "orders.billing.dlq")
	replayRefused := b.causeButton("connection refused", "replay")
	b.inspect("queue")

	b.click("#reason-permanent", "")
	b.see(".chosen", "permanent")
	b.click("#tick-1", "")
	b.see(".selection", "1 selected")
	b.inspect("queue-filtered")
	b.open("queue?queue=orders.billing.dlq&error=panic")
	b.click("#letter-0", "")
	b.see(".stack", "demo.bill")
	b.inspect("letter-panic")
	b.open("queue?queue=orders.billing.dlq&reason=exhausted&where=replays>0")
	b.click("#letter-0", "")
	b.see("#timeline", "eplayed to orders.billing")
	b.inspect("letter")

	b.open("queue?queue=orders.billing.dlq")
	b.click(replayRefused, "")
	b.see("h1", "Replay 640 letters?")
	b.click(".options summary", "")
	b.inspect("plan")
	b.click("#run", "")
	b.see("h1", "Replayed 640 letters")
	b.see("#canaries", "Passed")
	b.inspect("outcome")

	b.click("#back", "")
	b.click(b.causeButton("unknown customer", "replay"), "")
	b.click("#run", "Replay")
	b.see("#back", "")
	b.see("#job", "The canary stopped 1 cause")
	b.inspect("outcome-stopped")

	b.open("queue?queue=orders.billing.dlq&error=unmarshal")
	b.click("#letter-0", "")
	b.click("#edit", "")
	b.see("#review", "")
	evaluate[string](b, `text.value = text.value.replace(/"cents": "(\d+)"/, '"cents": $1,')`)
	b.click("#review", "")
	b.see("[role=alert]", "no longer JSON, on line 9")
	b.inspect("edit")
	evaluate[string](b, `text.value = text.value.replace(",\n}", "}")`)
	b.click("#review", "")
	b.see("h1", "Replay the edited letter?")
	b.inspect("plan-edit")
	b.click("#run", "")
	b.see("h1", "Replayed 1 letter")

	b.click("#back", "")
	b.click("#replay", "")
	b.see("#groups", "Left parked")
	b.inspect("plan-mixed")
	b.click("#cancel", "")
	b.click(b.causeButton("expired", "discard"), "")
	b.see("h1", "Discard 37 letters?")
	b.inspect("plan-discard")
	b.click("#no-copy", "")
	b.click("#run", "")
	b.see("h1", "Discarded 37 letters")

	b.open("audit")
	b.see("#changes", "without a copy")
	b.click("#changes summary", "")
	b.inspect("audit")
	b.open("queue?queue=orders.shipping.dlq&error=carrier")
	b.see("#letter-0", "")
	b.open("find?all=1&q=" + evaluate[string](b, `document.getElementById("letter-0").innerText`))
	b.see("#parked", "orders.shipping.dlq")
	b.inspect("find")
}

// stuck is a broker whose scans wait until they are released. They then fail, if it has an error.
type stuck struct {
	driver.Driver
	driver.Inspector
	release chan struct{}
	err     error
}

func (s stuck) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	select {
	case <-s.release:
	case <-ctx.Done():
	}
	if s.err != nil {
		return s.err
	}
	return s.Driver.Scan(ctx, queue, mode, visit)
}

func TestEmptyLoadingAndErrorStates(t *testing.T) {
	t.Parallel()
	inner := memory.New()
	t.Cleanup(func() { rig.Must(t, inner.Close()) })
	base, _ := serve(t, inner, console.Config{ReadOnly: true, Redaction: triage.Redaction{Fields: []string{"email"}}})
	b := newTab(t, base)
	b.open("")
	b.see("h1", "Open the start-up link")
	b.inspect("no-token")
	b.open("?token=" + token)
	b.see("h2", "No parking queues yet")
	b.inspect("overview-empty")
	rig.Must(t, inner.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	b.click(".parked", "clear") // The page has refreshed by itself.
	b.see("h2", "Nothing is parked")
	b.inspect("queue-empty")
	for name, state := range map[string][2]string{
		"bad-filter": {"queue?queue=orders.dlq&where=payload.cents+>", "the condition is invalid"},
		"gone":       {"letter?queue=orders.dlq&id=3fa85f64", "no longer parked"},
		"find-empty": {"find?q=order-1", "No letter or change has this id"},
		"healthy":    {"doctor", "No holes found"},
	} {
		b.open(state[0])
		b.see("main", state[1])
		b.inspect(name)
	}

	rig.Park(t, inner, "orders", deadletter.Envelope{ID: "order-1"})
	slow := stuck{inner.Driver(), inner.Driver().(driver.Inspector), make(chan struct{}), nil}
	b.base, _ = serve(t, brokers.New(slow), console.Config{})
	b.open("queue?queue=orders.dlq&token=" + token)
	b.see("#freshness", "Reading the queue")
	b.inspect("queue-loading")
	close(slow.release)
	b.see("#letters", "order-1") // It has filled in by itself.
	b.see("#heading", "Replay…")
	rig.Park(t, inner, "orders", deadletter.Envelope{ID: "order-2"})
	b.see("#freshness", "The queue now holds 2")
	b.click("#refresh", "")
	b.see("#letters", "order-2")

	slow.release, slow.err = make(chan struct{}), errors.New("lost the connection while reading the queue")
	base, server := serve(t, brokers.New(slow), console.Config{})
	b.base = base
	b.open("find?q=order-1&token=" + token)
	b.see("h1", "Searching")
	b.inspect("loading")
	close(slow.release)
	b.see(".notice", "Not searched in full")
	b.open("queue?queue=orders.dlq")
	b.see("main", "lost the connection")
	b.inspect("queue-failed")
	b.open("")
	b.see("h1", "Overview")
	server.Close()
	b.see("#offline", "does not answer")
	b.inspect("offline")
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	host := rabbittest.NewHost(t, rabbittest.Require(t), "rabbitmq")
	client := host.Dial(t)
	client.Queue("invoices", map[string]any{"x-dead-letter-exchange": "missing"})
	client.Queue("invoices.dlq", map[string]any{"x-message-ttl": int32(60000)})
	base, _ := serve(t, host.Open(t), console.Config{})
	b := newTab(t, base)
	b.open("doctor?token=" + token)
	b.see("#findings", "invoices")
	b.see(".fix", "Fix")
	b.inspect("doctor")
}
