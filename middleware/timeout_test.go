package middleware_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

func TestAFinishedAttemptsContextStaysCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ended func() error
		_, err := middleware.Timeout(time.Second)(func(msg *message.Message) ([]*message.Message, error) {
			ended = msg.Context().Err
			return nil, nil
		})(message.NewMessage("m", nil))
		rig.Must(t, err)
		time.Sleep(time.Minute)
		rig.Equal(t, "error", ended(), context.Canceled)
	})
}

func TestAnAbandonedHandlersMessageIsLeftAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		msg, release := message.NewMessage("m", nil), make(chan struct{})
		_, err := middleware.Timeout(time.Second)(func(*message.Message) ([]*message.Message, error) {
			<-release
			return nil, nil
		})(msg)
		rig.ErrorHas(t, err, "abandoned")
		msg.SetContext(t.Context())
		close(release)
		synctest.Wait()
		rig.Equal(t, "it has the later context", msg.Context() == t.Context(), true)
	})
}
