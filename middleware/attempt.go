package middleware

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"strings"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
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
	// envelope is nil for a message from a stock subscriber, whose original then stands for it.
	envelope *deadletter.Envelope
	original *message.Message
	// journey is valid until the attempt ends, which the context may outlive.
	journey *journey
	// ending is what waits for the attempt's outcome, or attemptOver.
	ending atomic.Pointer[ending]
}

// ending learns of an attempt's outcome, once its outputs are published. It may still turn a success into a failure.
type ending struct {
	end  func(unpublished []*message.Message, err error) error
	next *ending
}

var attemptOver = new(ending)

// atEnd reports whether the attempt is still going, so that end will be called.
func (c *attemptContext) atEnd(end func(unpublished []*message.Message, err error) error) bool {
	for {
		next := c.ending.Load()
		if next == attemptOver {
			return false
		}
		if c.ending.CompareAndSwap(next, &ending{end, next}) {
			return true
		}
	}
}

func (c *attemptContext) end(outputs []*message.Message, err error) ([]*message.Message, error) {
	for e := c.ending.Swap(attemptOver); e != nil && e != attemptOver; e = e.next {
		if failure := e.end(outputs, err); failure != nil {
			outputs, err = nil, failure
		}
	}
	return outputs, err
}

func (c *attemptContext) Value(key any) any {
	switch key.(type) {
	case attemptKey:
		return c
	case intake.EnvelopeKey:
		if c.envelope == nil {
			return new(convert.ToEnvelope(c.original))
		}
		return c.envelope
	case intake.DeliveryKey:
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
	if len(j.msg.Metadata) > 0 {
		msg.Metadata = maps.Clone(j.msg.Metadata)
		maps.DeleteFunc(msg.Metadata, func(name, _ string) bool { return strings.HasPrefix(name, "tailrace-") })
	}
	current := &attemptContext{
		Context: ctx, original: j.msg, journey: j,
		attempt: Attempt{int(j.letter.Attempts) + 1, maxAttempts, j.letter.Replays, j.letter.Error},
	}
	if len(j.letter.History) > 0 { // A death may have told how it was first addressed.
		current.envelope = new(j.letter.Message)
	} else if j.delivery != nil {
		current.envelope = &j.delivery.Message
	}
	msg.SetContext(current)
	return current.end(callChecked(h, msg))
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
