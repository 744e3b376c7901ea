package rabbitmq

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// admin asks about and declares topology. RabbitMQ answers "no" by closing the
// channel, so it opens another as needed.
type admin struct {
	conn    *connection
	channel *amqp.Channel
}

func administer[T any](ctx context.Context, l *link, work func(*admin) (T, error)) (zero T, err error) {
	conn, err := l.get(ctx)
	if err != nil {
		return zero, err
	}
	return await(ctx, func() (T, error) {
		a := &admin{conn: conn}
		defer a.close()
		return work(a)
	}, nil)
}

func (a *admin) call(request func(*amqp.Channel) error) (err error) {
	if a.channel == nil {
		if a.channel, err = a.conn.Channel(); err != nil {
			return err
		}
	}
	if err = request(a.channel); err != nil {
		a.close()
	}
	return err
}

func (a *admin) close() {
	if a.channel != nil {
		_ = a.channel.Close() // The broker may have closed it.
		a.channel = nil
	}
}

// state returns a queue's counts. RabbitMQ gives a quorum queue 250 ms to answer, and then reports
// no message and no consumer. So it asks again after such a report, unless the link is that slow.
func (a *admin) state(queue string) (state amqp.Queue, err error) {
	const answerTime, slowLinkProofs, patience = 240 * time.Millisecond, 3, 30 * time.Second
	timed := func(request func(*amqp.Channel) error) (took time.Duration) {
		err = a.call(func(ch *amqp.Channel) error {
			defer func(began time.Time) { took = time.Since(began) }(time.Now())
			return request(ch)
		})
		return took
	}
	for proofs, deadline := 0, time.Now().Add(patience); time.Now().Before(deadline); {
		took := timed(func(ch *amqp.Channel) (err error) {
			state, err = ch.QueueDeclarePassive(queue, true, false, false, false, nil)
			return err
		})
		if err != nil || state.Messages+state.Consumers > 0 || took < answerTime {
			return state, err
		}
		if roundTrip := timed(func(ch *amqp.Channel) error { return ch.Qos(0, 0, false) }); roundTrip > took/2 {
			proofs++
		} else {
			proofs = 0
		}
		if err != nil || proofs == slowLinkProofs {
			return state, err
		}
	}
	return state, fmt.Errorf("queue %q has been too busy to count its messages for %v", queue, patience)
}

// depth counts a queue's ready messages.
func (a *admin) depth(queue string) (depth int, exists bool, err error) {
	state, err := a.state(queue)
	// A queue whose node is down gets the same code, and must not pass for an empty pause switch.
	if hasCode(err, amqp.NotFound) && strings.Contains(err.Error(), "no queue") {
		return 0, false, nil
	}
	return state.Messages, err == nil, err
}

func (a *admin) consumers(queue string) (int, error) {
	state, err := a.state(queue)
	return state.Consumers, err
}

func (a *admin) requireDepth(queue string) (int, error) {
	depth, exists, err := a.depth(queue)
	if err == nil && !exists {
		err = fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue)
	}
	return depth, err
}

func (a *admin) hasExchange(name string) (bool, error) {
	err := a.call(func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(name, amqp.ExchangeDirect, true, false, false, false, nil)
	})
	if hasCode(err, amqp.NotFound) {
		return false, nil
	}
	return err == nil, err
}

func (a *admin) declareQueue(name string, args amqp.Table) error {
	return a.call(func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(name, true, false, false, false, args)
		return err
	})
}

// secureNewQueues must come between creating a quorum queue and binding it. RabbitMQ
// buffers the name of its newest one for about a second, and if it is killed meanwhile,
// it empties that queue, confirmed messages and all. Creating another writes the name out.
func (a *admin) secureNewQueues(sub driver.Subscription) {
	const lifeIfLeftBehind = time.Minute
	name := sub.Queue + ".flush." + rand.Text()[:8]
	args := amqp.Table{argQueueType: "quorum", "x-quorum-initial-group-size": 1, "x-expires": lifeIfLeftBehind.Milliseconds()}
	// A refusal is no reason to hold messages up, and a lost connection fails the next call too.
	if a.declareQueue(name, args) == nil {
		_ = a.call(func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(name, false, false, false)
			return err
		})
	}
}

func (a *admin) declareExchange(name, kind string) error {
	return a.call(func(ch *amqp.Channel) error { return ch.ExchangeDeclare(name, kind, true, false, false, false, nil) })
}

// ensureExchange declares a direct exchange unless one of that name exists.
func (a *admin) ensureExchange(name string) error {
	if exists, err := a.hasExchange(name); exists || err != nil {
		return err
	}
	return a.declareExchange(name, amqp.ExchangeDirect)
}

func (a *admin) bind(queue, key, exchange string) error {
	return a.call(func(ch *amqp.Channel) error { return ch.QueueBind(queue, key, exchange, false, nil) })
}

// errNoVerdict means that the broker is not taking publishes, as under a memory alarm.
var errNoVerdict = errors.New("RabbitMQ is not accepting publishes, as under a memory or disk alarm")

// checkWrite learns whether this user may publish to an exchange, by publishing
// in a transaction that it rolls back.
func (r *rabbit) checkWrite(ctx context.Context, exchange string) error {
	const whileBlocked, whileSlow = 3 * time.Second, 20 * time.Second
	conn, err := r.publishing.get(ctx)
	if err != nil {
		return err
	}
	probeCtx, cancel := context.WithTimeout(ctx, whileSlow)
	defer cancel()
	defer time.AfterFunc(whileBlocked, func() {
		if conn.blocked.Load() {
			cancel()
		}
	}).Stop()
	_, err = administer(probeCtx, r.publishing, func(a *admin) (struct{}, error) {
		return struct{}{}, a.call(func(ch *amqp.Channel) error {
			closed := ch.NotifyClose(make(chan *amqp.Error, 1))
			err := errors.Join(ch.Tx(), ch.PublishWithContext(probeCtx, exchange, "", false, false, amqp.Publishing{}), ch.TxRollback())
			if err != nil && ch.IsClosed() {
				if reason := <-closed; reason != nil {
					return reason
				}
			}
			return err
		})
	})
	if err != nil && probeCtx.Err() != nil && ctx.Err() == nil {
		return errNoVerdict
	}
	return err
}
