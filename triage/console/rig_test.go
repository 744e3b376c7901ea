package console_test

import (
	"context"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage/console"
)

var morning = time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC)

// order returns the nth letter of "orders", parked n seconds into the morning. Every fourth is permanent.
func order(n int, changes ...func(*deadletter.Letter)) deadletter.Envelope {
	at := morning.Add(time.Duration(n) * time.Second)
	letter := deadletter.Letter{
		ID: fmt.Sprintf("%016x", n), Reason: deadletter.Exhausted, Attempts: 5, FirstFailedAt: at, LastFailedAt: at,
		Origin: deadletter.Origin{Queue: "orders", Topic: "orders", Handler: "orders", Host: "billing-1"},
		Error:  deadletter.Error{Message: fmt.Sprintf("charge order %d: dial tcp 10.0.0.7:443: connection refused", n), Class: deadletter.ClassTransient, Type: "*net.OpError"},
		Message: deadletter.Envelope{
			ID:      fmt.Sprint("order-", n),
			Payload: fmt.Appendf(nil, `{"number":%d,"customer":{"id":%d,"email":"c%[2]d@example.com"},"lines":[{"sku":"A-1","count":2},{"sku":"B-7","count":1}],"cents":%d}`, n, n%1000, n%9000),
			Headers: deadletter.Headers{{Name: "traceparent", Value: fmt.Sprintf("00-%032x-00f067aa0ba902b7-01", n+1)}, {Name: "region", Value: []string{"eu", "us"}[n%2]}},
		},
	}
	if n%4 == 3 {
		letter.Reason, letter.Attempts, letter.Error = deadletter.Permanent, 1, deadletter.Error{Message: fmt.Sprint("unknown customer ", n), Class: deadletter.ClassPermanent}
	}
	for _, change := range changes {
		change(&letter)
	}
	for attempt := int(letter.Attempts); attempt > 0; attempt-- {
		letter.History = append(letter.History, deadletter.Event{Kind: deadletter.EventAttempt, At: at, Attempt: attempt, Class: letter.Error.Class, Error: letter.Error.Message})
	}
	message, _ := letter.Encode(1 << 20)
	return message
}

func parkOrders(tb testing.TB, broker *brokers.Broker, n int) {
	tb.Helper()
	rig.Must(tb, broker.Declare(tb.Context(), brokers.Subscription{Topic: "orders"}))
	const batch = 2000
	for from := 0; from < n; from += batch {
		var messages []deadletter.Envelope
		for i := from; i < min(from+batch, n); i++ {
			messages = append(messages, order(i))
		}
		rig.Park(tb, broker, "orders", messages...)
	}
}

func ordersInMemory(t *testing.T, n int) *brokers.Broker {
	t.Helper()
	broker := memory.New()
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	parkOrders(t, broker, n)
	return broker
}

// observed counts a real broker's scans, and can hold them after their first page.
type observed struct {
	driver.Driver
	driver.Inspector
	scans, open atomic.Int32
	hold        chan struct{}
}

func observe(broker *brokers.Broker) *observed {
	return &observed{Driver: broker.Driver(), Inspector: broker.Driver().(driver.Inspector)}
}

func (o *observed) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	o.scans.Add(1)
	o.open.Add(1)
	defer o.open.Add(-1)
	return o.Driver.Scan(ctx, queue, mode, func(page []deadletter.Envelope) ([]int, error) {
		remove, err := visit(page)
		if o.hold != nil {
			select {
			case <-o.hold:
			case <-ctx.Done():
			}
		}
		return remove, err
	})
}

// visitor makes requests as a browser on the console's own pages would.
type visitor struct {
	tb      testing.TB
	handler http.Handler
	header  http.Header
}

func visit(tb testing.TB, broker *brokers.Broker, config console.Config) *visitor {
	tb.Helper()
	if config.Token == "" && config.Authorize == nil {
		config.Authorize = console.Anyone
	}
	handler, err := console.New(broker, config)
	rig.Must(tb, err)
	tb.Cleanup(func() { rig.Must(tb, handler.Close()) })
	return &visitor{tb, handler, http.Header{}}
}

