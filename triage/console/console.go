// Package console is a web page for the work of package triage: it shows parking
// queues, their causes and their letters, and replays, edits, discards and exports
// them. It needs nothing but the broker, and asks nothing of any other server.
//
// A [Console] is an [http.Handler]. Its links are relative, so it can be mounted
// under any path that ends in a slash, with or without [http.StripPrefix].
package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

// Config configures a Console. It needs either Authorize or Token.
type Config struct {
	// Authorize says who sent a request. An error refuses it, and its text is not shown.
	// Pass [Anyone] if whatever is in front of the console has already decided.
	Authorize func(*http.Request) (User, error)
	// Token admits whoever opens a link with ?token=Token, or sends it as a bearer
	// token. It needs at least 16 characters, and should be random.
	Token string
	// Hosts are the names, without ports, by which browsers reach the console. Requests
	// for any other are refused, apart from localhost and the loopback addresses.
	Hosts []string
	// ReadOnly lets nobody change anything.
	ReadOnly bool

	// Queues are the parking queues to show. The default is all that the broker lists.
	Queues []string
	// Redaction hides values in every page and download, and from filters and search.
	Redaction triage.Redaction
	// TraceURL links to a trace, with {trace_id} for its id, as in https://jaeger.example.com/trace/{trace_id}.
	TraceURL string
	// NoAudit makes changes without recording them, for a broker user who may not write the trail.
	NoAudit bool
	// MaxSnapshotBytes bounds the memory for one queue's letters. Those of the three
	// queues that were opened last are kept. The default is 256 MiB.
	MaxSnapshotBytes int
}

const (
	shortestToken = 16
	traceIDMark   = "{trace_id}"
)

func (c *Config) validate() error {
	switch {
	case c.Authorize == nil && c.Token == "":
		return errors.New("neither Authorize nor Token is set; pass console.Anyone as Authorize if your own login protects the console")
	case c.Authorize != nil && c.Token != "":
		return errors.New("Authorize and Token are both set; choose one")
	case c.Token != "" && len(c.Token) < shortestToken:
		return fmt.Errorf("Token has %d characters; it needs at least %d", len(c.Token), shortestToken)
	case c.MaxSnapshotBytes < 0:
		return fmt.Errorf("MaxSnapshotBytes is %d; it must not be negative", c.MaxSnapshotBytes)
	}
	for _, host := range c.Hosts {
		if host == "" || strings.ContainsAny(host, "/* ") || hostname(host) != strings.ToLower(host) && strings.Count(host, ":") == 1 {
			return fmt.Errorf("the host %q is not a plain name, such as ops.example.com", host)
		}
	}
	if c.TraceURL == "" {
		return nil
	}
	link, err := url.Parse(strings.ReplaceAll(c.TraceURL, traceIDMark, "0"))
	if err != nil || link.Scheme != "http" && link.Scheme != "https" || link.Host == "" || !strings.Contains(c.TraceURL, traceIDMark) {
		return errors.New("the trace URL must start with http:// or https://, and hold " + traceIDMark)
	}
	return nil
}

// Console serves the pages. It keeps snapshots and running replays in memory, so
// behind a load balancer each browser must stay with one replica.
type Console struct {
	broker  *brokers.Broker
	config  Config
	origins http.CrossOriginProtection
	work    *background
	desks   desks
	jobs    jobs
	// watchers and searching bound the scans that pages start unasked, and those of all queues.
	watchers, searching *semaphore.Weighted

	listing  memo[[]triage.ParkingQueue]
	readings memo[triage.Reading]
	letters  memo[*deadletter.Letter]
	searches memo[findPage]
	changes  memo[[]triage.Change]
	findings memo[[]triage.Finding]
}

// New returns a console for a broker, which stays the caller's to close. It reads nothing until a page is opened.
func New(broker *brokers.Broker, config Config) (*Console, error) {
	if broker == nil {
		return nil, errors.New("console: the broker is nil")
	}
	if err := config.validate(); err != nil {
		return nil, fmt.Errorf("console: %w", err)
	}
	const brief, while, quick, slow = 2 * time.Second, 10 * time.Second, 30 * time.Second, 30 * time.Minute
	c := &Console{broker: broker, config: config, work: newBackground(), watchers: semaphore.NewWeighted(watching), searching: semaphore.NewWeighted(1)}
	c.listing.init(c.work, brief, quick)
	c.readings.init(c.work, brief, slow)
	c.letters.init(c.work, keepIdle, slow)
	c.searches.init(c.work, while, slow)
	c.changes.init(c.work, while, slow)
	// These hold whole letters, and each costs a scan that only a waiting page has use for.
	c.letters.most, c.letters.neglect = 2*pageSize, quick
	c.searches.most, c.searches.neglect = 8, quick
	c.findings.init(c.work, while, quick)
	return c, nil
}

