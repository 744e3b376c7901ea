package console_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage/console"
)

func TestFiltersAndPaging(t *testing.T) {
	v := visit(t, ordersInMemory(t, 120), console.Config{})
	all := v.letters().says("120 letters, read", "90 charge order *: dial tcp *: connection refused exhausted replay once the dependency is back", "1–50 of 120")
	rig.Equal(t, "the first row", all.first(`id="letter-0"[^>]*>([^<]*)`), "order-119")
	cause := strings.TrimPrefix(all.first(`id="cause-1" href="([^&]*)`), "queue?cause=")
	for want, filter := range map[string][]string{
		"30": {"reason", "PERMANENT"}, "120": {"reason", "permanent", "reason", "exhausted", "origin", "orders", "error", " "},
		"90": {"error", "Connection Refused"}, "2": {"id", "order-3", "id", "0000000000000004"}, "1": {"trace", "00000000000000000000000000000008"},
		"60": {"since", "2026-03-01T09:01:00Z"}, "15": {"cause", cause, "before", "2026-03-01 09:01"}, "7": {"limit", "7"},
		"5": {"where", `payload.cents < 10 && headers.region == "eu"`},
	} {
		rig.Equal(t, query(filter...), v.letters(filter...).first(`id="matches">([^<]*)`), want)
	}
	v.letters("origin", "payments").says("No letter matches")

	next := v.open(strings.TrimSuffix(v.letters("reason", "exhausted").first(`rel="next" href="([^"]*)`), "#letters"))
	next.says("51–90 of 90", "order-0 ").lacks("unknown customer")
	v.letters("page", "99").says("101–120 of 120")
	v.letters("page", "-1").says("1–50 of 120")
	rig.Equal(t, "a bar's letters", v.open(all.first(`<a href="([^"]*)" tabindex="-1"`)).first(`id="matches">([^<]*)`), "2")

	for cause, filter := range map[string][]string{
		"is not a reason": {"reason", "bad"}, "is not a time": {"since", "yesterday"}, "whole number": {"limit", "0"}, "condition is invalid": {"where", "payload >"},
	} {
		v.letters(filter...).is(http.StatusBadRequest).says(cause)
		v.post("plan", append(filter, "queue", "orders.dlq", "action", "discard")...).is(http.StatusBadRequest).says(cause)
	}
}

func TestClicksDoNotRescan(t *testing.T) {
	inner := ordersInMemory(t, 120)
	broker := observe(inner)
	v := visit(t, broker.broker(), console.Config{})
	freshness := v.letters().first(`id="freshness"[^>]* hx-get="([^"]*)`)
	v.letters("page", "2")
	v.letters("where", "payload.cents > 5")
	v.open("letter?queue=orders.dlq&id=0000000000000005").says("Journey")
	v.open("edit?queue=orders.dlq&id=0000000000000005").says("Edit and replay")
	rig.Poll(t, "the oldest letter", func() bool { return strings.Contains(v.get("").text(), "parked oldest") })

	rig.Park(t, inner, "orders", order(120))
	rig.Poll(t, "the new depth", func() bool { return strings.Contains(v.get(freshness).text(), "The queue now holds 121") })
	v.letters().says("120 letters, read")
	rig.Equal(t, "scans, and those still open", [2]int32{broker.scans.Load(), broker.open.Load()}, [2]int32{1, 0})

	v.post("refresh", "queue", "orders.dlq")
	v.letters().says("121 letters, read")
}

func TestAnOpenTabHoldsNoLetter(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.Open(t)
		parkOrders(t, broker, 120)
		visit(t, broker, console.Config{}).letters().says("120 letters, read")
		host.Dial(t).AwaitDepth("orders.dlq", 120) // Ready ones only.
		rig.Replay(t, host.Open(t), "orders.dlq", deadletter.Permanent, 30)
	})
}

func TestTheConsolesOwnScanDoesNotMakeAQueueLookEmptier(t *testing.T) {
	host := rabbittest.NewHost(t, rabbittest.Require(t), "rabbitmq")
	inner := host.Open(t)
	parkOrders(t, inner, 10)
	broker := observe(inner)
	broker.hold = make(chan struct{})
	v := visit(t, broker.broker(), console.Config{})
	v.open("").says("10 parked")
	host.Dial(t).AwaitDepth("orders.dlq", 0) // The scan for the oldest letter has them all.
	rig.Publish(t, inner, "orders", "new")
	var page response
	rig.Poll(t, "newer figures", func() bool {
		page = v.get("")
		return strings.Contains(page.text(), "1 ready")
	})
	page.says("10 parked")
}

