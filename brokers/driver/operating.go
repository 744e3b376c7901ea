package driver

import "context"

// This file has the optional interfaces that serve an operator's tools.

// Inspector is a Driver that can describe its queues by name alone. Its calls
// read no message, so they cost far less than a scan.
type Inspector interface {
	// Queue describes a work or parking queue, which need not be Tailrace's.
	// For a missing one it wraps ErrQueueNotFound.
	Queue(ctx context.Context, name string) (Queue, error)
	// Queues describes every work and parking queue, in any order. It leaves out
	// what serves them, such as waiting rooms and journals.
	Queues(ctx context.Context) ([]Queue, error)
}

// Queue is a queue at one moment.
type Queue struct {
	Name string
	// Parking is set if the queue holds letters: by the broker's knowledge, or
	// else by [deadletter.IsParkingName].
	Parking bool
	// Depth counts a parking queue's letters, or a work queue's ready messages.
	Depth int
	// Partial is set while Depth leaves out the letters that someone's scan holds.
	Partial bool
	// Waiting counts a work queue's retries that are not yet due. Only Queues need fill it in.
	Waiting int
	// Limit is the depth past which the queue drops or refuses messages. Zero means none.
	Limit int
	// LimitUnknown is set if a limit could exist that the driver cannot see.
	LimitUnknown bool
	// ParksIn names a work queue's parking queue, if that is known.
	ParksIn string
}

// SubscriptionChecker is a Driver that can also send to work queues which are not
// subscriptions, and so must not be given a journal.
type SubscriptionChecker interface {
	// IsSubscription is false if it cannot tell.
	IsSubscription(ctx context.Context, queue string) bool
}

// Pauser is a Driver that keeps a switch for each subscription, which all its
// replicas read. The switch lasts until it is changed, with or without consumers.
type Pauser interface {
	// SetPaused wraps ErrQueueNotFound unless queue is a subscription's work queue.
	SetPaused(ctx context.Context, queue string, paused bool) error
	// Paused is asked by every route every few seconds, so it must be cheap, and
	// leave nothing in the broker's log. A switch that was never set is off.
	Paused(ctx context.Context, queue string) (bool, error)
}

// Drainer is a Driver that can hand over all of a subscription's unfinished work.
type Drainer interface {
	// Drain is Consume, but also delivers the retries that are not yet due, at once.
	// It declares nothing, and sub.RetryWaits may be empty. Those that are not
	// acknowledged may then come early: their headers still say when they are due.
	Drain(ctx context.Context, sub Subscription, window int) (Stream, error)
}

// Examiner is a Driver that can check its broker's settings for ways to lose or loop a message.
type Examiner interface {
	Examine(ctx context.Context) ([]Finding, error)
}

// Finding is a hole in a failure path.
type Finding struct {
	// Check names the kind of hole, in lower case with hyphens, such as "retention".
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	// Subject is the queue, exchange, policy or setting that it is about.
	Subject string `json:"subject"`
	// Problem says what can go wrong.
	Problem string `json:"problem"`
	// Fix is a command to paste, with every name quoted, or else a sentence.
	Fix string `json:"fix"`
}

// Severity ranks findings.
type Severity string

// The severities.
const (
	SeverityError   Severity = "error"   // messages are lost, or loop, in ordinary operation
	SeverityWarning Severity = "warning" // they are in a failure, or a setting does not do what it seems to
	SeverityNote    Severity = "note"    // a risk that a client cannot check, or that no setting removes; it fails nothing
)
