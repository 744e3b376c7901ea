package triage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
)

// FindOptions narrow a search.
type FindOptions struct {
	// Queues are the parking queues to search, with their audit trails. The default is all.
	Queues []string
	// Redaction also keeps the audit trail from being searched by business id, which could be a hidden value.
	Redaction Redaction
	// Around, if set, runs each parking queue's scan, for a caller whose scans take turns.
	Around func(queue string, scan func() error) error
}

// Found says what happened to a message.
type Found struct {
	// Parked has its letters, up to 1,000.
	Parked []ParkedLetter `json:"parked"`
	// Changes are what operators did to it, oldest first.
	Changes []Change `json:"changes"`
	// Searched names the parking queues and audit trails that were read in full.
	Searched []string `json:"searched"`
	// Unseen says what else should have been read, and why it was not. Messages that are
	// ready, running or waiting for a retry are never read, and handled ones leave no record.
	Unseen []string `json:"unseen"`
}

// ParkedLetter is a letter with the queue that holds it.
type ParkedLetter struct {
	Queue  string            `json:"queue"`
	Letter deadletter.Letter `json:"letter"`
}

const maxFound = 1000

// Find searches the parking queues and the audit trail for a letter id, message id, trace
// id (or traceparent), business id or correlation id. It fails only if it can search nothing.
func Find(ctx context.Context, broker *brokers.Broker, id string, options FindOptions) (Found, error) {
	found := Found{Parked: []ParkedLetter{}, Changes: []Change{}, Searched: []string{}, Unseen: []string{}}
	if id == "" {
		return found, errors.New("the id to find is empty")
	}
	queues, trails, err := searchable(ctx, broker, options.Queues)
	if err != nil {
		return found, err
	}
	trace := strings.ToLower(id)
	if inner := traceOf(trace); inner != "" {
		trace = inner
	}
	conclude := func(queue string, err error) {
		if err != nil {
			found.Unseen = append(found.Unseen, fmt.Sprintf("%s: %v", queue, err))
		} else {
			found.Searched = append(found.Searched, queue)
		}
	}
	// The trail has only a letter's latest trace, so the ids of parked letters are followed into it.
	aliases := map[string]bool{id: true}
	search := func(queue string) error {
		return browse(ctx, broker, queue, Filter{}, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
			if !isKnownAs(letter, id, trace) {
				return nil
			}
			if len(found.Parked) == maxFound {
				return fmt.Errorf("stopped after %d letters", maxFound)
			}
			if hidden := options.Redaction.Apply(letter); isKnownAs(&hidden, id, trace) {
				found.Parked, aliases[letter.MessageID] = append(found.Parked, ParkedLetter{queue, hidden}), letter.MessageID != ""
			}
			return nil
		})
	}
	for _, queue := range queues {
		if options.Around != nil {
			conclude(queue, options.Around(queue, func() error { return search(queue) }))
		} else {
			conclude(queue, search(queue))
		}
	}
	for _, trail := range trails {
		changes, err := readTrail(ctx, broker, trail, func(l *ChangedLetter) bool {
			return l.ID == id || aliases[l.MessageID] || l.BusinessID == id && options.Redaction.IsZero() || l.TraceID == trace
		})
		conclude(trail, err)
		found.Changes = append(found.Changes, slices.DeleteFunc(changes, func(change Change) bool { return len(change.Letters) == 0 })...)
	}
	found.Changes = arrange(found.Changes, options.Redaction)
	return found, ctx.Err()
}

func isKnownAs(letter *deadletter.Letter, id, trace string) bool {
	properties := &letter.Message.Properties
	return letter.ID == id || letter.MessageID == id || letter.BusinessID == id || properties.MessageID == id ||
		properties.CorrelationID == id || letter.Message.Headers.Text("correlation_id") == id || slices.Contains(traceIDs(letter), trace)
}

func searchable(ctx context.Context, broker *brokers.Broker, named []string) (queues, trails []string, err error) {
	if len(named) > 0 {
		for _, queue := range named {
			trails = append(trails, trailOf(queue))
		}
		return slices.Compact(slices.Sorted(slices.Values(named))), slices.Compact(slices.Sorted(slices.Values(trails))), nil
	}
	all, err := allQueues(ctx, broker)
	for i := range all {
		if holdsLetters(&all[i]) {
			queues = append(queues, all[i].Name)
		}
	}
	return queues, trailsAmong(all), err
}
