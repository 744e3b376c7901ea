package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	// defaultRecordBytes is Kafka's limit, for a topic whose settings cannot be read.
	defaultRecordBytes = 1_048_588
	// ownRecordBytes lets a copy be larger than its original, which may also have come compressed.
	ownRecordBytes = 32 << 20
	maxRecordBytes = 64 << 20
	lookupTimeout  = 20 * time.Second
)

var allowedInNames = func() (allowed [256]bool) {
	for _, c := range []byte("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") {
		allowed[c] = true
	}
	return allowed
}()

// escape spells what a topic's name may not hold as _ and hex digits. It runs for every copy.
func escape(name string) string {
	for at := range len(name) {
		if !allowedInNames[name[at]] {
			_, size := utf8.DecodeRuneInString(name[at:])
			return fmt.Sprintf("%s_%X%s", name[:at], name[at:at+size], escape(name[at+size:]))
		}
	}
	return name
}

// groupID lets a route with a Group take over the consumer group of that name.
func groupID(sub driver.Subscription) string {
	if sub.Group != "" && sub.Queue == sub.DefaultQueue() {
		return sub.Group
	}
	return sub.Queue
}

func replayTopic(queue string) string             { return escape(queue) + ".replay" }
func journalTopic(sub driver.Subscription) string { return escape(sub.Queue) + ".journal" }
func removalsTopic(parkingTopic string) string    { return parkingTopic + ".removed" }
func parkingTopic(sub driver.Subscription) string { return escape(sub.DeadLetterQueue) }

// alwaysParks matches the names that stay those of parking queues even if a route consumes them.
func alwaysParks(queue string) bool {
	return strings.HasSuffix(queue, ".dlq") || strings.HasSuffix(queue, ".audit-trail")
}

func hasParkingName(queue string) bool { return alwaysParks(queue) || deadletter.IsParkingName(queue) }

// tiers sort waits by their size. A consumer holds a tier's records in memory until
// they are due; when too many wait for that, a record waits only behind similar ones.
var tiers = []struct {
	suffix  string
	longest time.Duration
}{{".short", 10 * time.Second}, {".medium", 3 * time.Minute}, {".long", 1<<63 - 1}}

func retryTopics(sub driver.Subscription) (names []string) {
	for _, tier := range tiers {
		names = append(names, escape(sub.RetryQueue)+tier.suffix)
	}
	return names
}

func retryTopic(sub driver.Subscription, delay time.Duration) string {
	tier := 0
	for delay > tiers[tier].longest {
		tier++
	}
	return escape(sub.RetryQueue) + tiers[tier].suffix
}

// consumedTopics starts with the subscription's own topic.
func consumedTopics(sub driver.Subscription) []string {
	return append([]string{escape(sub.Topic), replayTopic(sub.Queue)}, retryTopics(sub)...)
}

// topic is what is known of a topic that exists.
type topic struct {
	id         kadm.TopicID
	partitions int32
	// allowed is empty if the broker does not say.
	allowed []kadm.ACLOperation
	// settings is nil if this user may not read them.
	settings map[string]string
	maxBytes int
}

// configure leaves a topic with Kafka's default limit if its settings could not be read.
func (t *topic) configure(described kadm.ResourceConfig) {
	if described.Err != nil {
		return
	}
	t.settings = map[string]string{}
	for _, setting := range described.Configs {
		t.settings[setting.Key] = setting.MaybeValue()
	}
	if limit, err := strconv.Atoi(t.settings["max.message.bytes"]); err == nil {
		t.maxBytes = min(limit, maxRecordBytes)
	}
}

func (t topic) expires() bool {
	return strings.Contains(t.settings["cleanup.policy"], "delete") && (t.settings["retention.ms"] != "-1" || t.settings["retention.bytes"] != "-1")
}

func (t topic) keepsEverything() bool {
	return t.settings["cleanup.policy"] == "delete" && !t.expires()
}

func (t topic) forbids(operation kadm.ACLOperation) bool {
	return len(t.allowed) > 0 && !slices.Contains(t.allowed, operation)
}

func (k *kafka) knownTopic(name string) (topic, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	t, known := k.topics[name]
	return t, known
}

