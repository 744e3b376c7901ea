package chaos

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

const (
	topic        = "orders"
	parkingQueue = "orders.dlq"
)

// The waits are long enough for every fault to find retries waiting.
var policy = middleware.RetryPolicy{MaxAttempts: 3, Waits: []time.Duration{time.Second}}

// messageID gives a message its part: most are healthy, some heal on a retry, and some never do.
func messageID(n int) string {
	kind := "healthy"
	switch n % 50 {
	case 1, 2, 3, 4, 5:
		kind = "flaky"
	case 6:
		kind = "bad-permanent"
	case 7:
		kind = "bad-transient"
	}
	return fmt.Sprint(kind, "-", n)
}

func isBad(id string) bool { return strings.HasPrefix(id, "bad") }

type serviceSpec struct {
	URL string
	// Log is a file that all replicas append to.
	Log string
	// Reckless breaks the first promise, to show that the audit notices.
	Reckless bool
}

// serve prints the id of each message that it handles. A pipe keeps what was written when its writer is killed.
func serve(spec serviceSpec) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	broker, err := brokers.Open(ctx, spec.URL)
	if err != nil {
		return err
	}
	defer broker.Close()
	if spec.Reckless {
		broker = brokers.New(reckless{broker.Driver()})
	}
	log, err := os.OpenFile(spec.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	r, err := router.New(broker, router.Config{Logger: slog.New(slog.NewTextHandler(log, nil)).With("pid", os.Getpid())})
	if err != nil {
		return err
	}
	if err := r.Handle(router.Route{Topic: topic, Concurrency: 32, Retry: policy}, handle); err != nil {
		return err
	}
	return r.Run(ctx)
}

func handle(msg *message.Message) error {
	time.Sleep(20 * time.Millisecond)
	switch failure := errors.New("it failed"); {
	case strings.HasPrefix(msg.UUID, "bad-permanent"):
		return middleware.Permanent(failure)
	case isBad(msg.UUID), strings.HasPrefix(msg.UUID, "flaky") && middleware.AttemptFrom(msg.Context()).Number == 1:
		return failure
	}
	_, err := fmt.Println(msg.UUID)
	return err
}

// reckless is an adapter that reports a copy as stored before the broker has it.
type reckless struct{ driver.Driver }

func (r reckless) Send(_ context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	time.AfterFunc(2*time.Second, func() { r.Driver.Send(context.Background(), to, messages) })
	return nil
}
