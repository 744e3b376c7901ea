package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// Kafka knows nothing of subscriptions, so a compacted topic beside each queue says what the queue is.

const controlSuffix = ".tailrace"

func controlTopic(queue string) string { return escape(queue) + controlSuffix }

var controlBlueprint = &blueprint{1, map[string]string{"cleanup.policy": "compact"}}

// control is version 1 of that topic's records, and their summary. A record sets one field, and has its name as key.
type control struct {
	Version      int      `json:"v"`
	Subscription *subject `json:"subscription,omitempty"`
	Paused       *bool    `json:"paused,omitempty"`
	// Parking marks a parking topic that neither its name nor a subscription would show to be one.
	Parking bool `json:"parking,omitempty"`
}

// subject has a subscription's names, before escaping.
type subject struct {
	Topic           string `json:"topic"`
	Group           string `json:"group,omitempty"`
	Queue           string `json:"queue"`
	RetryQueue      string `json:"retry_queue"`
	DeadLetterQueue string `json:"dead_letter_queue"`
}

func (s *subject) subscription() driver.Subscription {
	return driver.Subscription{Topic: s.Topic, Group: s.Group, Queue: s.Queue, RetryQueue: s.RetryQueue, DeadLetterQueue: s.DeadLetterQueue}
}

// with passes over what it cannot read, which a later Tailrace may have added.
func (c control) with(records []*kgo.Record) (control, error) { //nolint:unparam // It implements summary.
	for _, record := range records {
		var change control
		if json.Unmarshal(record.Value, &change) != nil || change.Version != 1 {
			continue
		}
		if s := change.Subscription; s != nil && s.Topic != "" && controlTopic(s.Queue) == record.Topic {
			c.Subscription = s
		}
		c.Paused, c.Parking = cmp.Or(change.Paused, c.Paused), change.Parking || c.Parking
	}
	return c, nil
}

func (k *kafka) control(ctx context.Context, queue string) (control, error) {
	return k.controls.of(ctx, k, controlTopic(queue))
}

func (k *kafka) setControl(ctx context.Context, queue, key string, change control) error {
	name := controlTopic(queue)
	change.Version = 1
	return cmp.Or(k.produce(ctx, name, controlBlueprint, 1, func(int, int) (*kgo.Record, error) {
		value, err := json.Marshal(change)
		return &kgo.Record{Topic: name, Key: []byte(key), Value: value}, err
	})...)
}

// controlsFirst keeps a control topic's records in one order, however many partitions someone gave it.
type controlsFirst struct{ kgo.Partitioner }

func (p controlsFirst) ForTopic(name string) kgo.TopicPartitioner {
	if strings.HasSuffix(name, controlSuffix) {
		return kgo.ManualPartitioner().ForTopic(name)
	}
	return p.Partitioner.ForTopic(name)
}

// register lets an operator find a subscription by the name of its queue.
func (k *kafka) register(ctx context.Context, sub driver.Subscription) error {
	names := subject{sub.Topic, sub.Group, sub.Queue, sub.RetryQueue, sub.DeadLetterQueue}
	// A topic that was only just created may not answer yet, and writing again does no harm.
	if known, _ := k.control(ctx, sub.Queue); known.Subscription != nil && *known.Subscription == names {
		return nil
	}
	defer k.registrations.Delete(sub.Queue)
	return k.setControl(ctx, sub.Queue, "subscription", control{Subscription: &names})
}

func (k *kafka) SetPaused(ctx context.Context, queue string, paused bool) error {
	known, err := k.control(ctx, queue)
	if err != nil {
		return err
	}
	if known.Subscription == nil {
		return fmt.Errorf("%w: no subscription is named %q", driver.ErrQueueNotFound, queue)
	}
	return k.setControl(ctx, queue, "paused", control{Paused: &paused})
}

// refusalPause keeps a user without rights on the control topic out of the broker's log.
const refusalPause = 10 * time.Minute

func (k *kafka) Paused(ctx context.Context, queue string) (bool, error) {
	if at, refused := k.refusals.Load(queue); refused && time.Since(at.(time.Time)) < refusalPause {
		return false, nil
	}
	known, err := k.control(ctx, queue)
	if _, hadRights := k.knownTopic(controlTopic(queue)); !hadRights && errors.Is(err, kerr.TopicAuthorizationFailed) {
		k.refusals.Store(queue, time.Now()) // Declare has warned of it.
		return false, nil
	}
	return known.Paused != nil && *known.Paused, err
}
