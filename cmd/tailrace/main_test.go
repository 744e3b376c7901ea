package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/everybroker"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

func TestMain(m *testing.M) { testscript.Main(rig.Heavy{M: m}, map[string]func(){"tailrace": main}) }

// failOrders has a real route park three messages in orders.dlq.
func failOrders(t *testing.T, url string) {
	t.Helper()
	broker, err := brokers.Open(t.Context(), url)
	rig.Must(t, err)
	defer broker.Close()
	s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, func(msg *message.Message) error {
		switch msg.UUID {
		case "order-1":
			return errors.New("the bank is down")
		case "order-2":
			return middleware.Permanent(errors.New("unknown customer"))
		default:
			panic("evil \x1b[2J\u009b\r\nID")
		}
	})
	rig.Must(t, broker.Send(t.Context(), "orders",
		deadletter.Envelope{ID: "order-1", Payload: []byte(`{"cents":5}`), Headers: deadletter.Headers{
			{Name: "n", Value: int32(7)}, {Name: "traceparent", Value: "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"},
		}},
		deadletter.Envelope{ID: "order-2", Payload: []byte{0xff, 0xfe, 'h', 'i'}},
		deadletter.Envelope{ID: "evil\x1b]0;x\a", Payload: []byte("\x1b[31m\u202e"), Headers: deadletter.Headers{{Name: "\x1b[H", Value: "\x1b[H"}}},
	))
	s.AwaitParked(3)
	s.Stop()
}

func runScript(t *testing.T, name string, environment ...string) {
	t.Helper()
	testscript.Run(t, testscript.Params{
		Files: []string{filepath.Join("testdata", name+".txtar")},
		Setup: func(env *testscript.Env) error {
			env.Vars = append(append(env.Vars, environment...), "GORACE=atexit_sleep_ms=0")
			return nil
		},
		Cmds: commonCommands(t),
	})
}

// fails runs tailrace, and checks for an exit status and a one-line error: fails STATUS ARGUMENT...
func fails(ts *testscript.TestScript, _ bool, args []string) {
	failure, ok := errors.AsType[*exec.ExitError](ts.Exec("tailrace", args[1:]...))
	if !ok || fmt.Sprint(failure.ExitCode()) != args[0] {
		ts.Fatalf("got %v, want exit status %s", failure, args[0])
	}
	if stderr := ts.ReadFile("stderr"); strings.Count(stderr, "\n") != 1 || strings.Contains(stderr, "hunter2") {
		ts.Fatalf("want one line without the password, got %q", stderr)
	}
}

func TestUsage(t *testing.T) { runScript(t, "usage") }

// TestEveryBroker runs everything on one broker of each kind, as some are slow to start.
func TestEveryBroker(t *testing.T) {
	everybroker.Run(t, func(t *testing.T, url string) {
		t.Run("first steps", func(t *testing.T) {
			failOrders(t, url)
			runScript(t, "operate", "TAILRACE_BROKER="+url)
		})
		t.Run("pile", func(t *testing.T) { runScript(t, "pile", "TAILRACE_BROKER="+url) })
		t.Run("canary", func(t *testing.T) { runScript(t, "canary", "TAILRACE_BROKER="+url) })
		t.Run("killed", func(t *testing.T) { testKilledReplay(t, url) })
		t.Run("watch", func(t *testing.T) { testWatch(t, url) })
		t.Run("console", func(t *testing.T) { testConsoleReads(t, url) })
		t.Run("round trip", func(t *testing.T) { testRoundTrip(t, url) })
		t.Run("backlog", func(t *testing.T) { testBacklogMove(t, url) })
	})
}

func TestFiles(t *testing.T) { runScript(t, "files", "TAILRACE_BROKER="+everybroker.SQLite(t)) }

func TestForeignLetters(t *testing.T) {
	t.Run("sqlite", func(t *testing.T) { operateOnForeign(t, "sqlite:"+filepath.Join(t.TempDir(), "tailrace.db")) })
	t.Run("amqp", func(t *testing.T) {
		rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { operateOnForeign(t, host.URL) })
	})
}

func operateOnForeign(t *testing.T, url string) {
	t.Helper()
	broker, err := brokers.Open(t.Context(), url)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	for _, group := range []string{"", "audit"} {
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Group: group}))
	}
	rig.Park(t, broker, "orders",
		deadletter.Envelope{ID: "damaged", Headers: deadletter.Headers{
			{Name: "kafka_dlt-original-offset", Value: "\x00\xff"}, {Name: "kafka_dlt-original-topic", Value: "\x1b[2J"},
		}},
		// RabbitMQ would refuse this user id, and expire the copy.
		deadletter.Envelope{ID: "whole", Properties: deadletter.Properties{UserID: "producer", Expiration: "0"}, Headers: deadletter.Headers{
			{Name: "__connect.errors.topic", Value: "orders"}, {Name: "__connect.errors.exception.message", Value: "too slow"},
			{Name: "__connect.errors.partition", Value: "0"}, {Name: "__connect.errors.offset", Value: "0"},
		}})
	t.Cleanup(func() { // The script runs as a parallel subtest.
		stats, err := broker.Stats(context.Background(), brokers.Subscription{Topic: "orders", Group: "audit"})
		rig.Must(t, err)
		rig.Equal(t, "copies that reached another group", stats.Ready, 2)
	})
	runScript(t, "foreign", "TAILRACE_BROKER="+url)
}

func TestSevenReasonsOnRabbitMQ(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		failOrders(t, host.URL)
		host.Dial(t).DeadLetterEachWay("orders.dlq")
		rig.Park(t, host.Open(t), "orders", deadletter.Envelope{ID: "bare"})
		want := slices.Sorted(slices.Values(append(host.Names(t, "queues"), "orders.audit-trail")))
		t.Cleanup(func() { rig.Equal(t, "queues", host.Names(t, "queues"), want) })
		runScript(t, "reasons", "TAILRACE_BROKER="+host.URL, "WRONG_PASSWORD="+strings.Replace(host.URL, ":guest@", ":hunter2@", 1))
	})
}
