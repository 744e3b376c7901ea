package middleware

import (
	"bytes"
	"context"
	"errors"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// Attempt tells a handler where its message stands.
type Attempt struct {
	// Number is 1 on the first attempt, and again after a replay.
	Number int
	// Max is the policy's MaxAttempts.
	Max int
	// Replays counts how often an operator has sent the message back.
	Replays int
	// LastError is from the latest failed attempt. It is zero if there was none.
	LastError deadletter.Error
}

// IsLast reports whether a failure now would park the message.
func (a Attempt) IsLast() bool { return a.Number >= a.Max }

// AttemptFrom returns the attempt that a handler's context belongs to. Outside
// Retry, as in a handler's unit test, it is the first of one.
func AttemptFrom(ctx context.Context) Attempt {
	if current, ok := ctx.Value(attemptKey{}).(*attemptContext); ok {
		return current.attempt
	}
	return Attempt{Number: 1, Max: 1}
}

type attemptKey struct{}

type attemptContext struct {
	context.Context //nolint:containedctx // It is a context.
	attempt         Attempt
	envelope        *deadletter.Envelope
	delivery        *intake.Delivery
}

func (c *attemptContext) Value(key any) any {
	switch key {
	case attemptKey{}:
		return c
	case intake.EnvelopeKey{}:
		return c.envelope
	case intake.DeliveryKey{}:
		// A handler may pass its context on to other messages, which must not be taken for this one.
		return nil
	default:
		return c.Context.Value(key)
	}
}

// runAttempt runs the handler on a copy of the message, so that nothing it does
// can settle the original or change what a later attempt sees.
func runAttempt(ctx context.Context, h message.HandlerFunc, j *journey, maxAttempts int) ([]*message.Message, error) {
	if j.delivery != nil && j.delivery.DecodeErr != nil {
		return nil, BadPayload(j.delivery.DecodeErr)
	}
	msg := message.NewMessage(j.msg.UUID, bytes.Clone(j.msg.Payload))
	for name, value := range j.msg.Metadata {
		if !strings.HasPrefix(name, "tailrace-") {
			msg.Metadata[name] = value
		}
	}
	msg.SetContext(&attemptContext{
		Context:  ctx,
		attempt:  Attempt{int(j.letter.Attempts) + 1, maxAttempts, j.letter.Replays, j.letter.Error},
		envelope: &j.letter.Message,
		delivery: j.delivery,
	})
	return callChecked(h, msg)
}

var errNacked = errors.New("the handler called Nack")

// callChecked turns a Nack into a failure, and drops the outputs of a failure.
func callChecked(h message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	outputs, err := h(msg)
	if err != nil {
		return nil, err
	}
	select {
	case <-msg.Nacked():
		return nil, errNacked
	default:
		return outputs, nil
	}
}

// freeWorker lets the next handler start while this one's outputs, retry or
// letter wait for their confirm.
func freeWorker(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		if current, ok := msg.Context().Value(attemptKey{}).(*attemptContext); ok && current.delivery != nil {
			defer current.delivery.FreeWorker()
		}
		return h(msg)
	}
}
