package routertest_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routertest"
)

var errDown = errors.New("the dependency is down")

func TestParked(t *testing.T) {
	route := router.Route{Retry: middleware.RetryPolicy{MaxAttempts: 3, Initial: time.Minute, NoJitter: true}}
	result := routertest.Deliver(t, route, rig.Fail(errDown), message.NewMessage("m", nil))
	rig.Equal(t, "reason", result.Letter.Reason, deadletter.Exhausted)
	result.Letter = nil
	rig.Equal(t, "result", result, routertest.Result{
		Fate: routertest.Parked, Attempts: 3, Errors: []error{errDown, errDown, errDown},
		Waits: []time.Duration{time.Minute, 5 * time.Minute}, Outputs: map[string][]*message.Message{},
	})
}

func TestHandledWithOutputs(t *testing.T) {
	result := routertest.DeliverPiped(t, router.Route{}, "invoices", func(msg *message.Message) ([]*message.Message, error) {
		rig.Must(t, middleware.Emit(msg.Context(), "emails", message.NewMessage("email", nil)))
		if middleware.AttemptFrom(msg.Context()).Number == 1 {
			return nil, errDown
		}
		return []*message.Message{message.NewMessage("invoice", nil)}, nil
	}, message.NewMessage("m", nil))
	rig.Equal(t, "fate and attempts", [2]any{result.Fate, result.Attempts}, [2]any{routertest.Handled, 2})
	rig.Equal(t, "emails", message.Messages(result.Outputs["emails"]).IDs(), []string{"email"})
	rig.Equal(t, "invoices", message.Messages(result.Outputs["invoices"]).IDs(), []string{"invoice"})
}
