package main

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// served is a console in another process, with a browser's cookie jar.
type served struct {
	t      *testing.T
	link   *url.URL
	client *http.Client
}

func startConsole(t *testing.T, process *exec.Cmd) served {
	t.Helper()
	output, err := process.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, process.Start())
	var printed struct{ URL string }
	rig.Must(t, json.NewDecoder(output).Decode(&printed))
	link, err := url.Parse(printed.URL)
	rig.Must(t, err)
	jar, err := cookiejar.New(nil)
	rig.Must(t, err)
	return served{t, link, &http.Client{Jar: jar}}
}

func (s served) request(method, page string) (status int, body string) {
	s.t.Helper()
	address, err := s.link.Parse(page)
	rig.Must(s.t, err)
	request, err := http.NewRequestWithContext(s.t.Context(), method, address.String(), nil)
	rig.Must(s.t, err)
	response, err := s.client.Do(request)
	rig.Must(s.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	rig.Must(s.t, err)
	return response.StatusCode, string(text)
}

func (s served) await(page, text string) (body string) {
	s.t.Helper()
	rig.Poll(s.t, page+" to show "+text, func() bool {
		_, body = s.request(http.MethodGet, page)
		return strings.Contains(body, text)
	})
	return body
}

func TestConsole(t *testing.T) {
	t.Parallel()
	broker := "sqlite:" + filepath.Join(t.TempDir(), "shop.db")
	parkMany(t, rig.Open(t, broker), "orders", rig.IDs("m", 3), exhaustedIn("orders"))
	for cause, flags := range map[string][]string{
		"not a loopback address": {"--listen", ":0"}, "needs a host and a port": {"--listen", "7433"},
		"hold {trace_id}": {"--trace-url", "https://jaeger.example.com"}, "--memory is 0": {"--memory", "0"},
	} {
		process := command(t, broker, append([]string{"console"}, flags...)...)
		output, _ := process.CombinedOutput()
		if process.ProcessState.ExitCode() != 2 || !bytes.Contains(output, []byte(cause)) || bytes.Count(output, []byte("\n")) != 1 {
			t.Errorf("%q gave %v: %s", flags, process.ProcessState, output)
		}
	}

	process := command(t, broker, "console", "--json", "--read-only")
	s := startConsole(t, process)
	rig.Equal(t, "host", s.link.Hostname(), "127.0.0.1")
	status, _ := s.request(http.MethodGet, "./")
	rig.Equal(t, "without the token", status, http.StatusUnauthorized)
	s.await("", "orders.dlq")
	s.await("queue?queue=orders.dlq", "m-000002")
	status, _ = s.request(http.MethodPost, "plan")
	rig.Equal(t, "a change", status, http.StatusForbidden)
	rig.Equal(t, "cookies for other local servers", len(s.client.Jar.Cookies(&url.URL{Scheme: "http", Host: "127.0.0.1:3000", Path: "/"})), 0)
	rig.Must(t, process.Process.Signal(os.Interrupt))
	rig.Must(t, process.Wait())
}

func TestDemo(t *testing.T) {
	t.Parallel()
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGHUP} {
		folder := t.TempDir()
		process := command(t, "sqlite:untouched.db", "demo", "--json", "--redact-field", "email")
		process.Dir, process.Env = folder, append(process.Env, "TMPDIR="+folder)
		s := startConsole(t, process)
		s.await("", "orders.shipping.dlq")
		for _, text := range []string{"letters, read", "connection refused", "unknown customer", "panic", "reason maxlen", "reason expired", "reason delivery_limit"} {
			s.await("queue?queue=orders.billing.dlq", text) // The page fills in by steps.
		}
		rig.Equal(t, "an address is shown", strings.Contains(s.await("find?q=order-48100", "[redacted]"), "@example.com"), false)
		rig.Must(t, process.Process.Signal(signal))
		rig.Must(t, process.Wait())
		left, err := os.ReadDir(folder)
		rig.Must(t, err)
		rig.Equal(t, "files left behind", len(left), 0)
	}
}
