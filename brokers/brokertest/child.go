package brokertest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

const childVariable = "TAILRACE_BROKERTEST_CHILD"

// childSpec describes a service in a process of its own, which a case can kill.
type childSpec struct {
	URL, Topic string
	Retry      middleware.RetryPolicy
	// Hang makes its handler never return. Otherwise that fails.
	Hang bool
}

type childEvent struct {
	Kind    string
	Attempt int
}

var servesChildren bool

// ServeIfChild must come first in the TestMain of a package that calls Run. Some
// cases start the test binary again, as a service to kill; there it never returns.
func ServeIfChild() {
	servesChildren = true
	if spec := os.Getenv(childVariable); spec != "" {
		go func() { // The parent holds the other end, so the child cannot outlive it.
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(1)
		}()
		fmt.Fprintln(os.Stderr, "child:", serve(spec))
		os.Exit(1)
	}
}

func serve(encoded string) error {
	var spec childSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return err
	}
	broker, err := brokers.Open(context.Background(), spec.URL)
	if err != nil {
		return err
	}
	hook := func(kind string) middleware.Hook {
		return func(_ context.Context, letter deadletter.Letter, _ error) {
			// An acknowledgement has no receipt, and follows the hook within milliseconds.
			time.AfterFunc(250*time.Millisecond, func() { fmt.Println(kind, letter.Attempts) })
		}
	}
	r, err := router.New(broker, router.Config{OnRetry: hook("retried"), OnPark: hook("parked"), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	err = r.Handle(router.Route{Topic: spec.Topic, Retry: spec.Retry}, func(msg *message.Message) error {
		fmt.Println("call", middleware.AttemptFrom(msg.Context()).Number)
		if spec.Hang {
			select {}
		}
		return errDown
	})
	if err != nil {
		return err
	}
	return r.Run(context.Background())
}

type child struct {
	events <-chan childEvent
	// kill sends SIGKILL, and waits for the end.
	kill func()
}

func (e *env) startChild(t *testing.T, spec childSpec) *child {
	t.Helper()
	if e.URL == "" || !servesChildren {
		t.Fatal("this case needs Harness.URL, and a TestMain that calls brokertest.ServeIfChild")
	}
	spec.URL, spec.Topic = e.URL, e.topic
	encoded, err := json.Marshal(spec)
	rig.Must(t, err)
	self, err := os.Executable()
	rig.Must(t, err)
	command := exec.CommandContext(t.Context(), self)
	command.Env, command.Stderr = append(os.Environ(), childVariable+"="+string(encoded)), os.Stderr
	_, err = command.StdinPipe()
	rig.Must(t, err)
	stdout, err := command.StdoutPipe()
	rig.Must(t, err)
	rig.Must(t, command.Start())

	events := make(chan childEvent, 1000)
	go func() {
		defer close(events)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			var event childEvent
			if _, err := fmt.Sscan(lines.Text(), &event.Kind, &event.Attempt); err == nil {
				events <- event
			}
		}
	}()
	c := &child{events: events, kill: sync.OnceFunc(func() {
		_ = command.Process.Kill()
		_ = command.Wait() // It was killed.
	})}
	t.Cleanup(c.kill)
	return c
}

func (c *child) next(t *testing.T) childEvent {
	t.Helper()
	event := rig.Receive(t, "the child process", c.events)
	if event.Kind == "" {
		t.Fatal("the child process ended by itself")
	}
	return event
}