func TestThePageFillsInAsTheScanGoes(t *testing.T) {
	inner := openSQLite(t)
	parkOrders(t, inner, 2500)
	broker := observe(inner)
	broker.hold = make(chan struct{})
	v := visit(t, broker.broker(), console.Config{})
	var early response
	rig.Poll(t, "the first letters", func() bool {
		early = v.get("queue?queue=orders.dlq")
		return strings.Contains(early.text(), "connection refused")
	})
	early.says("Reading the queue:", "of 2,500 so far", "Causes")
	rig.Equal(t, "it asks again", stillWorking.Match(early.Body.Bytes()), true)
	close(broker.hold)
	v.letters().says("2,500 letters, read", "1,875 charge order")
}

func TestAQueueThatDoesNotFitSaysSo(t *testing.T) {
	v := visit(t, ordersInMemory(t, 2000), console.Config{MaxSnapshotBytes: 1 << 20})
	v.letters().says("This is not the whole queue", "fit in the 1 MiB")
	v.open("find?q=order-1999").says("unknown customer 1999")
	_, plan := v.plan("replay")
	plan.says("Replay 1,500 letters?")
}

func TestOnlyThreeSnapshotsAreKept(t *testing.T) {
	inner := ordersInMemory(t, 0)
	for _, queue := range []string{"a", "b", "c", "d"} {
		rig.Park(t, inner, queue, order(1))
	}
	broker := observe(inner)
	v := visit(t, broker.broker(), console.Config{})
	for _, queue := range []string{"a", "b", "c", "a", "d", "a", "c", "b"} {
		v.open("queue?queue=" + queue + ".dlq").says("order-1")
	}
	rig.Equal(t, "scans", broker.scans.Load(), 5)
}

func TestOverviewDoesNotKeepAPageWaiting(t *testing.T) {
	broker := observe(ordersInMemory(t, 10))
	broker.hold = make(chan struct{})
	v := visit(t, broker.broker(), console.Config{})
	v.open("").says("10 parked finding the oldest")
	rig.Poll(t, "the overview's scan", func() bool { return broker.open.Load() == 1 })
	rig.Poll(t, "the page's scan to replace it", func() bool { return strings.Contains(v.get("queue?queue=orders.dlq").text(), "order-9") })
	rig.Equal(t, "scans at once", broker.open.Load(), 1)
}

func TestOddLetters(t *testing.T) {
	broker := ordersInMemory(t, 0)
	payloads := map[string][]byte{
		"The payload is null": nil, "The payload is empty": {}, "00000000 ff 00 41": {0xff, 0, 'A'}, `a\u202eb\x1b`: []byte("a\u202eb\x1b"),
		"JSON · 18 KiB": []byte(strings.Repeat("[", 9000) + strings.Repeat("]", 9000)), "Only its start": []byte(strings.Repeat("é", 100_000)),
		`"id": 12345678901234567890`: []byte("\uFEFF" + `{"id":12345678901234567890}`),
	}
	for want, payload := range payloads {
		rig.Park(t, broker, "orders", deadletter.Envelope{ID: want, Payload: payload})
	}
	for i, year := range []int{1, 1970, 9999} {
		rig.Park(t, broker, "orders", order(i, func(l *deadletter.Letter) { l.LastFailedAt = time.Date(year, 6, 1, 0, 0, 0, 0, time.UTC) }))
	}
	v := visit(t, broker, console.Config{})
	v.letters().is(http.StatusOK).says("10 letters, read", "without a time", "(inferred)")
	for want := range payloads {
		page := v.open("letter?queue=orders.dlq&"+query("id", want)).is(http.StatusOK).says(want, "Attempts unknown")
		rig.Equal(t, "the page is small", page.Body.Len() < 200<<10, true)
	}
}

func TestTraceLink(t *testing.T) {
	v := visit(t, ordersInMemory(t, 2), console.Config{TraceURL: "https://tempo.example.com/explore?id={trace_id}&org=1"})
	link := v.open("find?q=00-00000000000000000000000000000002-00f067aa0ba902b7-01").says("order-1").first(`id="open-trace" href="([^"]*)`)
	rig.Equal(t, "link", link, "https://tempo.example.com/explore?id=00000000000000000000000000000002&org=1")
}

func TestABrokerThatIsGone(t *testing.T) {
	broker := openSQLite(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	rig.Must(t, broker.Close())
	v := visit(t, broker, console.Config{})
	for _, page := range []string{"", "queue?queue=orders.dlq", "audit", "find?q=1"} {
		v.open(page).says("closed").lacks("Nothing is parked", "No parking queues", "No changes")
	}
}
