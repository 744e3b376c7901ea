package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"regexp"
	"strconv"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	maxUnconfirmed = 1024
	// laneIdleTime keeps a process that publishes to ever new topics from running out of channels.
	laneIdleTime = time.Minute
)

var (
	errUnroutable = errors.New("no queue is bound for the message")
	errRefused    = errors.New("RabbitMQ refused the message; its queue may be full")
	errLaneIdle   = errors.New("the channel was idle")
)

// lane publishes to one exchange, with pipelined confirms. Each exchange has its
// own, because one bad publish closes a channel on everything in flight.
type lane struct {
	exchange string
	queue    chan *publication
	// ended is closed once every publication that was sent has its outcome.
	ended chan struct{}
	err   error

	// started is the number of the latest publication that may have reached the broker.
	started atomic.Uint64
	// returned holds, for each returned message, the latest publication that could be it.
	returned map[fingerprint]uint64
}

type publication struct {
	ctx      context.Context //nolint:containedctx // It is the waiting sender's.
	index    int
	key      string
	message  *amqp.Publishing
	confirm  *amqp.DeferredConfirmation
	outcomes chan<- outcome
}

type outcome struct {
	index int
	err   error
}

// publish sends the messages of a batch whose error so far matches, and records their outcomes.
func (r *rabbit) publish(ctx context.Context, exchange, key string, batch *outgoing, match func(error) bool) {
	for batch.has(match) {
		if len(exchange) > maxShortString || len(key) > maxShortString {
			batch.replace(match, fmt.Errorf("the exchange's name or the routing key is longer than %d bytes", maxShortString))
			return
		}
		r.lane(exchange).publish(ctx, key, batch, match)
		match = func(err error) bool { return errors.Is(err, errLaneIdle) }
	}
}

func (r *rabbit) lane(exchange string) *lane {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.lanes[exchange]
	if l == nil {
		l = &lane{exchange: exchange, queue: make(chan *publication, maxUnconfirmed), ended: make(chan struct{})}
		r.lanes[exchange] = l
		go func() {
			if l.err = l.run(r.open, r.publishing); r.open.Err() != nil {
				l.err = driver.ErrClosed
			}
			r.learnMaxPayload(l.err)
			r.mu.Lock()
			delete(r.lanes, exchange)
			r.mu.Unlock()
			close(l.ended)
		}()
	}
	return l
}

var maxSizeRefusal = regexp.MustCompile(`larger than (?:configured )?max size (\d+)`)

// learnMaxPayload spares the neighbours of the next message that is too large.
func (r *rabbit) learnMaxPayload(err error) {
	if match := maxSizeRefusal.FindStringSubmatch(err.Error()); match != nil {
		limit, _ := strconv.ParseInt(match[1], 10, 64)
		r.maxPayload.Store(limit)
	}
}

var errUnconfirmed = errors.New("unconfirmed")

func (l *lane) publish(ctx context.Context, key string, batch *outgoing, match func(error) bool) {
	outcomes := make(chan outcome, len(batch.messages))
	publications := make([]publication, 0, len(batch.messages))
	for i, err := range batch.errs {
		if match(err) {
			batch.errs[i] = errUnconfirmed
			p := publication{ctx: ctx, index: i, key: key, message: &batch.messages[i], outcomes: outcomes}
			// On the default exchange, the key is what names the queue.
			if batch.keys != nil && batch.keys[i] != "" && l.exchange != amqp.DefaultExchange {
				p.key = batch.keys[i]
			}
			publications = append(publications, p)
		}
	}
	var failure error
	for queued, settled := l.offer(publications), 0; settled < len(publications) && failure == nil; {
		queue, next := l.queue, &publications[min(queued, len(publications)-1)]
		if queued == len(publications) {
			queue = nil
		}
		select {
		case queue <- next:
			queued++
		case result := <-outcomes:
			batch.errs[result.index] = result.err
			settled += 1 + batch.record(outcomes)
		case <-l.ended:
			failure = l.err
		case <-ctx.Done():
			failure = fmt.Errorf("no confirm from RabbitMQ, which may be under a memory or disk alarm: %w", ctx.Err())
		}
	}
	if failure == nil {
		return
	}
	batch.record(outcomes)
	batch.replace(func(err error) bool { return errors.Is(err, errUnconfirmed) }, failure)
}

