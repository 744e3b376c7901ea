package middleware

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Emit adds messages to the attempt's outputs. They are published only if the
// handler succeeds, and failing to publish them fails the attempt. It needs
// [Outputs], which every route has.
func Emit(ctx context.Context, topic string, messages ...*message.Message) error {
	box, ok := ctx.Value(outboxKey{}).(*outbox)
	if !ok {
		return Permanent(errors.New("middleware.Emit needs a handler's context, under a route or the Outputs middleware"))
	}
	return box.add(topic, messages)
}

// Outputs publishes what the handler returns or emits, inside the retry
// boundary. A stock router publishes after all middleware, where a failure is
// neither counted nor ever parked. Returned messages go to the topic that the
// handler was added with.
func Outputs(publisher message.Publisher) message.HandlerMiddleware {
	return func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			box := &outbox{Context: msg.Context(), publisher: publisher}
			msg.SetContext(box)
			returned, err := callChecked(h, msg)
			if len(returned) > 0 {
				err = box.add(message.PublishTopicFromCtx(box), returned)
			}
			batches := box.seal()
			if err != nil {
				return nil, err
			}
			for _, batch := range batches {
				if err := batch.publish(box.Context, box.publisher); err != nil {
					return nil, err
				}
			}
			return nil, nil
		}
	}
}

type outboxKey struct{}

type outbox struct {
	context.Context //nolint:containedctx // It is a context.

	mu      sync.Mutex
	batches []batch
	sealed  bool
	// publisher may change until the box is sealed.
	publisher message.Publisher
}

type batch struct {
	topic    string
	messages []*message.Message
}

func (o *outbox) Value(key any) any {
	if key == (outboxKey{}) {
		return o
	}
	return o.Context.Value(key)
}

func (o *outbox) add(topic string, messages []*message.Message) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch last := len(o.batches) - 1; {
	case o.sealed:
		return errors.New("the attempt is over, and takes no more outputs")
	case len(messages) == 0:
	case topic == "":
		return Permanent(errors.New("an output has no topic"))
	case slices.Contains(messages, nil):
		return Permanent(fmt.Errorf("an output for %q is nil", topic))
	case last >= 0 && o.batches[last].topic == topic:
		o.batches[last].messages = append(o.batches[last].messages, messages...)
	default:
		o.batches = append(o.batches, batch{topic, slices.Clone(messages)})
	}
	return nil
}

// redirect lets the outputs join a transaction.
func (o *outbox) redirect(change func(message.Publisher) message.Publisher) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.sealed {
		o.publisher = change(o.publisher)
	}
}

func (o *outbox) seal() []batch {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sealed = true
	return o.batches
}

// publish uses the delivery's lifetime, since the attempt's has ended by now.
func (b batch) publish(ctx context.Context, publisher message.Publisher) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = newPanicError(value)
		}
	}()
	for i, output := range b.messages {
		b.messages[i] = output.Copy()
		b.messages[i].SetContext(valuesOf{ctx, output.Context()})
	}
	if err := publisher.Publish(b.topic, b.messages...); err != nil {
		return fmt.Errorf("cannot publish outputs: %w", err)
	}
	return nil
}

// valuesOf is a context with the lifetime of one and the values of another.
type valuesOf struct {
	context.Context                 //nolint:containedctx // It is a context.
	values          context.Context //nolint:containedctx // It is a context.
}

func (c valuesOf) Value(key any) any {
	if value := context.WithoutCancel(c.values).Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}
