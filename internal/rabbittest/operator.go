package rabbittest

import (
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// SetPolicy sets a policy on queues. kind is "policies" or "operator-policies".
func (h *Host) SetPolicy(t *testing.T, kind, name, pattern string, definition map[string]any) {
	t.Helper()
	h.API(t, http.MethodPut, kind+"/"+h.Name+"/"+url.PathEscape(name),
		map[string]any{"pattern": pattern, "apply-to": "queues", "priority": 0, "definition": definition})
}

// Tagged gives the user of a host from As a tag, such as management.
func (h *Host) Tagged(t *testing.T, tag string) *Host {
	t.Helper()
	parsed, err := url.Parse(h.URL)
	rig.Must(t, err)
	h.API(t, http.MethodPut, "users/"+parsed.User.Username(), map[string]any{"password": "secret", "tags": tag})
	return h
}

// Paste runs a command as an operator would, in a shell whose rabbitmqctl reaches the node.
func (h *Host) Paste(t *testing.T, command string) {
	t.Helper()
	shell := exec.CommandContext(t.Context(), "sh", "-c", `rabbitmqctl() { "$SCRIPT" ctl "$NODE" "$@"; }; `+command)
	shell.Env = append(os.Environ(), "SCRIPT="+rig.BrokerScript(), "NODE="+h.Node, "TAILRACE_BROKERS="+filepath.Dir(h.Dir))
	if output, err := shell.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, output)
	}
}
