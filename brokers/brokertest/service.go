package brokertest

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/child"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// serviceSpec describes a service in a process of its own.
type serviceSpec struct {
	URL, Topic string
	Retry      middleware.RetryPolicy
	Handler    behaviour
	Ordered    bool
}

type behaviour string

const (
	fails behaviour = "fails"
	hangs behaviour = "hangs"
	// works handles every message but one, whose id is killerID.
	works behaviour = "works"

	killerID = "killer"
)

// event is something that a service did: "call", "retried" or "parked" with an
// attempt's number, or "handled" or "crash" with a message's id.
type event struct{ kind, detail string }

// ServeIfChild must come first in the TestMain of a package that calls Run. Some
// cases start the test binary again, as a service to kill; there it never returns.
func ServeIfChild() { child.Serve(serve) }

func serve(spec serviceSpec) error {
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
	r, err := router.New(broker, router.Config{OnRetry: hook("retried"), OnPark: hook("parked"), Logger: rig.NoLog})
	if err != nil {
		return err
	}
	route := router.Route{Topic: spec.Topic, Retry: spec.Retry, Concurrency: 32}
	if spec.Ordered {
		route.Ordered, route.Concurrency = true, 1
	}
	if err := r.Handle(route, spec.Handler.handle); err != nil {
		return err
	}
	return r.Run(context.Background())
}

func (b behaviour) handle(msg *message.Message) error {
	if b == works {
		// The killer strikes while its neighbours are in the middle of their work.
		if time.Sleep(5 * time.Millisecond); msg.UUID == killerID {
			fmt.Println("crash", msg.UUID)
			os.Exit(3)
		}
		time.Sleep(15 * time.Millisecond)
		fmt.Println("handled", msg.UUID)
		return nil
	}
	fmt.Println("call", middleware.AttemptFrom(msg.Context()).Number)
	if b == hangs {
		select {}
	}
	return errDown
}

// startService sends the service's events to a channel, which needs room for them all.
func (e *env) startService(t *testing.T, spec serviceSpec, events chan<- event) *child.Process {
	t.Helper()
	if e.URL == "" {
		t.Fatal("this case needs Harness.URL")
	}
	spec.URL, spec.Topic = e.URL, e.topic
	return child.Start(t, spec, func(line string) {
		kind, detail, _ := strings.Cut(line, " ")
		events <- event{kind, detail}
	})
}

func newEvents() chan event { return make(chan event, 20_000) }
