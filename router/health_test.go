package router_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

// unreliable is a driver whose broker can be taken away.
type unreliable struct {
	driver.Driver
	down    atomic.Bool
	streams chan driver.Stream
}

type unreliableStream struct{ driver.Stream }

func (s unreliableStream) Next(ctx context.Context) (driver.Delivery, error) {
	delivery, err := s.Stream.Next(ctx)
	if errors.Is(err, driver.ErrClosed) {
		err = errors.New("connection reset")
	}
	return delivery, err
}

func (u *unreliable) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	if u.down.Load() {
		return nil, errors.New("connection refused")
	}
	stream, err := u.Driver.Consume(ctx, sub, window)
	u.streams <- stream
	return unreliableStream{stream}, err
}

func TestHealth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &unreliable{Driver: newBroker(t).Driver(), streams: make(chan driver.Stream, 2)}
		s := rig.New(t, brokers.New(d), router.Config{})
		rig.Must(t, s.Router.Handle(router.Route{Topic: "orders"}, rig.Succeed))
		probe := func(status int, state string) {
			t.Helper()
			synctest.Wait()
			response := httptest.NewRecorder()
			s.Router.HealthHandler().ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
			ok := map[int]string{200: "true", 503: "false"}[status]
			rig.Equal(t, "probe", [2]any{response.Code, response.Body.String()},
				[2]any{status, `{"ok":` + ok + `,"routes":[{"name":"orders","state":"` + state + `","guard":"watching","holding":0}]}` + "\n"})
		}
		probe(503, "starting")
		rig.Must(t, s.Router.Pause("orders"))
		rig.Must(t, s.Run())
		probe(200, "paused")
		rig.Must(t, s.Router.Resume("orders"))
		probe(200, "consuming")

		d.down.Store(true)
		rig.Must(t, (<-d.streams).Close())
		probe(503, "reconnecting")
		d.down.Store(false)
		s.AwaitLog("reconnected", 1)
		probe(200, "consuming")

		s.Stop()
		probe(503, "stopped")
		rig.ErrorHas(t, s.Router.Pause("order"), `no route is named "order"`, `"orders"`)
	})
}

func TestRouteOutlivesHandlersThatIgnoreTheirContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, stuck := newBroker(t), make(chan struct{})
		defer close(stuck)
		s := rig.Start(t, broker, router.Route{Topic: "orders", Concurrency: 2, Timeout: time.Second, Retry: rig.Quick}, func(msg *message.Message) error {
			if msg.UUID != "healthy" {
				<-stuck
			}
			return nil
		})
		rig.Publish(t, broker, "orders", "a", "b", "healthy")
		rig.Equal(t, "handled", s.AwaitParked(2).Handled, []string{"healthy"})
	})
}
