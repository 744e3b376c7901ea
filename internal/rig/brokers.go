package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
)

var announced sync.Map

// Brokers returns the folder of the brokers that `make test` starts. Without them it skips the test, naming what it needs.
func Brokers(t *testing.T, needed string) string {
	t.Helper()
	dir := os.Getenv("TAILRACE_TEST_BROKERS")
	if dir != "" {
		return dir
	}
	reason := fmt.Sprintf("skipped the tests on %s; `make test` installs, starts and runs them", needed)
	if _, again := announced.LoadOrStore(needed, true); !again {
		// go test hides what a passing package prints, unless it is run with -v.
		if terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil {
			defer terminal.Close()
			fmt.Fprintf(terminal, "%s: %s\n", filepath.Base(os.Args[0]), reason)
		}
	}
	t.Skip(reason)
	return ""
}

// ReadLine returns a file that scripts/broker wrote about a broker.
func ReadLine(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Must(t, err)
	return strings.TrimSpace(string(content))
}

// Nodes are brokers that one test has to itself, so that it can harm them.
type Nodes struct {
	t   *testing.T
	Dir string
}

// StartNodes starts brokers by their names in scripts/broker, and stops them when the test ends.
func StartNodes(t *testing.T, names ...string) *Nodes {
	t.Helper()
	n := &Nodes{t, t.TempDir()}
	for _, name := range names {
		t.Cleanup(func() { n.Run("stop", name) })
		n.Run("start", name)
	}
	return n
}

// BrokerScript returns the path of scripts/broker.
func BrokerScript() string {
	_, thisFile, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(thisFile), "../../scripts/broker")
}

// Run runs scripts/broker on the nodes.
func (n *Nodes) Run(args ...string) {
	n.t.Helper()
	command := exec.CommandContext(context.Background(), BrokerScript(), args...)
	command.Env = append(os.Environ(), "TAILRACE_BROKERS="+n.Dir)
	if output, err := command.CombinedOutput(); err != nil {
		n.t.Fatalf("scripts/broker %q: %v\n%s", args, err, output)
	}
}
