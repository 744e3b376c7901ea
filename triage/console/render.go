package console

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"errors"
	"html/template"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

//go:embed assets templates
var files embed.FS

// must is for the embedded files, which every test of the console reads.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type asset struct {
	content []byte
	version string
}

var assets = sync.OnceValue(func() map[string]asset {
	all := map[string]asset{}
	for _, file := range must(files.ReadDir("assets")) {
		content := must(files.ReadFile("assets/" + file.Name()))
		digest := sha256.Sum256(content)
		all[file.Name()] = asset{content, hex.EncodeToString(digest[:6])}
	}
	return all
})

// assetTypes does not leave it to the system's table, which on Windows can call a script plain text.
var assetTypes = map[string]string{".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml"}

func serveAsset(r *request) (served bool) {
	file, found := assets()[r.page]
	if found {
		if kind := assetTypes[path.Ext(r.page)]; kind != "" {
			r.w.Header().Set("Content-Type", kind)
		}
		r.w.Header().Set("Cache-Control", "private, max-age=31536000, immutable")
		http.ServeContent(r.w, r.Request, r.page, time.Time{}, bytes.NewReader(file.content))
	}
	return found
}

// pages has a template for each file: the layout, with that file's "title" and "main".
var pages = sync.OnceValue(func() map[string]*template.Template {
	layout := must(template.New("").Funcs(helpers).ParseFS(files, "templates/layout.html"))
	all := map[string]*template.Template{}
	for _, file := range must(fs.Glob(files, "templates/*.html")) {
		all[strings.TrimSuffix(path.Base(file), ".html")] = must(must(layout.Clone()).ParseFS(files, file))
	}
	return all
})

// frame is what every template gets.
type frame struct {
	// Page is the template's own data.
	Page any
	// Name is the page's address, and Self is that with its query.
	Name, Self string
	// Admitted is false on the page that refuses a request, which tells nothing about the broker.
	Admitted bool
	User     User
	Broker   string
	Redacts  bool
	Search   string
	Running  []jobView
}

func (c *Console) render(r *request, page string, data any) error {
	return c.renderPart(r, http.StatusOK, page, "layout", data)
}

func (c *Console) renderPart(r *request, status int, page, part string, data any) error {
	f := frame{Page: data, Name: r.page, Admitted: r.admitted}
	if r.admitted {
		query := r.URL.Query()
		query.Del("token")
		f.Self, f.Search = "./"+r.page+"?"+query.Encode(), query.Get("q")
		f.User, f.Broker, f.Redacts, f.Running = r.user, c.broker.String(), !c.config.Redaction.IsZero(), c.jobs.running()
	}
	var out bytes.Buffer
	if err := pages()[page].ExecuteTemplate(&out, part, f); err != nil {
		return err
	}
	if r.Header.Get("HX-Trigger") == "loading" && page != "loading" {
		r.w.Header().Set("HX-Refresh", "true")
	}
	r.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	r.w.WriteHeader(status)
	_, _ = out.WriteTo(r.w) // The browser has left.
	return nil
}

// briefly is how long a page waits for the broker before it says that it is loading.
func briefly(r *request) (context.Context, context.CancelFunc) {
	const patience = 400 * time.Millisecond
	return context.WithTimeout(r.Context(), patience)
}

// loading renders a page that reloads itself once there is something else to show.
func (c *Console) loading(r *request, what string) error { return c.render(r, "loading", what) }

// refusal is an error that is the request's fault.
type refusal struct {
	Status      int
	Title, Text string
}

func (r *refusal) Error() string { return r.Text }

func refuse(status int, title, text string) error { return &refusal{status, title, text} }

func invalid(err error) error {
	if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
		return refuse(http.StatusRequestEntityTooLarge, "Too much was sent", "The form is longer than the limit of 4 MiB.")
	}
	return refuse(http.StatusBadRequest, "That cannot be done", explain(err))
}

// explain returns an error's text for a page, or "" for nil.
func explain(err error) string {
	if err == nil {
		return ""
	}
	const longest = 2000
	return safetext.Fit(safetext.WithoutPasswords(err.Error()), longest)
}

func (c *Console) fail(r *request, err error) {
	problem, refused := errors.AsType[*refusal](err)
	switch {
	case refused:
	case errors.Is(err, brokers.ErrQueueNotFound):
		problem = &refusal{http.StatusNotFound, "No such queue", explain(err)}
	default:
		problem = &refusal{http.StatusBadGateway, "That did not work", explain(err)}
	}
	if problem.Status == http.StatusMisdirectedRequest || c.renderPart(r, problem.Status, "error", "layout", problem) != nil {
		http.Error(r.w, problem.Text, problem.Status) // That host would be refused the style sheet too.
	}
}
