package router

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/middleware"
)

type validator interface{ Validate() error }

// JSON adapts a typed handler for [Router.Handle]. A payload that does not decode
// into T, that is null, or that T's Validate() error method refuses, is a
// permanent failure, and the handler is not called.
func JSON[T any](handler func(ctx context.Context, value T) error) func(*message.Message) error {
	return func(msg *message.Message) error {
		value, err := decode[T](msg.Payload)
		if err != nil {
			return middleware.BadPayload(err)
		}
		return handler(msg.Context(), value)
	}
}

func decode[T any](payload []byte) (value T, err error) {
	// .NET and Windows producers often start with a byte order mark.
	payload = bytes.TrimPrefix(payload, []byte("\uFEFF"))
	if string(bytes.TrimSpace(payload)) == "null" { // It would decode, into a zero T.
		return value, errors.New("cannot decode the payload: it is null")
	}
	if err := json.Unmarshal(payload, &value); err != nil {
		return value, fmt.Errorf("cannot decode the payload: %w", err)
	}
	checked, ok := any(&value).(validator)
	if !ok {
		checked, ok = any(value).(validator) // T is itself a pointer.
	}
	if ok {
		if err := checked.Validate(); err != nil {
			return value, fmt.Errorf("invalid payload: %w", err)
		}
	}
	return value, nil
}
