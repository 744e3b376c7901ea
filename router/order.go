package router

import (
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/internal/intake"
)

// keyFunction returns what gives the key whose order a delivery keeps, or "".
func (r *Route) keyFunction() (func(*intake.Delivery, *message.Message) string, error) {
	switch own := r.Key; {
	case r.IgnoreKeys && (own != nil || r.Ordered):
		return nil, errors.New("IgnoreKeys cannot be combined with Key or Ordered")
	case r.Ordered && (own != nil || r.Concurrency > 1):
		return nil, errors.New("Ordered takes one message at a time, so it cannot be combined with Key or Concurrency")
	case r.Ordered:
		return func(*intake.Delivery, *message.Message) string { return "all" }, nil
	case r.IgnoreKeys:
		return func(*intake.Delivery, *message.Message) string { return "" }, nil
	default:
		return func(delivery *intake.Delivery, msg *message.Message) string {
			if len(delivery.Message.Key) > 0 || own == nil {
				return string(delivery.Message.Key)
			}
			defer func() { _ = recover() }() // A message too malformed to have a key must still reach its handler.
			return own(msg)
		}, nil
	}
}
