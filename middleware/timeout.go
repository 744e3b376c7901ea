package middleware

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// abandonAfter is how long a handler has to notice that its context has ended.
const abandonAfter = time.Second

// Timeout ends the handler's context after limit. A handler that has not
// returned a second later is abandoned: the attempt fails, and its goroutine is
// left to finish by itself. Timeout recovers panics, as [Recover] does, and
// belongs inside Retry.
func Timeout(limit time.Duration) message.HandlerMiddleware {
	return func(h message.HandlerFunc) message.HandlerFunc {
		h = Recover(h)
		return func(msg *message.Message) ([]*message.Message, error) {
			parent := msg.Context()
			ctx, cancel := context.WithTimeout(parent, limit)
			defer cancel()
			msg.SetContext(ctx)

			finished := make(chan result, 1)
			go run(h, msg, finished)
			outcome, returned := await(ctx, finished)
			if !returned { // msg still belongs to the handler.
				return nil, fmt.Errorf("the handler ignored its context and was abandoned: %w", ctx.Err())
			}
			msg.SetContext(parent)
			for _, output := range outcome.outputs {
				if output != nil && output != msg {
					outliveAttempt(output)
				}
			}
			return outcome.outputs, outcome.err
		}
	}
}

type result struct {
	outputs []*message.Message
	err     error
}

func run(h message.HandlerFunc, msg *message.Message, finished chan<- result) {
	var outcome result
	returned := false
	defer func() {
		if !returned {
			outcome.err = newPanicError("the handler called runtime.Goexit")
		}
		finished <- outcome
	}()
	outcome.outputs, outcome.err = h(msg)
	returned = true
}

func await(ctx context.Context, finished <-chan result) (outcome result, returned bool) {
	select {
	case outcome = <-finished:
		return outcome, true
	case <-ctx.Done():
	}
	select {
	case outcome = <-finished:
		return outcome, true
	case <-time.After(abandonAfter):
		return result{}, false
	}
}

// outliveAttempt keeps an output publishable after the attempt's context, which
// handlers commonly pass on, has ended.
func outliveAttempt(output *message.Message) {
	if ctx := output.Context(); ctx.Done() != nil {
		output.SetContext(context.WithoutCancel(ctx))
	}
}