// Close stops running scans and replays, and waits until they have left the queues in order.
func (c *Console) Close() error {
	c.work.stop()
	c.desks.dropAll()
	return nil
}

// route is what serves one method of one page.
type route struct {
	serve   func(*Console, *request) error
	changes bool
}

var routes = map[string]route{
	"GET ":          {serve: (*Console).overview},
	"GET queue":     {serve: (*Console).queue},
	"GET freshness": {serve: (*Console).freshness},
	"POST refresh":  {serve: (*Console).refresh},
	"GET letter":    {serve: (*Console).letter},
	"GET find":      {serve: (*Console).find},
	"GET audit":     {serve: (*Console).audit},
	"GET doctor":    {serve: (*Console).doctor},
	"GET export":    {serve: (*Console).export},
	"GET job":       {serve: (*Console).job},
	"GET edit":      {serve: (*Console).edit, changes: true},
	"POST copy":     {serve: (*Console).saveCopy, changes: true},
	"POST plan":     {serve: (*Console).plan, changes: true},
	"POST run":      {serve: (*Console).run, changes: true},
	"POST cancel":   {serve: (*Console).cancel, changes: true},
	"POST pause":    {serve: (*Console).pause, changes: true},
}

// request is one exchange with a browser.
type request struct {
	*http.Request
	w    http.ResponseWriter
	user User
	// page is the last part of the path.
	page     string
	admitted bool
}

// isPoll reports whether a page is asking by itself, for a part of itself.
func (r *request) isPoll() bool { return r.Header.Get("HX-Request") != "" }

// redirect leaves the link relative, which http.Redirect would resolve against a stripped path.
func (r *request) redirect(link string) error {
	r.w.Header().Set("Location", link)
	r.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// ServeHTTP implements [http.Handler].
func (c *Console) ServeHTTP(w http.ResponseWriter, httpRequest *http.Request) {
	r := &request{Request: httpRequest, w: w}
	_, r.page = path.Split(r.URL.Path)
	if err := c.serve(r); err != nil {
		c.fail(r, err)
	}
}

func (c *Console) serve(r *request) error {
	if err := c.guard(r); err != nil {
		return err
	}
	method := strings.Replace(r.Method, http.MethodHead, http.MethodGet, 1)
	if method == http.MethodGet && serveAsset(r) { // They hold no secret, and the page that refuses a user needs them.
		return nil
	}
	// This comes before the cookie is set, which would otherwise cover the folder above.
	if asked, err := url.ParseRequestURI(r.RequestURI); r.URL.Path == "" && err == nil && !strings.HasSuffix(asked.Path, "/") {
		return r.redirect("./" + path.Base(asked.EscapedPath()) + strings.TrimSuffix("/?"+asked.RawQuery, "?"))
	}
	if err := c.admit(r); err != nil {
		return err
	}
	route, found := routes[method+" "+r.page]
	switch {
	case !found:
		return refuse(http.StatusNotFound, "No such page", "The console has nothing at this address.")
	case route.changes && r.user.ReadOnly:
		return refuse(http.StatusForbidden, "Read-only", "You can look at letters here, but not change them.")
	}
	const longestForm = 4 * longestEdit // Escaping can triple it.
	r.Body = http.MaxBytesReader(r.w, r.Body, longestForm)
	if err := r.ParseForm(); err != nil {
		return invalid(err)
	}
	return route.serve(c, r)
}

// background runs work that outlives its request, until the console is closed.
type background struct {
	ctx    context.Context //nolint:containedctx // It is the console's lifetime.
	cancel context.CancelFunc

	mu      sync.Mutex
	running sync.WaitGroup
}

func newBackground() *background {
	ctx, cancel := context.WithCancel(context.Background())
	return &background{ctx: ctx, cancel: cancel}
}

// start returns what cancels the work. After stop, work gets a context that has ended.
func (b *background) start(work func(context.Context)) context.CancelFunc {
	ctx, cancel := context.WithCancel(b.ctx)
	run := func() {
		defer cancel()
		work(ctx)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if ctx.Err() == nil {
		b.running.Go(run)
	} else {
		go run()
	}
	return cancel
}

func (b *background) stop() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.running.Wait()
}
