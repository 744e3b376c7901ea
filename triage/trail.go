package triage

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// AuditOptions select changes from the audit trail.
type AuditOptions struct {
	// Queue is a parking queue or a subscription, which share a trail if one is named
	// <the other>.dlq. Empty means every trail.
	Queue         string
	Since, Before time.Time
	// Letters fills in each change's Letters, which can be many.
	Letters bool
	// Redaction applies to edited letters' originals. It also hides filters' texts, and business ids.
	Redaction Redaction
}

// Audit returns the recorded changes, oldest first. With an error it returns those that it could read.
func Audit(ctx context.Context, broker *brokers.Broker, options AuditOptions) ([]Change, error) {
	trails := []string{trailOf(options.Queue)}
	if options.Queue == "" {
		all, err := allQueues(ctx, broker)
		if err != nil {
			return nil, err
		}
		trails = trailsAmong(all)
	}
	var changes []Change
	var errs []error
	for _, trail := range trails {
		read, err := readTrail(ctx, broker, trail, func(*ChangedLetter) bool { return options.Letters })
		changes, errs = append(changes, read...), append(errs, err)
	}
	period := Filter{Since: options.Since, Before: options.Before}
	changes = slices.DeleteFunc(changes, func(change Change) bool { return !period.covers(change.At) })
	return arrange(changes, options.Redaction), cmp.Or(errs...)
}

func trailsAmong(queues []driver.Queue) (trails []string) {
	for _, queue := range queues {
		if strings.HasSuffix(queue.Name, trailSuffix) {
			trails = append(trails, queue.Name)
		}
	}
	return trails
}

func arrange(changes []Change, redaction Redaction) []Change {
	for i := range changes {
		if original := changes[i].Original; original != nil && !redaction.IsZero() {
			changes[i].Original = new(redaction.parked(original))
		}
		if redaction.IsZero() {
			continue
		}
		// These may spell out a hidden value, and the message that would tell is not there.
		texts := []*string{&changes[i].Filter.Where, &changes[i].Filter.ErrorText}
		for j := range changes[i].Letters {
			texts = append(texts, &changes[i].Letters[j].BusinessID)
		}
		for _, text := range texts {
			if *text != "" {
				*text = Redacted
			}
		}
	}
	slices.SortFunc(changes, func(a, b Change) int { return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.ID, b.ID)) })
	return changes
}

func decodeRecord(message *deadletter.Envelope) (record auditRecord, readable bool) {
	err := json.Unmarshal(message.Payload, &record)
	return record, err == nil && record.Version == 1 && record.ID != ""
}

// readTrail adds up a trail's records, which may come in any order. A trail that does not exist is empty.
func readTrail(ctx context.Context, broker *brokers.Broker, trail string, keep func(*ChangedLetter) bool) (changes []Change, err error) {
	type recordID struct {
		change string
		number int
	}
	indexes, seen, unreadable := map[string]int{}, map[recordID]bool{}, 0
	err = scan(ctx, broker, trail, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		for i := range page {
			record, readable := decodeRecord(&page[i])
			id := recordID{record.ID, record.Number}
			if !readable {
				unreadable++
			}
			if !readable || seen[id] {
				continue
			}
			seen[id] = true
			if _, known := indexes[record.ID]; !known {
				indexes[record.ID] = len(changes)
				changes = append(changes, Change{ID: record.ID, At: record.At, Who: record.Who, Action: record.Action, Queue: record.Queue})
			}
			changes[indexes[record.ID]].absorb(&record, keep)
		}
		return nil, nil
	})
	if errors.Is(err, brokers.ErrQueueNotFound) {
		return nil, nil
	}
	if err == nil && unreadable > 0 {
		err = fmt.Errorf("%w: %d records in %q are damaged, or from a later Tailrace", brokers.ErrIncomplete, unreadable, trail)
	}
	return changes, err
}

func (c *Change) absorb(record *auditRecord, keep func(*ChangedLetter) bool) {
	if record.Number == 1 {
		c.Filter, c.Detail, c.Original = record.Filter, record.Detail, record.Original
	}
	if record.Outcome != "" {
		c.Outcome, c.EndedAt = record.Outcome, record.EndedAt
	}
	c.Count += record.Count
	for i := range record.Letters {
		if keep(&record.Letters[i]) {
			c.Letters = append(c.Letters, record.Letters[i])
		}
	}
}

// ForgetChanges removes the changes that began before a time from a queue's audit
// trail, which nothing else ever shortens. It returns how many, and is recorded itself.
func ForgetChanges(ctx context.Context, broker *brokers.Broker, queue string, before time.Time, operator Operator) (forgotten int, err error) {
	audit, err := operator.begin(ctx, broker, Change{Action: "forget", Queue: queue, Filter: Filter{Before: before}})
	if err != nil {
		return 0, err
	}
	ids := map[string]bool{}
	err = scan(ctx, broker, trailOf(queue), driver.Take, func(page []deadletter.Envelope) (old []int, _ error) {
		for i := range page {
			if record, readable := decodeRecord(&page[i]); readable && record.At.Before(before) && record.ID != audit.head.ID {
				old, ids[record.ID] = append(old, i), true
			}
		}
		return old, nil
	})
	return len(ids), audit.end(ctx, fmt.Sprint("forgot ", len(ids)), err)
}
