package all_test

import (
	"encoding/json"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/tailrace-go/tailrace"

// clients has the import paths that only each adapter may link.
var clients = map[string][]string{
	"rabbitmq": {"github.com/rabbitmq/", "github.com/ThreeDotsLabs/watermill-amqp/", "github.com/michaelklishin/rabbit-hole/"},
	"kafka":    {"github.com/twmb/franz-go/"},
	"nats":     {"github.com/nats-io/"},
	"redis":    {"github.com/redis/"},
	"postgres": {"github.com/jackc/"},
	"sqlite":   {"modernc.org/"},
	"memory":   nil,
	"pubsub":   nil,
}

// neverLinked is for tests, the command, or the service's own choice.
var neverLinked = []string{
	"testing", "net/http/httptest", "github.com/stretchr/", "go.opentelemetry.io/otel/sdk", "go.opentelemetry.io/otel/exporters/",
	"github.com/IBM/sarama", "github.com/spf13/", "github.com/prometheus/", module + "/triage",
}

func goCommand(t *testing.T, args ...string) []byte {
	t.Helper()
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Stderr = t.Output()
	out, err := command.Output()
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func TestAServiceLinksOnlyItsOwnBrokersClient(t *testing.T) {
	deps := map[string][]string{}
	listed := goCommand(t, "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "../...", "../../router", "../../middleware")
	for line := range strings.Lines(string(listed)) {
		paths := strings.Fields(line)
		name := strings.TrimPrefix(paths[0], module+"/")
		deps[name] = paths
		if _, known := clients[path.Base(name)]; !known && path.Dir(name) == "brokers" &&
			!slices.Contains([]string{"all", "brokertest", "driver"}, path.Base(name)) {
			t.Errorf("add %s to clients", name)
		}
	}
	for adapter := range clients {
		linked := slices.Concat(deps["brokers/"+adapter], deps["router"], deps["middleware"])
		expect := func(prefixes []string, want bool) {
			for _, prefix := range prefixes {
				if got := slices.ContainsFunc(linked, func(dep string) bool { return strings.HasPrefix(dep, prefix) }); got != want {
					t.Errorf("a service on %s links %s: %t, want %t", adapter, prefix, got, want)
				}
			}
		}
		expect(neverLinked, false)
		for owner, prefixes := range clients {
			expect(prefixes, owner == adapter)
		}
	}
}

// go install refuses a module with either.
func TestTheModuleReplacesAndExcludesNothing(t *testing.T) {
	var file struct{ Replace, Exclude []json.RawMessage }
	if err := json.Unmarshal(goCommand(t, "mod", "edit", "-json"), &file); err != nil {
		t.Fatal(err)
	}
	if directives := slices.Concat(file.Replace, file.Exclude); len(directives) > 0 {
		t.Errorf("go.mod has %s", directives)
	}
}
