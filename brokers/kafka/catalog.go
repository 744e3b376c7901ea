package kafka

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// catalog is what this user can see of the cluster.
type catalog struct {
	topics        kadm.TopicDetails
	brokers       int
	subscriptions []driver.Subscription
	// parking has the queue's name for each parking topic that exists.
	parking map[string]string
}

func (c *catalog) has(name string) bool {
	detail, listed := c.topics[name]
	return listed && !isMissing(detail.Err)
}

func (c *catalog) forbids(name string, operation kadm.ACLOperation) bool {
	return topic{allowed: c.topics[name].AuthorizedOperations}.forbids(operation)
}

// catalog takes a few requests, however many topics there are.
func (k *kafka) catalog(ctx context.Context) (*catalog, error) {
	return despiteDeletions(func() (*catalog, error) {
		metadata, err := k.admin.Metadata(kadm.WithAuthorizedOps(ctx))
		if err != nil {
			return nil, k.orClosed(err)
		}
		c, controls := &catalog{topics: metadata.Topics, brokers: len(metadata.Brokers), parking: map[string]string{}}, kadm.TopicDetails{}
		park := func(queue string) {
			if c.has(escape(queue)) {
				c.parking[escape(queue)] = queue
			}
		}
		for name, detail := range c.topics {
			if strings.HasSuffix(name, controlSuffix) && !c.forbids(name, kadm.OpRead) {
				controls[name] = detail
			} else if hasParkingName(name) && !servesAnother(name) {
				park(name)
			}
		}
		summaries, err := k.controls.catchUp(ctx, k, controls)
		for name, known := range summaries {
			if known.Subscription != nil && c.has(replayTopic(known.Subscription.Queue)) {
				c.subscriptions = append(c.subscriptions, known.Subscription.subscription())
				park(known.Subscription.DeadLetterQueue)
			} else if known.Parking {
				park(strings.TrimSuffix(name, controlSuffix))
			}
		}
		for _, sub := range c.subscriptions {
			if !alwaysParks(sub.Queue) {
				delete(c.parking, escape(sub.Queue))
			}
		}
		return c, err
	})
}

// servesAnother tells error.orders.removed from a parking topic.
func servesAnother(name string) bool {
	if !strings.HasPrefix(name, "error.") {
		return false
	}
	helpers := append(retryTopics(driver.Subscription{RetryQueue: ".retry"}),
		replayTopic(""), removalsTopic(""), controlSuffix, journalTopic(driver.Subscription{}))
	return slices.ContainsFunc(helpers, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

// despiteDeletions starts a look at many topics again if one of them came or went meanwhile.
func despiteDeletions[T any](look func() (T, error)) (result T, err error) {
	for range 4 {
		if result, err = look(); !kerr.IsRetriable(err) {
			break
		}
	}
	return result, err
}

// adoptParking prepares a parking topic of which only the name is given, unless a subscription has another use for it.
func (k *kafka) adoptParking(ctx context.Context, queue string) error {
	name := escape(queue)
	if _, adopted := k.adopted.Load(name); adopted || alwaysParks(name) {
		return nil
	}
	// The rights to a control topic are optional.
	if known, _ := k.control(ctx, queue); !known.Parking || known.Subscription != nil {
		c, err := k.catalog(ctx)
		if err != nil {
			return err
		}
		parksHere := slices.ContainsFunc(c.subscriptions, func(sub driver.Subscription) bool { return parkingTopic(sub) == name })
		for _, sub := range c.subscriptions {
			own := append(consumedTopics(sub), escape(sub.Queue), journalTopic(sub), controlTopic(sub.Queue), removalsTopic(parkingTopic(sub)))
			if !parksHere && slices.Contains(own, name) {
				return fmt.Errorf("%q belongs to subscription %q, and is not a parking queue; try %q", queue, sub.Queue, sub.DeadLetterQueue)
			}
		}
		if _, err := k.ensure(ctx, name, keeping(1)); err != nil {
			return err
		}
		if c.parking[name] == "" && !hasParkingName(name) {
			_ = k.setControl(ctx, queue, "parking", control{Parking: true}) // Without the mark it is only missing from lists.
		}
	}
	k.adopted.Store(name, true)
	return nil
}
