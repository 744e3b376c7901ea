package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// command returns tailrace, which TestMain has put on the path.
func command(t *testing.T, url string, args ...string) *exec.Cmd {
	t.Helper()
	c := exec.CommandContext(t.Context(), "tailrace", args...)
	c.Env = append(os.Environ(), "TAILRACE_BROKER="+url, "GORACE=atexit_sleep_ms=0")
	return c
}

func succeed(t *testing.T, url string, args ...string) string {
	t.Helper()
	output, err := command(t, url, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("tailrace %q: %v\n%s", args, err, output)
	}
	return string(output)
}

func exhaustedIn(queue string) deadletter.Letter {
	return deadletter.Letter{Reason: deadletter.Exhausted, Origin: deadletter.Origin{Queue: queue}, LastFailedAt: time.Now().Add(-time.Hour)}
}

func testKilledReplay(t *testing.T, url string) {
	broker, ids := rig.Open(t, url), rig.IDs("m", 600)
	parkMany(t, broker, "killed", ids, exhaustedIn("killed"))
	ready := func() int {
		stats, err := broker.Stats(t.Context(), brokers.Subscription{Topic: "killed"})
		rig.Must(t, err)
		return stats.Ready
	}
	stopWith := func(ending os.Signal) string {
		var output bytes.Buffer
		before, replay := ready(), command(t, url, "replay", "killed.dlq", "--yes", "--no-canary", "--rate", "10")
		replay.Stdout, replay.Stderr = &output, &output
		rig.Must(t, replay.Start())
		rig.Poll(t, "some copies", func() bool { return ready() >= before+5 })
		rig.Must(t, replay.Process.Signal(ending))
		rig.ErrorHas(t, replay.Wait())
		return output.String()
	}

	// An interruption leaves every letter in exactly one place.
	endings := []os.Signal{os.Interrupt}
	if !signal.Ignored(syscall.SIGHUP) { // The command would inherit that.
		endings = append(endings, syscall.SIGHUP)
	}
	for _, ending := range endings {
		if output := stopWith(ending); !strings.Contains(output, "the replay ended first") || !strings.Contains(output, "interrupted") {
			t.Errorf("after %v a replay printed:\n%s", ending, output)
		}
		sent := ready()
		rig.AwaitStats(t, broker, "killed", rig.Quick, brokers.Stats{Ready: sent, Parked: len(ids) - sent})
	}

	stopWith(os.Kill)
	rig.Poll(t, "the killed replay's hold to end", func() bool {
		return command(t, url, "replay", "killed.dlq", "--yes", "--no-canary").Run() == nil && len(rig.Letters(t, broker, "killed.dlq")) == 0
	})
	copies := ready()
	handled := rig.Start(t, broker, routeOn("killed"), rig.Succeed).AwaitHandled(copies).HandledIDs()
	rig.Equal(t, "replayed", slices.Compact(handled), ids)
	if trail := succeed(t, url, "audit", "killed.dlq"); !strings.Contains(trail, "interrupted: replayed") || !strings.Contains(trail, "running, or killed") {
		t.Errorf("the audit trail is:\n%s", trail)
	}
}

func testWatch(t *testing.T, url string) {
	broker := rig.Open(t, url)
	parkMany(t, broker, "watched", rig.IDs("m", 3), exhaustedIn("watched"))
	watch := command(t, url, "watch", "watched.dlq", "--listen", "127.0.0.1:0", "--interval", "100ms")
	output, err := watch.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, watch.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	rig.Must(t, err)
	awaitMetrics := func(pattern string) {
		t.Helper()
		rig.Poll(t, pattern, func() bool {
			request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, strings.Fields(line)[1], nil)
			rig.Must(t, err)
			response, err := http.DefaultClient.Do(request)
			rig.Must(t, err)
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			rig.Must(t, err)
			return regexp.MustCompile("(?s)" + pattern).Match(body)
		})
	}
	awaitMetrics(`age_seconds\{queue="watched.dlq"\} 3[6-9]\d\d\..*parked_letters\{queue="watched.dlq"\} 3\n.*tailrace_watch_up 1`)
	succeed(t, url, "discard", "watched.dlq", "--no-save", "--yes")
	awaitMetrics(`age_seconds\{queue="watched.dlq"\} 0\n.*parked_letters\{queue="watched.dlq"\} 0\n`)
	rig.Must(t, watch.Process.Signal(os.Interrupt))
	rig.Must(t, watch.Wait())
}

func testConsoleReads(t *testing.T, url string) {
	parkMany(t, rig.Open(t, url), "shown", rig.IDs("m", 3), exhaustedIn("shown"))
	process := command(t, url, "console", "--json")
	s := startConsole(t, process)
	s.await("", "shown.dlq")
	s.await("queue?queue=shown.dlq", "m-000002")
	rig.Must(t, process.Process.Signal(os.Interrupt))
	rig.Must(t, process.Wait())
}
