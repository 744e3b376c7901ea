package main

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func TestDoctorAndTopologyWithoutRabbitMQ(t *testing.T) {
	runScript(t, "topology_offline", "SQLITE=sqlite:"+filepath.Join(t.TempDir(), "tailrace.db"))
}

func TestDoctorPassesASingleNATSServerWithANote(t *testing.T) {
	url := natstest.URL(t)
	succeed(t, url, "topology", "orders", "--apply")
	if output := succeed(t, url, "doctor"); !strings.Contains(output, "note: sync-interval") {
		t.Errorf("doctor printed:\n%s", output)
	}
}

type hostCommands = map[string]func(*testscript.TestScript, bool, []string)

// runOnHost runs a script that can also call the management API: api METHOD PATH JSON
func runOnHost(t *testing.T, name string, host *rabbittest.Host, commands hostCommands) {
	t.Helper()
	commands["fails"] = fails
	commands["api"] = func(ts *testscript.TestScript, _ bool, args []string) {
		var body map[string]any
		ts.Check(json.Unmarshal([]byte(args[2]), &body))
		_, err := ts.Stdout().Write(host.API(t, args[0], args[1], body))
		ts.Check(err)
	}
	testscript.Run(t, testscript.Params{
		Files: []string{filepath.Join("testdata", name+".txtar")},
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, "TAILRACE_BROKER="+host.URL, "VHOST="+host.Name, "GORACE=atexit_sleep_ms=0",
				"NO_POLICYMAKER="+host.As(t, ".*", ".*", ".*").Tagged(t, "management").URL)
			return nil
		},
		Cmds: commands,
	})
}

func TestTopologyFitsWhatExists(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { runOnHost(t, "topology_existing", host, hostCommands{}) })
}

func TestRoutingChangesUnderARunningService(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		producer, owner := host.Open(t), host.Dial(t)
		var service *rig.Service
		runOnHost(t, "topology_policy", host, hostCommands{
			// serve starts a route that may configure nothing, and is too busy to take more than its window.
			"serve": func(*testscript.TestScript, bool, []string) {
				locked := host.As(t, "^$", `^orders\.retry\.hub$`, `^orders(\..*)?$`).Open(t)
				busy := make(chan struct{})
				route := router.Route{Topic: "orders", Ordered: true, Retry: middleware.RetryPolicy{MaxAttempts: 1}}
				service = rig.Start(t, locked, route, func(*message.Message) error { <-busy; return nil })
				t.Cleanup(func() { close(busy) })
			},
			// overflow publishes until a queue gets what the broker pushes out of the service's.
			"overflow": func(_ *testscript.TestScript, _ bool, args []string) {
				rig.Poll(t, "a letter in "+args[0], func() bool {
					rig.Publish(t, producer, "orders", "m")
					return owner.Depth(args[0]) > 0
				})
				service.AwaitCalls(1)
			},
		})
	})
}

func TestPrintedTopologyServesWithItsPermissionsAlone(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		run := func(url string, args ...string) string {
			t.Helper()
			var stderr strings.Builder
			command := exec.CommandContext(t.Context(), "tailrace", args...)
			command.Env, command.Stderr = append(os.Environ(), "TAILRACE_BROKER="+url, "GORACE=atexit_sleep_ms=0"), &stderr
			output, err := command.Output()
			if err != nil {
				t.Fatalf("tailrace %q: %v\n%s", args, err, &stderr)
			}
			return string(output)
		}
		flags := []string{"topology", "orders", "--group", "billing", "--dead-letter-queue", "kept", "--waits", "20ms,50ms", "--no-jitter"}
		printed := run("", append(flags, "--offline", "--vhost", host.Name)...)
		file := filepath.Join(t.TempDir(), "orders.json")
		rig.Must(t, os.WriteFile(file, []byte(printed), 0o600))
		host.Paste(t, "rabbitmqctl import_definitions <'"+file+"'")
		rig.Poll(t, "the import to finish", func() bool {
			return strings.Contains(string(host.API(t, "GET", "bindings/"+host.Name, nil)), `"source":"orders",`)
		})
		rig.Equal(t, "what the broker's own topology is", run(host.URL, flags...), printed)

		var document struct {
			Grants []driver.Grant `json:"permissions_needed"`
		}
		rig.Must(t, json.Unmarshal([]byte(printed), &document))
		as := map[string]*rabbittest.Host{}
		for _, grant := range document.Grants {
			as[grant.Role] = host.As(t, grant.Configure, grant.Write, grant.Read).Tagged(t, strings.Join(grant.Tags, ","))
		}
		route := router.Route{Topic: "orders", Group: "billing", DeadLetterQueue: "kept",
			Retry: middleware.RetryPolicy{Waits: []time.Duration{20 * time.Millisecond, 50 * time.Millisecond}, NoJitter: true}}
		for i, locked := range []*rabbittest.Host{as["service"], as["service"].With("declare=false")} {
			broker := locked.Open(t)
			s := rig.Start(t, broker, route, func(msg *message.Message) error {
				if middleware.AttemptFrom(msg.Context()).Replays > 0 {
					return nil
				}
				return errors.New("the bank is down")
			})
			rig.Publish(t, host.Open(t), "orders", "m")
			s.AwaitParked(1)
			for range 3 {
				rig.Equal(t, "listed", strings.Count(run(as["operator"].URL, "list", "kept", "--json"), string(deadletter.Exhausted)) > 0, true)
			}
			run(as["operator"].URL, "replay", "kept", "--reason", "exhausted", "--yes")
			s.AwaitHandled(1)
			rig.Equal(t, "audited", strings.Count(run(as["operator"].URL, "audit", "kept", "--json"), `"action":"replay"`), i+1)

			sub := driver.Subscription{Queue: "orders.billing"}
			rig.Must(t, broker.Driver().(driver.Journal).Append(t.Context(), sub, []byte("{}")))
			rig.Must(t, as["operator"].Open(t).Driver().(driver.Pauser).SetPaused(t.Context(), sub.Queue, i == 1))
			paused, err := broker.Driver().(driver.Pauser).Paused(t.Context(), sub.Queue)
			rig.Must(t, err)
			rig.Equal(t, "paused", paused, i == 1)
			rig.Equal(t, "warnings", strings.Count(s.Stop().Log, "weakens"), 0)
		}
	})
}