func (v *visitor) with(name, value string) *visitor {
	other := &visitor{v.tb, v.handler, v.header.Clone()}
	other.header.Set(name, value)
	return other
}

type response struct {
	*httptest.ResponseRecorder
	tb testing.TB
}

func (v *visitor) send(method, page string, body io.Reader) response {
	request := httptest.NewRequestWithContext(v.tb.Context(), method, "http://localhost/"+page, body)
	request.Header = v.header.Clone()
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if host := v.header.Get("Host"); host != "" {
		request.Host = host
	}
	r := response{httptest.NewRecorder(), v.tb}
	v.handler.ServeHTTP(r, request)
	return r
}

func (v *visitor) get(page string) response { return v.send(http.MethodGet, page, nil) }

func (v *visitor) post(page string, form ...string) response {
	return v.send(http.MethodPost, page, strings.NewReader(query(form...)))
}

func query(pairs ...string) string {
	values := url.Values{}
	for i := 0; i+1 < len(pairs); i += 2 {
		values.Add(pairs[i], pairs[i+1])
	}
	return values.Encode()
}

var stillWorking = regexp.MustCompile(`id="(loading|results|job)"[^>]* hx-get`)

// open follows redirects, and reloads a page until it no longer asks for that.
func (v *visitor) open(page string) (r response) {
	v.tb.Helper()
	rig.Poll(v.tb, page+" to settle", func() bool {
		if r = v.get(page); r.Code == http.StatusSeeOther {
			page = r.Header().Get("Location")
			return false
		}
		return !stillWorking.Match(r.Body.Bytes())
	})
	return r
}

func (v *visitor) letters(filter ...string) response {
	v.tb.Helper()
	return v.open("queue?queue=orders.dlq&" + query(filter...))
}

// plan returns the id and the page of a new job on orders.dlq.
func (v *visitor) plan(action string, form ...string) (string, response) {
	v.tb.Helper()
	page := v.post("plan", append([]string{"queue", "orders.dlq", "action", action}, form...)...).is(http.StatusSeeOther).Header().Get("Location")
	return strings.TrimPrefix(page, "job?id="), v.open(page)
}

func (v *visitor) run(id string, form ...string) response {
	v.tb.Helper()
	v.post("run", append([]string{"id", id}, form...)...).is(http.StatusSeeOther)
	return v.open("job?id=" + id)
}

var markup = regexp.MustCompile(`<[^>]*>`)

func (r response) text() string {
	return strings.Join(strings.Fields(html.UnescapeString(markup.ReplaceAllString(r.Body.String(), " "))), " ")
}

func (r response) is(status int) response {
	r.tb.Helper()
	if r.Code != status {
		r.tb.Fatalf("got status %d, want %d: %.1000s", r.Code, status, r.text())
	}
	return r
}

func (r response) says(parts ...string) response {
	r.tb.Helper()
	for _, part := range parts {
		if !strings.Contains(r.text(), part) {
			r.tb.Errorf("the page lacks %q: %.1500s", part, r.text())
		}
	}
	return r
}

// lacks looks at the markup too.
func (r response) lacks(parts ...string) response {
	r.tb.Helper()
	for _, part := range parts {
		if at := strings.Index(r.Body.String(), part); at >= 0 {
			r.tb.Errorf("the page has %q: %.200s", part, r.Body.String()[max(0, at-100):])
		}
	}
	return r
}

// first returns the first group of a pattern's match in the markup.
func (r response) first(pattern string) string {
	r.tb.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(r.Body.String())
	if match == nil {
		r.tb.Fatalf("the page has no %s: %.1500s", pattern, r.text())
	}
	return html.UnescapeString(match[1])
}

func parked(t *testing.T, broker *brokers.Broker) int {
	t.Helper()
	return len(rig.Letters(t, broker, "orders.dlq"))
}

func (o *observed) broker() *brokers.Broker { return brokers.New(o) }

func openSQLite(tb testing.TB) *brokers.Broker {
	tb.Helper()
	broker, err := sqlite.Open(tb.Context(), filepath.Join(tb.TempDir(), "shop.db"))
	rig.Must(tb, err)
	tb.Cleanup(func() { rig.Must(tb, broker.Close()) })
	return broker
}
