package redis

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// subscription is the stored record by which a queue's name leads to its keys.
type subscription struct {
	Topic   string `json:"topic"`
	Group   string `json:"group"`
	ParksIn string `json:"parks_in"`
}

func readSubscription(queue, record string) (sub subscription, err error) {
	if record == "" {
		return sub, notFound(queue)
	}
	if err := json.Unmarshal([]byte(record), &sub); err != nil {
		return sub, fmt.Errorf("the record of the subscription %q is damaged: %w", queue, err)
	}
	return sub, nil
}

func (r *redis) subscription(ctx context.Context, queue string) (subscription, error) {
	record, err := r.do(ctx, "HGET", r.keys.subscriptions(), queue).Text()
	if err != nil && !isNil(err) {
		return subscription{}, err
	}
	return readSubscription(queue, record)
}

func (r *redis) Declare(ctx context.Context, sub driver.Subscription) (warnings []string, err error) {
	if err := cmp.Or(sub.RefuseLimits("Redis"), checkStreamName(sub.Topic), checkStreamName(sub.DeadLetterQueue)); err != nil {
		return nil, err
	}
	if sub.DeadLetterQueue == sub.Topic {
		return nil, fmt.Errorf("DeadLetterQueue %q is also the topic's stream, which would loop", sub.Topic)
	}
	group := groupName(sub)
	record, err := json.Marshal(subscription{sub.Topic, group, sub.DeadLetterQueue})
	if err != nil {
		return nil, err
	}
	k := r.keys
	adopted, err := r.one(ctx, declareScript.call([]string{
		k.stream(sub.Topic), k.inbox(sub.Queue), k.bell(sub.Queue), k.stream(sub.DeadLetterQueue), k.subscriptions(), k.parkingQueues(), k.ownTopics(),
		k.waiting(sub.Queue), k.journal(sub.Queue), // named only so that Redis checks the user's rights to them
	}, string(k), sub.Queue, record, group, inboxGroup, sub.DeadLetterQueue, sub.Topic)).Bool()
	if goredis.HasErrorPrefix(err, "NOPERM") { // Redis does not say which key.
		return nil, fmt.Errorf("%w (a route uses scripts, and the keys %q, %q and %q)", err, k.stream(sub.Topic), k.stream(sub.DeadLetterQueue), k.stream(reserved+"*"))
	} else if err != nil {
		return nil, err
	}
	if adopted && r.keep == 0 {
		warnings = append(warnings, fmt.Sprintf("Tailrace does not trim the stream %q, which it did not create, so handled entries stay; "+
			"fix: set the option keep to how long they should, such as keep=10s", r.keys.stream(sub.Topic)))
	}
	findings, err := r.examine(ctx, []string{sub.Topic, sub.DeadLetterQueue})
	for _, finding := range findings {
		if finding.Check != checkUnseen {
			warnings = append(warnings, finding.Problem+"; fix: "+finding.Fix)
		}
	}
	return warnings, err
}
