package rig

import (
	"context"
	"log/slog"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
)

// NoLog discards everything.
var NoLog = slog.New(slog.DiscardHandler)

// RunStock runs one handler on a stock Watermill router, until stop or the end of the test.
func RunStock(
	tb testing.TB, middleware message.HandlerMiddleware, subscriber message.Subscriber, topic string, handler func(*message.Message) error,
) (stop func()) {
	tb.Helper()
	stock := message.NewDefaultRouter(nil)
	stock.AddMiddleware(middleware)
	stock.AddConsumerHandler("handler", topic, subscriber, handler)
	stopped := make(chan error, 1)
	go func() { stopped <- stock.Run(context.Background()) }()
	Receive(tb, "the stock router to start", stock.Running())
	stop = sync.OnceFunc(func() {
		Must(tb, stock.Close())
		Must(tb, Receive(tb, "the stock router to stop", stopped))
	})
	tb.Cleanup(stop)
	return stop
}
