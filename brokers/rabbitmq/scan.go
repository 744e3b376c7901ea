package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// AMQP cannot look at a message without taking it. A scan takes each one and
// holds it until the end, when closing the channel puts it back. A quorum queue
// counts that as a failed delivery, and discards the message at its delivery
// limit, so a message that is at risk is instead renewed: copied, then acknowledged.

const (
	firstPage    = 16
	maxPage      = 2000
	maxPageBytes = 16 << 20
	// renewAfter guards even our own queues, whose limit a policy may lower unseen.
	renewAfter  = 2
	lockWait    = 10 * time.Second
	scanPoll    = 10 * time.Millisecond
	quietPeriod = 200 * time.Millisecond
	stallTime   = 10 * time.Second
	// putBackTime is what an interrupted scan takes to leave its queue in order.
	putBackTime = 30 * time.Second
)

type scan struct {
	rabbit *rabbit
	admin  *admin
	queue  string
	// renewFrom is the delivery count from which a message is renewed, if renewVia is set.
	renewFrom int64
	renewVia  *string
	persist   bool

	// holds are in the order of their letters. A new one begins after perHold.
	holds   []*hold
	perHold int
	pages   int
	locked  bool
	// unseen is set if someone else held letters at the start.
	unseen error
	// others counts the consumers that the queue had then.
	others int
}

// hold is a channel with some of a scan's letters. To acknowledge one, RabbitMQ walks
// past every earlier letter that its channel still has, so one channel would take quadratic time.
//
// The channel is transactional. Otherwise each acknowledgement is a command of its own to a quorum
// queue, and a channel that is 32 commands ahead buffers the rest, and drops them when it closes.
// A commit sends a page's as one, and taking the next page waits for the queue to catch up.
type hold struct {
	channel *amqp.Channel
	// acker does not run by itself: visitPage flushes it.
	acker *acker
	// closed says why the broker closed the channel, as at its consumer timeout.
	closed <-chan *amqp.Error
	// taken belongs to take, and the others to visitPages.
	taken, acked, committed int
}

// commit must not run beside take, as a channel makes one call at a time.
func (h *hold) commit() error {
	if h.committed == h.acked {
		return nil
	}
	if err := h.channel.TxCommit(); err != nil {
		return fmt.Errorf("letters that were just removed may come back: %w", err)
	}
	h.committed = h.acked
	return nil
}

// heldPage is deliveries with their hold.
type heldPage struct {
	deliveries []amqp.Delivery
	*hold
}

func (r *rabbit) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	if len(queue) > maxShortString-len(hubSuffix) || queue == "" {
		return fmt.Errorf("%w: %q", driver.ErrQueueNotFound, queue)
	}
	// Its own connection owns the lock, and is the way to end a call that hangs.
	own := newLink(r.open, r.dialer, "scan")
	defer own.close()
	conn, err := own.get(ctx)
	if err != nil {
		return err
	}
	defer context.AfterFunc(r.open, own.close)()
	grace, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-time.After(putBackTime):
			cancel()
			own.close()
		case <-grace.Done():
		}
	})()

	s := &scan{rabbit: r, admin: &admin{conn: conn}, queue: queue}
	finish := sync.OnceValue(s.finish)
	defer finish() //nolint:errcheck // It has already run, unless the visitor panics.
	remaining, err := s.prepare(ctx)
	if err == nil {
		remaining, err = s.visitPages(ctx, grace, remaining, mode, visit)
	}
	if err == nil && remaining > 0 {
		err = fmt.Errorf("%w: %d left %q while it was read, to another reader or by its TTL", driver.ErrIncomplete, remaining, queue)
	}
	return cmp.Or(finish(), err, s.unseen)
}

