// Package triage does an operator's work on a parking queue: it reads letters,
// and replays them. The tailrace command is a thin layer over it.
package triage

import (
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Filter selects letters. A letter must match every field that is set.
type Filter struct {
	// IDs are letter ids or message ids.
	IDs     []string
	Reasons []deadletter.Reason
}

func (f Filter) matcher() func(*deadletter.Letter) bool {
	ids := make(map[string]bool, len(f.IDs))
	for _, id := range f.IDs {
		ids[id] = id != "" // An empty id must not select every message that has none.
	}
	return func(letter *deadletter.Letter) bool {
		return (len(ids) == 0 || ids[letter.ID] || ids[letter.MessageID]) &&
			(len(f.Reasons) == 0 || slices.Contains(f.Reasons, letter.Reason))
	}
}

var errStopped = errors.New("the caller stopped the scan")

// Scan yields the matching letters that are in a parking queue at its start, and
// leaves them there. An error is the last thing that it yields.
func Scan(ctx context.Context, broker *brokers.Broker, queue string, filter Filter) iter.Seq2[deadletter.Letter, error] {
	return func(yield func(deadletter.Letter, error) bool) {
		matches, stopped := filter.matcher(), false
		err := broker.Driver().Scan(ctx, queue, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
			for _, message := range page {
				if letter := deadletter.Read(message, queue); matches(&letter) && !yield(letter, nil) {
					stopped = true
					return nil, errStopped
				}
			}
			return nil, nil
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
			return nil, err
		}
		letters = append(letters, letter)
	}
	return letters, nil
}
