package redis

import (
	"context"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
)

// Marks is a store for middleware.Once. Each id is a key that expires.
type Marks struct{ driver *redis }

// OnceStore returns a store on the connection of a Redis broker, for routes on any broker.
func OnceStore(broker *brokers.Broker) (*Marks, error) {
	r, ok := broker.Driver().(*redis)
	if !ok {
		return nil, fmt.Errorf("redis: OnceStore needs a Redis broker, not %s", broker)
	}
	return &Marks{r}, nil
}

// A key holds the name of its holder, or nothing once it is a mark. Were these
// refused when Redis is full, no consumer could work off the backlog that fills it.
const (
	claimScript script = evenIfFull + `local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return holder == '' and 'handled' or 'taken' end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 'claimed'`
	markScript    script = evenIfFull + `return redis.call('SET', KEYS[1], '', 'PX', ARGV[1])`
	releaseScript script = evenIfFull + `return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0`
)

func (m *Marks) key(subscription, id string) []string {
	return []string{m.driver.keys.once(subscription, id)}
}

// Claim implements middleware.OnceStore.
func (m *Marks) Claim(ctx context.Context, subscription, id, holder string, lease time.Duration) (claimed, handled bool, err error) {
	answer, err := m.driver.one(ctx, claimScript.call(m.key(subscription, id), holder, lease.Milliseconds())).Text()
	return answer == "claimed", answer == "handled", err
}

// Mark implements middleware.OnceStore.
func (m *Marks) Mark(ctx context.Context, subscription, id string, retention time.Duration) error {
	return m.driver.all(ctx, markScript.call(m.key(subscription, id), retention.Milliseconds()))
}

// Release implements middleware.OnceStore.
func (m *Marks) Release(ctx context.Context, subscription, id, holder string) error {
	return m.driver.all(ctx, releaseScript.call(m.key(subscription, id), holder))
}
