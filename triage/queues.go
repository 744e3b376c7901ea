package triage

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
)

// ParkingQueue is a parking queue with the work that leads to it.
type ParkingQueue struct {
	Name  string `json:"name"`
	Depth int    `json:"depth"`
	// Partial is set while Depth leaves out the letters that someone is reading.
	Partial bool `json:"partial,omitempty"`
	// Waiting counts its subscriptions' retries that are not yet due.
	Waiting int `json:"waiting"`
	// Subscriptions are the queues that are known, or named as if, to park in it.
	Subscriptions []Subscription `json:"subscriptions"`
}

// Subscription is a work queue.
type Subscription struct {
	Name    string `json:"name"`
	Ready   int    `json:"ready"`
	Waiting int    `json:"waiting"`
	Paused  bool   `json:"paused"`
}

func allQueues(ctx context.Context, broker *brokers.Broker) ([]driver.Queue, error) {
	inspector, err := capability[driver.Inspector](broker, "list its queues")
	if err != nil {
		return nil, err
	}
	all, err := inspector.Queues(ctx)
	slices.SortFunc(all, func(a, b driver.Queue) int { return cmp.Compare(a.Name, b.Name) })
	return all, err
}

func describeQueue(ctx context.Context, broker *brokers.Broker, name string) (driver.Queue, error) {
	inspector, err := capability[driver.Inspector](broker, "count a queue's messages")
	if err != nil {
		return driver.Queue{}, err
	}
	return inspector.Queue(ctx, name)
}

func holdsLetters(queue *driver.Queue) bool {
	return queue.Parking && !strings.HasSuffix(queue.Name, trailSuffix)
}

// Queues returns the parking queues that the broker has, by name. It reads no letter.
func Queues(ctx context.Context, broker *brokers.Broker) ([]ParkingQueue, error) {
	all, err := allQueues(ctx, broker)
	if err != nil {
		return nil, err
	}
	parksIn, unattached := map[string][]Subscription{}, map[string][]Subscription{}
	for _, queue := range all {
		sub := Subscription{Name: queue.Name, Ready: queue.Depth, Waiting: queue.Waiting}
		if queue.ParksIn != "" {
			parksIn[queue.ParksIn] = append(parksIn[queue.ParksIn], sub)
		} else if !queue.Parking {
			unattached[queue.Name] = []Subscription{sub}
		}
	}
	parking := []ParkingQueue{}
	for _, queue := range all {
		if !holdsLetters(&queue) {
			continue
		}
		found := ParkingQueue{Name: queue.Name, Depth: queue.Depth, Partial: queue.Partial, Subscriptions: []Subscription{}}
		for _, sub := range slices.Concat(parksIn[queue.Name], unattached[conventionalOwner(queue.Name)]) {
			found.Subscriptions, found.Waiting = append(found.Subscriptions, sub), found.Waiting+sub.Waiting
		}
		parking = append(parking, found)
	}
	return parking, readSwitches(ctx, broker, parking)
}

func readSwitches(ctx context.Context, broker *brokers.Broker, parking []ParkingQueue) error {
	pauser, ok := broker.Driver().(driver.Pauser)
	if !ok {
		return nil
	}
	const atOnce = 8
	var asking errgroup.Group
	asking.SetLimit(atOnce)
	for _, queue := range parking {
		for i := range queue.Subscriptions {
			asking.Go(func() (err error) {
				sub := &queue.Subscriptions[i]
				if sub.Paused, err = pauser.Paused(ctx, sub.Name); err != nil {
					return fmt.Errorf("cannot tell whether %q is paused: %w", sub.Name, err)
				}
				return nil
			})
		}
	}
	return asking.Wait()
}

// SetPaused pauses or resumes a subscription, named by its queue, in every replica
// within a few seconds. Replicas that start later obey it too. Running handlers finish.
func SetPaused(ctx context.Context, broker *brokers.Broker, subscription string, paused bool, operator Operator) error {
	pauser, err := capability[driver.Pauser](broker, "pause a subscription")
	if err != nil {
		return err
	}
	if _, err := describeQueue(ctx, broker, subscription); err != nil { // A typo must not start an audit trail.
		return err
	}
	action := "resume"
	if paused {
		action = "pause"
	}
	return operator.record(ctx, broker, Change{Action: action, Queue: subscription}, func() error {
		return pauser.SetPaused(ctx, subscription, paused)
	})
}
