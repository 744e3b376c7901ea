package triage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// This file finds the places where a canary's failure would show.

// lookOut follows the journals of the subscriptions that the targets reach, and notes where they may park.
func (c *canaryWatch) lookOut(ctx context.Context) error {
	journal, hasJournals := c.broker.Driver().(driver.Journal)
	for _, l := range c.lanes {
		reached := []driver.Queue{{Name: l.name, ParksIn: l.parksIn}}
		if !l.observable {
			reached = nil
		}
		if l.parksIn != "" {
			c.elsewhere[l.parksIn] = -1
		}
		if chosen := c.options.To+c.options.ToTopic != ""; l.topic || chosen && l.parksIn == "" {
			all, err := allQueues(ctx, c.broker)
			if err != nil && chosen { // Sent to their origin, they would at least come back here.
				return fmt.Errorf("a canary needs to see where %q parks its letters, or must be turned off: %w", l.name, err)
			}
			reached = append(reached, c.survey(l, all)...)
		}
		for _, queue := range reached {
			if hasJournals && !slices.Contains(l.journals, queue.Name) && c.isSubscription(ctx, &queue) {
				l.journals = append(l.journals, queue.Name)
				c.inbox.Follow(journal, queue.Name)
			}
		}
	}
	delete(c.elsewhere, c.queue)
	return nil
}

// survey notes every parking queue, and returns the queues that are named as a topic's groups are.
func (c *canaryWatch) survey(l *lane, all []driver.Queue) (groups []driver.Queue) {
	for _, queue := range all {
		if _, known := c.elsewhere[queue.Name]; holdsLetters(&queue) && !known {
			c.elsewhere[queue.Name] = queue.Depth
		} else if l.topic && !queue.Parking && strings.HasPrefix(queue.Name, l.name+".") {
			groups = append(groups, queue)
		}
	}
	return groups
}

func (c *canaryWatch) isSubscription(ctx context.Context, queue *driver.Queue) bool {
	if checker, ok := c.broker.Driver().(driver.SubscriptionChecker); ok {
		return checker.IsSubscription(ctx, queue.Name)
	}
	return queue.ParksIn != ""
}

// countReturns counts, by batch, the sent letters that are parked again: here, or in another queue that has changed.
func (c *canaryWatch) countReturns(ctx context.Context) (map[*batch]int, error) {
	returned, err := c.returnsIn(ctx, c.queue)
	for queue, before := range c.elsewhere {
		if err != nil {
			break
		}
		var now driver.Queue
		if now, err = describeQueue(ctx, c.broker, queue); errors.Is(err, driver.ErrQueueNotFound) {
			err = nil
		} else if err == nil && (now.Depth != before || now.Partial) {
			var there map[*batch]int
			there, err = c.returnsIn(ctx, queue)
			for b, n := range there {
				returned[b] = max(returned[b], n) // Several groups may park the same letter.
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot tell whether the canaries came back: %w", err)
	}
	return returned, nil
}

func (c *canaryWatch) returnsIn(ctx context.Context, queue string) (returned map[*batch]int, err error) {
	const clockSkew = 5 * time.Second
	err = c.insist(ctx, func() error {
		returned = map[*batch]int{}
		seen := map[contentKey]int32{}
		return browse(ctx, c.broker, queue, Filter{}, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
			content := contentOf(&letter.Message)
			b := c.sentBy[content]
			if b == nil {
				return nil
			}
			// Here the plan has counted what was there before. Elsewhere only its time can tell.
			isNew := letter.LastFailedAt.IsZero() || letter.LastFailedAt.After(c.started.Add(-clockSkew))
			if seen[content]++; queue == c.queue && seen[content] > c.contents[content] || queue != c.queue && isNew {
				returned[b]++
			}
			return nil
		})
	})
	return returned, err
}
