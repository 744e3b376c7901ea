package rabbittest

import (
	"path/filepath"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// HostOn returns the default virtual host of a node that a test has to itself.
func HostOn(t *testing.T, nodes *rig.Nodes, name string) *Host {
	t.Helper()
	h := &Host{Node: name, Dir: filepath.Join(nodes.Dir, name), Name: "%2F"}
	h.URL = h.File(t, "url")
	return h
}
