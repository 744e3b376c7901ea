package redis

import (
	"fmt"
	"strings"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	reserved = "tailrace:"
	// own starts the keys that are neither topics nor parking queues. Its version is that of all their contents.
	own = reserved + "v1:"
)

// keyspace names the keys under a prefix. docs/redis.md says what each holds.
type keyspace string

func (k keyspace) stream(name string) string   { return string(k) + name }
func (k keyspace) subscriptions() string       { return string(k) + own + "subscriptions" }
func (k keyspace) parkingQueues() string       { return string(k) + own + "parking" }
func (k keyspace) ownTopics() string           { return string(k) + own + "topics" }
func (k keyspace) paused() string              { return string(k) + own + "paused" }
func (k keyspace) inbox(queue string) string   { return string(k) + own + "inbox:" + queue }
func (k keyspace) waiting(queue string) string { return string(k) + own + "waiting:" + queue }
func (k keyspace) bell(queue string) string    { return string(k) + own + "bell:" + queue }
func (k keyspace) journal(queue string) string { return string(k) + own + "journal:" + queue }
func (k keyspace) hold(queue string) string    { return string(k) + own + "hold:" + queue }
func (k keyspace) lease(holder string) string  { return string(k) + own + "lease:" + holder }

// once has the subscription's length, as either name may hold a colon.
func (k keyspace) once(subscription, id string) string {
	return fmt.Sprintf("%s%sonce:%d:%s:%s", k, own, len(subscription), subscription, id)
}

// inboxGroup is the one consumer group of an inbox.
const inboxGroup = "tailrace"

// groupName lets a route with a Group take over the consumer group of that name.
func groupName(sub driver.Subscription) string {
	if sub.Group != "" && sub.Queue == sub.DefaultQueue() {
		return sub.Group
	}
	return reserved + sub.Queue
}

func checkStreamName(name string) error {
	if strings.HasPrefix(name, reserved) {
		return fmt.Errorf("the name %q starts with %q, which is for Tailrace's own keys", name, reserved)
	}
	return nil
}
