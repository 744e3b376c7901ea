// Package triage does an operator's work on parking queues, whoever filled them:
// it reads letters, groups them into causes, replays, discards, exports and moves
// them, and keeps an audit trail. The tailrace command and the web console are
// thin layers over it. It needs nothing but the broker.
package triage

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// errEnough ends a scan early, without failing it.
var errEnough = errors.New("the scan has seen enough")

// scan runs a driver's scan, which visit may end with errEnough.
func scan(ctx context.Context, broker *brokers.Broker, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	return without(errEnough, broker.Driver().Scan(ctx, queue, mode, visit))
}

// without removes one error from those that a driver joined, as it may also have failed to remove letters.
func without(unwanted, err error) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok && errors.Is(err, unwanted) {
		var rest []error
		for _, part := range joined.Unwrap() {
			rest = append(rest, without(unwanted, part))
		}
		return errors.Join(rest...)
	}
	if errors.Is(err, unwanted) {
		return nil
	}
	return err
}

// browse passes each matching letter to visit, with the message as it is parked.
func browse(ctx context.Context, broker *brokers.Broker, queue string, filter Filter, visit func(*deadletter.Letter, *deadletter.Envelope) error) error {
	matches, err := filter.Matcher()
	if err != nil {
		return err
	}
	seen := 0
	var letter deadletter.Letter
	return scan(ctx, broker, queue, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		for i := range page {
			if letter = deadletter.Read(page[i], queue); !matches(&letter) {
				continue
			}
			if err := visit(&letter, &page[i]); err != nil {
				return nil, err
			}
			if seen++; seen == filter.Limit {
				return nil, errEnough
			}
		}
		return nil, nil
	})
}

// Scan yields the matching letters that are in a parking queue at its start, and
// leaves them there. An error is the last thing that it yields. One that wraps
// [brokers.ErrIncomplete] means that it yielded all the letters that it could see.
func Scan(ctx context.Context, broker *brokers.Broker, queue string, filter Filter) iter.Seq2[deadletter.Letter, error] {
	return func(yield func(deadletter.Letter, error) bool) {
		stopped := false
		err := browse(ctx, broker, queue, filter, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
			if stopped = !yield(*letter, nil); stopped {
				return errEnough
			}
			return nil
		})
		if err != nil && !stopped {
			yield(deadletter.Letter{}, err)
		}
	}
}

// List collects what Scan yields. Use Scan for a queue that may not fit in memory.
func List(ctx context.Context, broker *brokers.Broker, queue string, filter Filter) ([]deadletter.Letter, error) {
	var letters []deadletter.Letter
	for letter, err := range Scan(ctx, broker, queue, filter) {
		if err != nil {
			return letters, err
		}
		letters = append(letters, letter)
	}
	return letters, nil
}

// capability returns the broker's driver as one of its optional interfaces.
func capability[T any](broker *brokers.Broker, what string) (T, error) {
	able, ok := broker.Driver().(T)
	if !ok {
		return able, fmt.Errorf("this broker cannot %s: %w", what, errors.ErrUnsupported)
	}
	return able, nil
}

// conventionalOwner returns the queue whose letters a parking queue holds, going by its name.
func conventionalOwner(parkingQueue string) string {
	return deadletter.Read(deadletter.Envelope{}, parkingQueue).Origin.Queue
}
