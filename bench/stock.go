package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
)

// stockRouter is Watermill's, with the middleware that does Tailrace's job.
func (t *trial) stockRouter(publisher message.Publisher, parking string) *message.Router {
	r := message.NewDefaultRouter(nil)
	if t.poison {
		r.AddMiddleware(t.countParked)
	}
	r.AddMiddleware(get(stock.PoisonQueue(publisher, parking)))
	if !t.poison {
		r.AddMiddleware(stock.Retry{MaxRetries: 4, InitialInterval: retryWait, MaxInterval: time.Minute, Multiplier: 5}.Middleware)
	}
	if shape.traced {
		r.AddMiddleware(traceStock)
	}
	r.AddMiddleware(stock.Recoverer)
	return r
}

func (t *trial) runStockRouter(publisher message.Publisher, subscriber message.Subscriber, topic string, subscribers int) float64 {
	r := t.stockRouter(publisher, topic+".dlq")
	for i := range subscribers {
		r.AddConsumerHandler(fmt.Sprint(i), topic, subscriber, t.handleMessage)
	}
	defer runStock(r)()
	return t.rate()
}

func runStock(r *message.Router) (stop func()) {
	var running sync.WaitGroup
	running.Go(func() { must(r.Run(context.Background())) })
	return func() {
		_ = r.Close() // It fails only if a handler is still waiting for its retry.
		running.Wait()
	}
}

func (t *trial) countParked(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		_, err := h(msg)
		if err == nil {
			t.count()
		}
		return nil, err
	}
}