// visitPages returns how many it has not seen. Once a visitor has wanted a few pages,
// the next one is taken while it works.
func (s *scan) visitPages(ctx, grace context.Context, remaining int, mode driver.ScanMode, visit driver.Visitor) (_ int, err error) {
	const pagesOnDemand = 2
	var ahead sync.WaitGroup
	defer ahead.Wait()
	var next heldPage
	var nextErr error
	for size, visited, taken := firstPage, 0, false; err == nil && remaining > 0; visited++ {
		if !taken {
			next, nextErr = s.take(min(size, remaining))
		}
		page, takeErr := next, nextErr
		if len(page.deliveries) == 0 {
			return remaining, takeErr
		}
		next, remaining, size = heldPage{}, remaining-len(page.deliveries), nextPageSize(page.deliveries)
		if taken = takeErr == nil && remaining > 0 && visited >= pagesOnDemand; taken {
			ahead.Go(func() { next, nextErr = s.take(min(size, remaining)) })
		}
		visitErr := s.visitPage(grace, page, mode, visit)
		ahead.Wait()
		err = cmp.Or(takeErr, page.commit(), visitErr, ctx.Err())
	}
	if len(next.deliveries) > 0 { // Nobody wants it, but taking it has worn it as much.
		err = cmp.Or(s.visitPage(grace, next, driver.Browse, func([]deadletter.Envelope) ([]int, error) { return nil, nil }), next.commit(), err)
	}
	return remaining, err
}

func nextPageSize(page []amqp.Delivery) int {
	total := 1
	for i := range page {
		total += len(page[i].Body)
	}
	return max(1, min(maxPage, 8*len(page), maxPageBytes*len(page)/total))
}

// prepare returns the number of messages to scan, once it is safe to take them.
func (s *scan) prepare(ctx context.Context) (depth int, err error) {
	if _, err := s.admin.requireDepth(s.queue); err != nil {
		return 0, err
	}
	if s.admin.isSubscription(s.queue) {
		return 0, driver.NotParkingError(s.queue)
	}
	if err := s.lock(ctx); err != nil {
		return 0, err
	}
	s.unseen = s.findOtherReaders(ctx)
	if depth, err = s.admin.requireDepth(s.queue); err != nil || depth == 0 {
		return 0, err
	}
	if err := s.planRenewal(ctx); err != nil {
		return 0, err
	}
	const mostHolds, shareOfChannels = 64, 4
	s.perHold = max(maxPage/2, 1+depth/min(mostHolds, max(1, int(s.admin.conn.Config.ChannelMax)/shareOfChannels)))
	return depth, nil
}

func (s *scan) currentHold() (*hold, error) {
	if len(s.holds) > 0 && s.holds[len(s.holds)-1].taken < s.perHold {
		return s.holds[len(s.holds)-1], nil
	}
	channel, err := s.admin.conn.Channel()
	if err != nil {
		return nil, err
	}
	h := &hold{channel: channel, acker: &acker{channel: channel}, closed: channel.NotifyClose(make(chan *amqp.Error, 1))}
	s.holds = append(s.holds, h)
	return h, channel.Tx()
}

// take receives up to n messages, and no more: each one costs a delivery.
func (s *scan) take(n int) (heldPage, error) {
	h, err := s.currentHold()
	if err != nil {
		return heldPage{}, fmt.Errorf("cannot read %q: %w", s.queue, err)
	}
	page, err := s.consume(h.channel, n)
	h.taken += len(page)
	return heldPage{page, h}, err
}

func (s *scan) consume(channel *amqp.Channel, n int) (page []amqp.Delivery, err error) {
	s.pages++
	tag := "tailrace-scan-" + strconv.Itoa(s.pages)
	if err := channel.Qos(n, 0, false); err != nil {
		return nil, err
	}
	deliveries, err := channel.Consume(s.queue, tag, false, false, false, false, nil)
	if err != nil {
		return nil, fmt.Errorf("cannot read %q: %w", s.queue, err)
	}
	page, err = s.receive(channel, deliveries, n)
	if err := channel.Cancel(tag, false); err != nil {
		return nil, fmt.Errorf("lost the connection while reading %q: %w", s.queue, err)
	}
	for delivery := range deliveries {
		page = append(page, delivery)
	}
	return page, err
}

