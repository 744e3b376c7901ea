// Package child runs the test binary again, as a service that a test can kill.
package child

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

const variable = "TAILRACE_TEST_CHILD"

var served bool

// Serve comes first in TestMain. In a child it runs serve, and never returns.
func Serve[Spec any](serve func(Spec) error) {
	served = true
	encoded := os.Getenv(variable)
	if encoded == "" {
		return
	}
	go func() { // The parent holds the other end, so the child cannot outlive it.
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	var spec Spec
	err := json.Unmarshal([]byte(encoded), &spec)
	if err == nil {
		err = serve(spec)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "child:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Process is a running child.
type Process struct {
	*os.Process
	// Done is closed once it has ended, and its last line was passed on.
	Done <-chan struct{}
}

// Start starts a child, which is killed when the test ends. onLine gets its standard output.
func Start[Spec any](tb testing.TB, spec Spec, onLine func(string)) *Process {
	tb.Helper()
	if !served {
		tb.Fatal("TestMain must first serve child processes, as brokertest.ServeIfChild does")
	}
	encoded, err := json.Marshal(spec)
	rig.Must(tb, err)
	self, err := os.Executable()
	rig.Must(tb, err)
	command := exec.CommandContext(tb.Context(), self) //nolint:gosec // It is this program.
	command.Env = append(os.Environ(), variable+"="+string(encoded), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	command.Stderr = os.Stderr
	_, err = command.StdinPipe()
	rig.Must(tb, err)
	stdout, err := command.StdoutPipe()
	rig.Must(tb, err)
	rig.Must(tb, command.Start())

	done := make(chan struct{})
	go func() {
		defer close(done)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			onLine(lines.Text())
		}
		const raceStatus = 66
		if _ = command.Wait(); command.ProcessState.ExitCode() == raceStatus { // Any other end is the test's to judge.
			tb.Error("a child process had a data race")
		}
	}()
	p := &Process{command.Process, done}
	tb.Cleanup(p.Kill)
	return p
}

// Kill sends SIGKILL, and waits for the end.
func (p *Process) Kill() {
	_ = p.Process.Kill() // It may have ended already.
	<-p.Done
}
