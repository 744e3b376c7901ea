package pubsub

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/convert"
)

// ackGrace lets a transport act on the last acknowledgements, for which Watermill has no receipt.
const ackGrace = 100 * time.Millisecond

type stream struct {
	messages <-chan *message.Message
	live     context.Context //nolint:containedctx // It is the stream's lifetime.
	end      context.CancelCauseFunc
	settled  chan struct{}

	mu      sync.Mutex
	window  int
	lent    map[uint64]*message.Message
	lastTag uint64
	ackedAt time.Time
}

func (t *transport) Consume(_ context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	subscriber, err := t.subscriber(sub)
	if err != nil {
		return nil, err
	}
	if t.open.Err() != nil {
		return nil, driver.ErrClosed
	}
	s := &stream{window: window, lent: map[uint64]*message.Message{}, settled: make(chan struct{}, 1)}
	s.live, s.end = context.WithCancelCause(context.Background())
	if s.messages, err = subscriber.Subscribe(s.live, sub.Topic); err != nil {
		s.end(err)
		return nil, err
	}
	unlink := context.AfterFunc(t.open, func() { s.end(driver.ErrClosed) })
	context.AfterFunc(s.live, func() { unlink() })
	return s, nil
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	for s.live.Err() == nil {
		messages := s.messages
		s.mu.Lock()
		if len(s.lent) >= s.window {
			messages = nil
		}
		s.mu.Unlock()
		select {
		case msg, open := <-messages:
			if open {
				return s.lend(msg), nil
			}
			s.end(errors.New("the subscriber closed its channel"))
		case <-s.settled:
		case <-s.live.Done():
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
	return driver.Delivery{}, context.Cause(s.live)
}

func (s *stream) lend(msg *message.Message) driver.Delivery {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastTag++
	s.lent[s.lastTag] = msg
	delivery := driver.Delivery{Message: convert.ToEnvelope(msg), Tag: s.lastTag}
	// A context that has ended on arrival is the publisher's, and says nothing about this delivery.
	if ctx := msg.Context(); ctx.Err() == nil {
		delivery.Revoked = ctx
	}
	return delivery
}

func (s *stream) Resize(_ context.Context, window int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window = window
	return nil
}

func (s *stream) Ack(tag uint64)     { s.settle(tag).Ack() }
func (s *stream) Release(tag uint64) { s.settle(tag).Nack() }

func (s *stream) settle(tag uint64) *message.Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	msg := s.lent[tag]
	delete(s.lent, tag)
	s.ackedAt = time.Now()
	select {
	case s.settled <- struct{}{}:
	default:
	}
	return msg
}

func (s *stream) Lost() bool { return s.live.Err() != nil }

func (s *stream) Close() error {
	s.mu.Lock()
	grace := time.Until(s.ackedAt.Add(ackGrace))
	for _, msg := range s.lent {
		defer msg.Nack() // once the subscription has ended, so that it is not delivered here again
	}
	s.mu.Unlock()
	time.Sleep(grace)
	s.end(driver.ErrClosed)
	return nil
}
