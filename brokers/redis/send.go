package redis

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// maxMessageBytes is far below the 512 MiB at which Redis drops the connection.
const maxMessageBytes = 128 << 20

// route is the way to one destination.
type route struct {
	// store makes the command for a message's fields.
	store func(message *deadletter.Envelope) (_ *goredis.Cmd, size int, err error)
	// missing is the error for a destination that does not exist.
	missing func() error
	after   followUp
}

func xadd(start ...any) func(*deadletter.Envelope) (*goredis.Cmd, int, error) {
	return func(message *deadletter.Envelope) (*goredis.Cmd, int, error) {
		args, size, err := appendFields(append(make([]any, 0, len(start)+6), start...), message)
		return command(args...), size, err
	}
}

func (r *redis) route(to driver.Destination) (route, error) {
	sub := &to.Subscription
	switch to.Kind {
	case driver.ToTopic:
		return route{
			store:   xadd("XADD", r.keys.stream(sub.Topic), "NOMKSTREAM", "*"),
			missing: func() error { return driver.ErrNoSubscription },
		}, checkStreamName(sub.Topic)
	case driver.ToParking:
		return route{
			store: xadd("XADD", r.keys.stream(sub.DeadLetterQueue), "*"),
			after: followUp{set: r.keys.parkingQueues(), member: sub.DeadLetterQueue},
		}, checkStreamName(sub.DeadLetterQueue)
	default:
		return r.routeToQueue(sub.Queue, to.Delay), nil
	}
}

func (r *redis) routeToQueue(queue string, delay time.Duration) route {
	inbox, bell, missing := r.keys.inbox(queue), r.keys.bell(queue), func() error { return notFound(queue) }
	if delay <= 0 {
		return route{xadd("XADD", inbox, "NOMKSTREAM", "*"), missing, followUp{bell: bell}}
	}
	keys, micros := []string{inbox, r.keys.waiting(queue), bell}, delay.Microseconds()+1
	return route{missing: missing, store: func(message *deadletter.Envelope) (*goredis.Cmd, int, error) {
		// The nonce keeps equal messages apart, in a set.
		args, size, err := appendFields([]any{micros, rand.Text()}, message)
		return delayScript.call(keys, args...), size, err
	}}
}

func (r *redis) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) (errs []error) {
	way, err := r.route(to)
	if err != nil {
		return driver.FailAll(len(messages), err)
	}
	commands, sizes := make([]*goredis.Cmd, len(messages)), make([]int, len(messages))
	for i := range messages {
		if commands[i], sizes[i], err = way.store(&messages[i]); err != nil {
			return driver.FailAll(len(messages), err)
		}
		// Only new messages are refused: whatever got in can be retried and parked.
		if to.Kind == driver.ToTopic && sizes[i] > maxMessageBytes {
			return driver.FailAll(len(messages), fmt.Errorf("a message is %d bytes; the limit is %d", sizes[i], maxMessageBytes))
		}
	}
	for start, end := 0, 0; start < len(commands); start = end {
		bytes := 0
		for ; end < len(commands) && end-start < tripCommands && bytes < tripBytes; end++ {
			bytes += sizes[end]
		}
		if failed := r.sendBatch(ctx, way, commands[start:end], bytes); failed != nil {
			// Sending the rest would put them ahead of the failed ones.
			return slices.Concat(make([]error, start), failed, driver.FailAll(len(commands)-end, cmp.Or(failed...)))
		}
	}
	return nil
}

func (r *redis) sendBatch(ctx context.Context, way route, stores []*goredis.Cmd, bytes int) (errs []error) {
	if err := r.submit(&job{ctx: ctx, commands: stores, bytes: bytes, followUp: way.after}); err != nil {
		return driver.FailAll(len(stores), err)
	}
	for i, store := range stores {
		err := store.Err()
		if err == nil {
			continue
		}
		if errs == nil {
			errs = make([]error, len(stores))
		}
		if errs[i] = err; isNil(err) && way.missing != nil {
			errs[i] = way.missing()
		}
	}
	return errs
}