// offer queues as many as there is room for, which is far cheaper than waiting for several things at once.
func (l *lane) offer(publications []publication) (queued int) {
	for i := range publications {
		select {
		case l.queue <- &publications[i]:
		default:
			return i
		}
	}
	return len(publications)
}

// run publishes until the channel closes, and says why it did.
func (l *lane) run(ctx context.Context, link *link) error {
	conn, err := link.get(ctx)
	if err != nil {
		return err
	}
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	// The client drops a return that it cannot hand over, so there is room for every one.
	returns := channel.NotifyReturn(make(chan amqp.Return, maxUnconfirmed+2))
	if err := channel.Confirm(false); err != nil {
		return err
	}
	unconfirmed, collected := make(chan *publication, maxUnconfirmed), make(chan struct{})
	go func() {
		defer close(collected)
		l.collect(channel, unconfirmed, returns)
	}()
	err = l.write(channel, unconfirmed, closed)
	close(unconfirmed)
	<-collected
	go channel.Close() // Unless idle it is closed already, and under an alarm this hangs.
	return err
}

func (l *lane) write(channel *amqp.Channel, unconfirmed chan<- *publication, closed <-chan *amqp.Error) error {
	idle, active := time.NewTicker(laneIdleTime), false
	defer idle.Stop()
	for {
		var p *publication
		if len(l.queue) > 0 {
			p = <-l.queue
		} else {
			select {
			case p = <-l.queue:
			case reason := <-closed:
				return closeReason(reason)
			case <-idle.C:
				if !active {
					return errLaneIdle
				}
				active = false
				continue
			}
		}
		if active = true; p.ctx.Err() != nil {
			continue
		}
		l.started.Add(1)
		var err error
		if p.confirm, err = channel.PublishWithDeferredConfirm(l.exchange, p.key, true, false, *p.message); err != nil {
			if channel.IsClosed() {
				return closeReason(<-closed)
			}
			return fmt.Errorf("lost the connection to RabbitMQ: %w", err)
		}
		unconfirmed <- p
	}
}

func closeReason(reason *amqp.Error) error {
	switch {
	case reason == nil:
		return errors.New("the channel to RabbitMQ was closed")
	case reason.Server:
		return reason
	default:
		return fmt.Errorf("lost the connection to RabbitMQ: %s", reason.Reason)
	}
}

// collect reports outcomes. What a closing channel leaves unconfirmed gets the lane's error instead.
func (l *lane) collect(channel *amqp.Channel, unconfirmed <-chan *publication, returns <-chan amqp.Return) {
	for p := range unconfirmed {
		acked := p.confirm.Wait()
		switch {
		case l.wasReturned(p, returns):
			p.outcomes <- outcome{p.index, errUnroutable}
		case acked:
			p.outcomes <- outcome{p.index, nil}
		case !channel.IsClosed():
			p.outcomes <- outcome{p.index, errRefused}
		}
	}
}

// wasReturned tells a stored message from a dropped one, as RabbitMQ confirms
// both. The return comes first, and carries no number, so it is matched by
// content. Look-alikes in flight all count as returned: a duplicate, never a loss.
func (l *lane) wasReturned(p *publication, returns <-chan amqp.Return) bool {
	for len(returns) > 0 {
		if l.returned == nil {
			l.returned = map[fingerprint]uint64{}
		}
		back := <-returns
		l.returned[newFingerprint(back.RoutingKey, back.Headers, back.Body)] = l.started.Load()
	}
	if len(l.returned) == 0 {
		return false
	}
	number := p.confirm.DeliveryTag
	returned := number <= l.returned[newFingerprint(p.key, p.message.Headers, p.message.Body)]
	maps.DeleteFunc(l.returned, func(_ fingerprint, latest uint64) bool { return latest <= number })
	return returned
}

type fingerprint struct {
	key, id string
	body    uint64
}

var fingerprintSeed = maphash.MakeSeed()

func newFingerprint(key string, headers amqp.Table, body []byte) fingerprint {
	id, _ := headers[headerUUID].(string)
	return fingerprint{key, id, maphash.Bytes(fingerprintSeed, body)}
}