func (s *scan) receive(channel *amqp.Channel, deliveries <-chan amqp.Delivery, n int) ([]amqp.Delivery, error) {
	page := make([]amqp.Delivery, 0, n)
	check := time.NewTicker(quietPeriod)
	defer check.Stop()
	for seen, since := 0, time.Now(); len(page) < n; {
		select {
		case delivery, open := <-deliveries:
			if !open {
				return page, fmt.Errorf("the scan of %q was cut short: the queue was deleted, or the connection lost", s.queue)
			}
			page = append(page, delivery)
		case <-check.C:
			if len(page) > seen {
				seen, since = len(page), time.Now()
				continue
			}
			// The rest may be on its way, or gone to another reader or by its TTL. Asking
			// on this channel puts the answer behind whatever is on its way.
			state, err := channel.QueueDeclarePassive(s.queue, true, false, false, false, nil)
			switch quiet := time.Since(since); {
			case err != nil:
				return page, err
			case state.Messages == 0 && state.Consumers > 0 && quiet > 5*quietPeriod: // A report without this consumer is of a busy queue.
				return page, nil
			case quiet > stallTime:
				return page, fmt.Errorf("%q has messages, but RabbitMQ delivers none; it may have a single active consumer", s.queue)
			}
		}
	}
	return page, nil
}

func (s *scan) visitPage(ctx context.Context, held heldPage, mode driver.ScanMode, visit driver.Visitor) error {
	page := held.deliveries
	messages := make([]deadletter.Envelope, len(page))
	for i := range page {
		messages[i] = fromParked(&page[i])
	}
	remove, visitErr := visit(messages)
	removed := make([]bool, len(page))
	defer func() { // In order, so that one frame can cover many.
		for i := range page {
			if removed[i] {
				held.acked++
				held.acker.Ack(page[i].DeliveryTag)
			}
		}
		held.acker.flush(true)
	}()
	if mode == driver.Take {
		for _, i := range remove {
			removed[i] = true
		}
	}

	var renewals outgoing
	var renewed []int
	for i := range page {
		if removed[i] {
			continue
		}
		if count, _ := page[i].Headers[headerDeliveryCount].(int64); s.renewVia != nil && count >= s.renewFrom {
			message := fromParked(&page[i]) // The visitor may have changed its own.
			copied := toCopy(&message, s.rabbit.maxHeaderBytes()-readerReserve, copyOptions{persist: s.persist, toBack: true})
			renewals.messages, renewals.errs = append(renewals.messages, copied), append(renewals.errs, nil)
			renewed = append(renewed, i)
		}
	}
	if len(renewed) == 0 {
		return visitErr
	}
	s.rabbit.publish(ctx, *s.renewVia, s.queue, &renewals, untried)
	var renewErr error
	for i, index := range renewed {
		if renewals.errs[i] == nil {
			removed[index] = true
		} else {
			renewErr = fmt.Errorf("stopped, as letters cannot be put back in %q without wearing them out: %w", s.queue, renewals.errs[i])
		}
	}
	return cmp.Or(renewErr, visitErr)
}

// finish puts back what is held, and waits until the next scan would find it.
// It fails if the broker took the letters back first.
func (s *scan) finish() (err error) {
	s.putBack()
	for _, h := range s.holds {
		if reason := <-h.closed; reason != nil && reason.Code == amqp.PreconditionFailed && strings.Contains(reason.Reason, "timed out") {
			err = fmt.Errorf("%w: reading %q took longer than RabbitMQ's consumer_timeout, so it took the letters back, "+
				"perhaps with some that were just removed; raise that, or work on fewer at a time", driver.ErrIncomplete, s.queue)
		} else if reason != nil && !reason.Server {
			err = fmt.Errorf("the scan of %q was cut short: %w", s.queue, closeReason(reason))
		}
	}
	s.unlock()
	return err
}

// putBack closes the holds, and waits until the queue has their letters. A classic queue has by then.
// A quorum queue counts a cancelled consumer until all that it took is acknowledged or returned.
func (s *scan) putBack() {
	for _, h := range s.holds {
		_ = h.channel.Close() // If it is closed already, finish says why.
	}
	for deadline := time.Now().Add(stallTime); len(s.holds) > 0 && time.Now().Before(deadline); time.Sleep(scanPoll) {
		if consumers, _ := s.admin.consumers(s.queue); consumers <= s.others {
			break
		}
	}
}
