package middleware

import (
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// markedError carries a handler's own verdict on an error.
type markedError struct {
	err     error
	verdict Verdict
}

func (e *markedError) Error() string { return e.err.Error() }
func (e *markedError) Unwrap() error { return e.err }

func mark(err error, verdict Verdict) error {
	if err == nil {
		return nil
	}
	return &markedError{err, verdict}
}

// Permanent marks an error that cannot heal, so its message is parked at once.
// Like the other marks, it returns nil for nil.
func Permanent(err error) error {
	return mark(err, Verdict{Class: deadletter.ClassPermanent, Rule: ruleMarked})
}

// Transient marks an error that can heal, whatever the rules or inner marks say.
func Transient(err error) error {
	return mark(err, Verdict{Class: deadletter.ClassTransient, Rule: ruleMarked})
}

// RetryAfter marks a transient error whose next attempt waits for wait, of at
// most 7 days, in place of the policy's wait. It still spends an attempt.
func RetryAfter(err error, wait time.Duration) error {
	return mark(err, Verdict{Class: deadletter.ClassTransient, Rule: ruleMarked, RetryAfter: max(wait, 0)})
}

type badPayloadError struct{ err error }

func (e *badPayloadError) Error() string { return e.err.Error() }
func (e *badPayloadError) Unwrap() error { return e.err }

// BadPayload says that the message's own payload failed to decode or validate.
// That is permanent unless a mark inside err, or a rule, says otherwise.
func BadPayload(err error) error {
	if err == nil {
		return nil
	}
	return &badPayloadError{err}
}
