package browsertest

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage/console"
)

const token = "a-token-for-the-tests"

func openSQLite(t *testing.T) *brokers.Broker {
	t.Helper()
	broker, err := sqlite.Open(t.Context(), filepath.Join(t.TempDir(), "shop.db"))
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

// serve mounts a console under a path, as a service would, and returns its address.
func serve(t *testing.T, broker *brokers.Broker, config console.Config) (string, *httptest.Server) {
	t.Helper()
	if config.Authorize == nil {
		config.Token = token
	}
	handler, err := console.New(broker, config)
	rig.Must(t, err)
	mux := http.NewServeMux()
	mux.Handle("/ops/letters/", http.StripPrefix("/ops/letters", handler))
	server := httptest.NewServer(mux)
	t.Cleanup(func() {
		rig.Must(t, handler.Close())
		server.Close()
	})
	return server.URL + "/ops/letters/", server
}

// tab is a browser with one tab. Its test fails on a script error, a breach of the
// content security policy, a dialog that was not expected, or a request to another server.
type tab struct {
	t    *testing.T
	ctx  context.Context //nolint:containedctx // That is how chromedp names a tab.
	base string

	mu      sync.Mutex
	faults  []string
	dialogs chan string
}

func newTab(t *testing.T, base string) *tab {
	t.Helper()
	program, err := exec.LookPath(cmp.Or(os.Getenv("TAILRACE_CHROMIUM"), "chromium"))
	if err != nil {
		t.Fatalf("install Chromium, or name it or Chrome in TAILRACE_CHROMIUM: %v", err)
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU, chromedp.WSURLReadTimeout(rig.Patience),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	b := &tab{t: t, ctx: ctx, base: base, dialogs: make(chan string, 8)}
	t.Cleanup(func() {
		if t.Failed() {
			text, _ := chromedp.Run(ctx, chromedp.Evaluate[string](`location.href + "\n" + document.body.innerText`))
			t.Logf("the page was %.2500s", text)
		}
		closeTab()
		stopBrowser()
		b.mu.Lock()
		defer b.mu.Unlock()
		rig.Equal(t, "the browser's complaints", b.faults, nil)
		rig.Equal(t, "unexpected dialogs", len(b.dialogs), 0)
	})
	rig.Must(t, chromedp.Listen(ctx, b.hear))
	b.resize(1280, 800, "light")
	return b
}

func (b *tab) hear(event any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch event := event.(type) {
	case *runtime.EventExceptionThrown:
		b.faults = append(b.faults, fmt.Sprint(event.ExceptionDetails.Text, event.ExceptionDetails.Exception.Description))
	case *log.EventEntryAdded:
		if event.Entry.Source == "security" {
			b.faults = append(b.faults, event.Entry.Text)
		}
	case *network.EventRequestWillBeSent:
		if url := event.Request.URL; strings.HasPrefix(url, "http") && !strings.HasPrefix(url, "http://127.0.0.1:") {
			b.faults = append(b.faults, "a request for "+url)
		}
	case *page.EventJavascriptDialogOpening:
		b.dialogs <- event.Message
		go chromedp.Call(b.ctx, page.HandleJavaScriptDialog, page.HandleJavaScriptDialogParams{Accept: true}) //nolint:errcheck // The test then times out.
	}
}

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, rig.Patience)
	defer cancel()
	rig.Must(b.t, chromedp.Do(ctx, steps...))
}

func evaluate[T any](b *tab, format string, args ...any) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...)))
	rig.Must(b.t, err)
	return value
}

func (b *tab) resize(width, height int64, scheme string) {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(width, height))
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	rig.Must(b.t, err)
}

func (b *tab) open(page string) {
	b.t.Helper()
	b.do(chromedp.Navigate(b.base + page))
}

// until outlasts navigations, during which nothing can be evaluated.
func (b *tab) until(format string, args ...any) {
	b.t.Helper()
	condition := fmt.Sprintf(format, args...)
	rig.Poll(b.t, condition, func() bool {
		met, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`document.readyState === "complete" && Boolean(`+condition+`)`))
		return met
	})
}

// see waits until some element that a selector matches holds a text.
func (b *tab) see(selector, text string) {
	b.t.Helper()
	b.until(`[...document.querySelectorAll(%q)].some(e => e.checkVisibility() && (e.innerText ?? "").includes(%q))`, selector, text)
}

// click uses the mouse, on the first element with a text that a selector matches.
func (b *tab) click(selector, text string) {
	b.t.Helper()
	b.see(selector, text)
	at := evaluate[[2]float64](b, `(e => {
		e.scrollIntoView({block: "center"});
		const box = e.getBoundingClientRect();
		return [box.x + box.width / 2, box.y + box.height / 2];
	})([...document.querySelectorAll(%q)].find(e => (e.innerText ?? "").includes(%q)))`, selector, text)
	b.do(chromedp.MouseClickXY(at[0], at[1]))
}

func (b *tab) press(keys string) {
	b.t.Helper()
	b.do(chromedp.KeyEvent(keys))
}

// search uses the keyboard alone. KeyEvent would type the slash even though the page has taken it.
func (b *tab) search(id string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: "/", Text: "/"})
	rig.Must(b.t, err)
	b.press(id + kb.Enter)
}

// causeButton returns the selector of a button in the row of the cause with a text.
func (b *tab) causeButton(text, action string) string {
	b.t.Helper()
	b.see(".cause", text)
	b.see("#freshness", "Refresh")
	return "#" + evaluate[string](b, `[...document.querySelectorAll(".cause")].find(e => e.innerText.includes(%q)).querySelector("[value=%s]").id`, text, action)
}
