package middleware

import (
	"fmt"
	"runtime/debug"

	"github.com/ThreeDotsLabs/watermill/message"
)

// PanicError is a handler's panic. It is permanent unless a rule says otherwise.
type PanicError struct {
	Value any
	Stack string
}

func (e *PanicError) Error() string { return fmt.Sprint("panic: ", e.Value) }

func newPanicError(value any) *PanicError {
	return &PanicError{Value: value, Stack: string(debug.Stack())}
}

// Recover turns a handler's panic into a [PanicError]. It belongs inside Retry and Poison.
func Recover(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		defer func() {
			if value := recover(); value != nil {
				outputs, err = nil, newPanicError(value)
			}
		}()
		return h(msg)
	}
}
