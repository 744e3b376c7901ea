package nats

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/singleflight"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// targetLifetime is how long a stream's settings are trusted.
const targetLifetime = 5 * time.Second

type targetKey struct {
	kind driver.DestinationKind
	name string
}

func keyOf(to driver.Destination) targetKey {
	switch sub := to.Subscription; to.Kind {
	case driver.ToTopic:
		return targetKey{to.Kind, sub.Topic}
	case driver.ToParking:
		return targetKey{to.Kind, sub.DeadLetterQueue}
	default:
		return targetKey{to.Kind, sub.Queue}
	}
}

// target is what a sender knows of a destination.
type target struct {
	subject string
	// limit is the most bytes of a message, with its headers.
	limit   int
	expires time.Time

	// A stream with interest retention confirms a message that no consumer wants, and drops it.
	// For one, receivers has the consumers, and deletions the server's notices that one has gone.
	receivers []string
	deletions *nats.Subscription
	deleted   atomic.Bool
}

// disturbed is true by the time of the first confirm after a consumer's deletion, as its notice travels ahead of that.
func (t *target) disturbed() bool {
	if t.deletions == nil {
		return false
	}
	unread, _, err := t.deletions.Pending()
	return err != nil || unread > 0 || t.deleted.Load()
}

func (t *target) release() {
	if t != nil && t.deletions != nil {
		_ = t.deletions.Unsubscribe() // It fails only on a closed connection.
	}
}

// targets is a link's cache.
type targets struct {
	lookups singleflight.Group
	mu      sync.RWMutex
	known   map[targetKey]*target
	cleared bool
	sweptAt time.Time
}

func (c *targets) get(key targetKey) *target {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.known[key]
}

func (c *targets) put(key targetKey, t *target) {
	c.mu.Lock()
	old := c.known[key]
	switch delete(c.known, key); {
	case c.cleared:
		old = t
	case t != nil && c.known == nil:
		c.known = map[targetKey]*target{key: t}
	case t != nil:
		c.known[key] = t
	}
	c.mu.Unlock()
	old.release()
	c.sweep()
}

// sweep forgets what has expired, as a producer may use a new subject for every message.
func (c *targets) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if now.Sub(c.sweptAt) < targetLifetime {
		return
	}
	c.sweptAt = now
	for key, t := range c.known {
		if now.Sub(t.expires) > targetLifetime {
			delete(c.known, key)
			t.release()
		}
	}
}

func (c *targets) clear() {
	c.mu.Lock()
	known := c.known
	c.known, c.cleared = nil, true
	c.mu.Unlock()
	for _, t := range known {
		t.release()
	}
}

// target looks a destination up, unless it knows it. It does not return stale.
func (l *link) target(ctx context.Context, key targetKey, stale *target) (*target, error) {
	if t := l.targets.get(key); t != nil && t != stale && time.Now().Before(t.expires) && !t.disturbed() {
		return t, nil
	}
	lookup := l.targets.lookups.DoChan(fmt.Sprint(key), func() (any, error) {
		ctx, cancel := context.WithTimeoutCause(l.alive, answerTimeout, errNoAnswer)
		defer cancel()
		var t *target
		err := l.do(ctx, func(ctx context.Context) (err error) {
			t, err = l.lookUp(ctx, key)
			return err
		})
		l.targets.put(key, t)
		return t, err
	})
	select {
	case result := <-lookup:
		t, _ := result.Val.(*target)
		return t, result.Err
	case <-ctx.Done():
		return nil, fmt.Errorf("%w: %w", errNoAnswer, ctx.Err())
	}
}

func (l *link) lookUp(ctx context.Context, key targetKey) (_ *target, err error) {
	var found place
	switch key.kind {
	case driver.ToTopic:
		if hasWildcard(topicSubject(key.name)) {
			return nil, errors.New("the topic has a wildcard, which only a subscription may")
		}
		if found, err = l.findTopic(ctx, key.name); errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil, fmt.Errorf("%w: no stream holds the subject", driver.ErrNoSubscription)
		}
	case driver.ToParking:
		found, err = l.ensureParking(ctx, key.name)
	case driver.ToQueue:
		found.subject = dueSubject(key.name)
		if found.stream, err = l.js.Stream(ctx, retryStream(key.name)); errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil, fmt.Errorf("%w: %q is no Tailrace subscription", driver.ErrQueueNotFound, key.name)
		}
	}
	if err != nil {
		return nil, err
	}
	config := &found.info().Config
	if config.NoAck {
		return nil, fmt.Errorf("the stream %q confirms nothing, as it has no_ack", config.Name)
	}
	t := &target{subject: found.subject, limit: int(l.conn.MaxPayload()), expires: time.Now().Add(targetLifetime)}
	if config.MaxMsgSize > 0 {
		t.limit = min(t.limit, int(config.MaxMsgSize))
	}
	if config.Retention == jetstream.InterestPolicy {
		if err := l.watchReceivers(ctx, found, t); err != nil {
			t.release()
			return nil, err
		}
	}
	return t, nil
}

func (l *link) watchReceivers(ctx context.Context, found place, t *target) (err error) {
	t.deletions, err = l.subscribe("$JS.EVENT.ADVISORY.CONSUMER.DELETED."+found.name()+".*", func(*nats.Msg) { t.deleted.Store(true) })
	if err != nil {
		return err
	}
	consumers, err := consumersOf(ctx, found)
	for _, consumer := range consumers {
		t.receivers = append(t.receivers, fmt.Sprint(consumer.Name, consumer.Created.UnixNano()))
	}
	if err == nil && len(consumers) == 0 {
		return fmt.Errorf("%w: the stream %q has no consumer for it", driver.ErrNoSubscription, found.name())
	}
	return err
}

// stillReceived checks that a consumer has lasted through a send.
func (l *link) stillReceived(ctx context.Context, key targetKey, before *target) error {
	if !before.disturbed() {
		return nil
	}
	now, err := l.target(ctx, key, before)
	if err == nil && !slices.ContainsFunc(now.receivers, func(r string) bool { return slices.Contains(before.receivers, r) }) {
		return fmt.Errorf("%w: its consumer was deleted meanwhile", driver.ErrNoSubscription)
	}
	return err
}
