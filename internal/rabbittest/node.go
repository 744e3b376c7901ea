package rabbittest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

// Nodes are RabbitMQ nodes that one test has to itself, so that it can harm them.
type Nodes struct {
	t   *testing.T
	dir string
}

// StartNodes starts nodes by their names in scripts/broker, and stops them when the test ends.
func StartNodes(t *testing.T, names ...string) *Nodes {
	t.Helper()
	Require(t)
	n := &Nodes{t, t.TempDir()}
	for _, name := range names {
		t.Cleanup(func() { n.Run("stop", name) })
		n.Run("start", name)
	}
	return n
}

// Run runs scripts/broker on the nodes.
func (n *Nodes) Run(args ...string) {
	n.t.Helper()
	_, thisFile, _, _ := runtime.Caller(0)
	command := exec.CommandContext(context.Background(), filepath.Join(filepath.Dir(thisFile), "../../scripts/broker"), args...)
	command.Env = append(os.Environ(), "TAILRACE_BROKERS="+n.dir)
	if output, err := command.CombinedOutput(); err != nil {
		n.t.Fatalf("scripts/broker %q: %v\n%s", args, err, output)
	}
}

// Host returns a node's default virtual host.
func (n *Nodes) Host(name string) *Host {
	n.t.Helper()
	h := &Host{Node: name, Dir: filepath.Join(n.dir, name), Name: "%2F"}
	h.URL = h.File(n.t, "url")
	return h
}