func (k *kafka) maxBatchBytes(name string) int32 {
	const least = 512
	return int32(max(least, k.limitOf(name, defaultRecordBytes))) //nolint:gosec // It is at most maxRecordBytes.
}

// metadata always asks the broker. Without the option, the client would answer from its cache.
func (k *kafka) metadata(ctx context.Context, names ...string) (kadm.TopicDetails, error) {
	metadata, err := k.admin.Metadata(kadm.WithAuthorizedOps(ctx), names...)
	if errors.Is(err, kerr.TopicAuthorizationFailed) {
		err = fmt.Errorf("this user may not describe the topic %q: %w", names, err)
	}
	return metadata.Topics, k.orClosed(err)
}

func isUnknownTopic(err error) bool {
	return errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID)
}

func isMissing(err error) bool {
	return isUnknownTopic(err) || errors.Is(err, kerr.InvalidTopicException)
}

// topicError names the topic that an error, if any, is about.
func topicError(name string, err error) error {
	switch {
	case err == nil:
		return nil
	case isMissing(err):
		return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, name)
	default:
		return fmt.Errorf("topic %q: %w", name, err)
	}
}

// describe asks the broker about a topic, and remembers the answer.
func (k *kafka) describe(ctx context.Context, name string) (topic, error) {
	details, err := k.metadata(ctx, name)
	if err != nil {
		return topic{}, err
	}
	detail := details[name]
	if isMissing(detail.Err) {
		k.remember(name, nil)
	}
	if detail.Err != nil {
		return topic{}, topicError(name, detail.Err)
	}
	t := topic{id: detail.ID, allowed: detail.AuthorizedOperations, maxBytes: defaultRecordBytes}
	t.partitions = int32(len(detail.Partitions)) //nolint:gosec // Kafka counts them so.
	if !t.forbids(kadm.OpDescribeConfigs) {
		described, err := k.admin.DescribeTopicConfigs(ctx, name)
		if err == nil && len(described) == 1 {
			t.configure(described[0])
		}
	}
	k.remember(name, &t)
	return t, nil
}

func (k *kafka) remember(name string, t *topic) {
	k.mu.Lock()
	old, known := k.topics[name]
	if delete(k.topics, name); t != nil {
		k.topics[name] = *t
	}
	k.mu.Unlock()
	if known && (t == nil || t.id != old.id || t.maxBytes != old.maxBytes) { // The client would keep to what it first saw.
		k.client.PurgeTopicsFromProducing(name)
	}
}

// blueprint says how to create a topic.
type blueprint struct {
	partitions int32
	settings   map[string]string
}

// keeping is for topics whose records must last until they are handled.
func keeping(partitions int32) *blueprint { return &blueprint{partitions, keepingEverything} }

var keepingEverything = map[string]string{
	"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete", "max.message.bytes": strconv.Itoa(ownRecordBytes),
}

// ensure describes a topic, and first creates it if it is missing and there is a blueprint. Callers share one lookup.
func (k *kafka) ensure(ctx context.Context, name string, plan *blueprint) (topic, error) {
	done := k.lookups.DoChan(fmt.Sprint(name, plan != nil), func() (any, error) {
		ctx, cancel := context.WithTimeout(k.open, lookupTimeout)
		defer cancel()
		t, err := k.describe(ctx, name)
		if plan != nil && errors.Is(err, driver.ErrQueueNotFound) {
			t, err = k.create(ctx, name, plan)
		}
		return t, k.orClosed(err)
	})
	select {
	case result := <-done:
		return result.Val.(topic), result.Err
	case <-ctx.Done():
		return topic{}, fmt.Errorf("no answer from Kafka: %w", ctx.Err())
	}
}

func (k *kafka) create(ctx context.Context, name string, plan *blueprint) (topic, error) {
	settings := map[string]*string{}
	for key, value := range plan.settings {
		settings[key] = &value
	}
	const clusterDefault = -1
	if _, err := k.admin.CreateTopic(ctx, plan.partitions, clusterDefault, settings, name); err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		return topic{}, fmt.Errorf("topic %q is missing, and cannot be created: %w", name, err)
	}
	for poll := time.Tick(20 * time.Millisecond); ; <-poll { // It takes a moment to reach every broker.
		if t, err := k.describe(ctx, name); err == nil || ctx.Err() != nil {
			return t, err
		}
	}
}
