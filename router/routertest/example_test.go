package routertest_test

import (
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routertest"
)

func ExampleDeliver() {
	var t *testing.T // the test's
	down := func(*message.Message) error { return errors.New("the bank is down") }

	result := routertest.Deliver(t, router.Route{}, down, message.NewMessage("order-1", nil))
	if result.Fate != routertest.Parked || result.Attempts != 5 {
		t.Errorf("got %s after %d attempts", result.Fate, result.Attempts)
	}
}
