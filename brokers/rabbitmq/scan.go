package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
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

	channel *amqp.Channel
	acker   *acker
	pages   int
	// kept is the depth that the queue will have once everything is back.
	kept   int
	locked bool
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
	defer s.finish()
	remaining, err := s.prepare(ctx)
	s.kept = remaining
	for size := firstPage; err == nil && remaining > 0; {
		var page []amqp.Delivery
		if page, err = s.take(min(size, remaining)); len(page) == 0 {
			break
		}
		remaining, size = remaining-len(page), nextPageSize(page)
		err = cmp.Or(err, s.visitPage(grace, page, mode, visit), ctx.Err())
	}
	return err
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
	if !strings.HasSuffix(s.queue, ".dlq") { // A route may well consume a parking queue.
		if isWork, _ := s.admin.hasExchange(hub(s.queue)); isWork { // A user who may not ask gets the benefit of the doubt.
			return 0, driver.NotParkingError(s.queue)
		}
	}
	if err := s.lock(ctx); err != nil {
		return 0, err
	}
	if depth, err = s.admin.requireDepth(s.queue); err != nil || depth == 0 {
		return 0, err
	}
	if err := s.planRenewal(ctx); err != nil {
		return 0, err
	}
	if s.channel, err = s.admin.conn.Channel(); err == nil {
		s.acker = newAcker(s.channel)
		s.acker.setWindow(4 * maxPage)
	}
	return depth, err
}

func (s *scan) lockName() string { return s.queue + ".scan" }

// lock keeps two scans from each seeing part of the queue. It is an exclusive
// queue, which ends with its connection. A user who may not declare one goes without.
func (s *scan) lock(ctx context.Context) error {
	for deadline := time.Now().Add(lockWait); !s.rabbit.config.NoDeclare; time.Sleep(scanPoll) {
		err := s.admin.call(func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(s.lockName(), false, false, true, false, amqp.Table{argQueueType: "classic"})
			return err
		})
		switch s.locked = err == nil; {
		case hasCode(err, amqp.AccessRefused):
			return nil
		case !hasCode(err, amqp.ResourceLocked) || ctx.Err() != nil:
			return cmp.Or(ctx.Err(), err)
		case time.Now().After(deadline):
			return fmt.Errorf("someone else is reading %q, and holds its letters until they finish; try again later", s.queue)
		}
	}
	return nil
}

func (s *scan) planRenewal(ctx context.Context) (err error) {
	var found settings
	if !s.rabbit.config.NoDeclare {
		if found, err = s.admin.inspect(s.queue, quorumArgs()); err != nil {
			return err
		}
	}
	if found.args[argQueueType] == "stream" {
		return fmt.Errorf("%q is a stream, not a parking queue", s.queue)
	}
	if found.known && !found.isQuorum() {
		return nil
	}
	s.persist = !found.known
	atRisk := !found.known || found.limitsDeliveries(s.admin.conn.majorVersion())
	if !atRisk {
		s.renewFrom = renewAfter
	}
	exchanges := []string{amqp.DefaultExchange}
	if subscription, conventional := strings.CutSuffix(s.queue, ".dlq"); conventional {
		exchanges = append(exchanges, hub(subscription))
	}
	for _, exchange := range exchanges {
		if err = s.rabbit.checkWrite(ctx, exchange); err == nil {
			s.renewVia = &exchange
			return nil
		} else if errors.Is(err, errNoVerdict) {
			break
		}
	}
	switch {
	case !atRisk:
		return nil
	case errors.Is(err, errNoVerdict):
		return fmt.Errorf("cannot read %q safely now: %w", s.queue, err)
	default:
		return fmt.Errorf("reading %q could use up its delivery limit and destroy letters; "+
			"give user %q write permission on amq.default, so that they can be put back as copies", s.queue, s.rabbit.uri.Username)
	}
}

// take receives up to n messages, and no more: each one costs a delivery.
func (s *scan) take(n int) (page []amqp.Delivery, err error) {
	s.pages++
	tag := "tailrace-scan-" + strconv.Itoa(s.pages)
	if err := s.channel.Qos(n, 0, false); err != nil {
		return nil, err
	}
	deliveries, err := s.channel.Consume(s.queue, tag, false, false, false, false, nil)
	if err != nil {
		return nil, fmt.Errorf("cannot read %q: %w", s.queue, err)
	}
	page, err = s.receive(deliveries, n)
	if err := s.channel.Cancel(tag, false); err != nil {
		return nil, fmt.Errorf("lost the connection while reading %q: %w", s.queue, err)
	}
	for delivery := range deliveries {
		page = append(page, delivery)
	}
	return page, err
}

func (s *scan) receive(deliveries <-chan amqp.Delivery, n int) ([]amqp.Delivery, error) {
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
			state, err := s.channel.QueueDeclarePassive(s.queue, true, false, false, false, nil)
			switch quiet := time.Since(since); {
			case err != nil:
				return page, err
			case state.Messages == 0 && quiet > 5*quietPeriod:
				return page, nil
			case quiet > stallTime:
				return page, fmt.Errorf("%q has messages, but RabbitMQ delivers none; it may have a single active consumer", s.queue)
			}
		}
	}
	return page, nil
}

func (s *scan) visitPage(ctx context.Context, page []amqp.Delivery, mode driver.ScanMode, visit driver.Visitor) error {
	messages := make([]deadletter.Envelope, len(page))
	for i := range page {
		messages[i] = fromParked(&page[i])
	}
	remove, visitErr := visit(messages)
	removed := make([]bool, len(page))
	if mode == driver.Take {
		for _, i := range remove {
			removed[i] = true
			s.kept--
			s.acker.Ack(page[i].DeliveryTag)
		}
	}

	var renewals outgoing
	var renewed []uint64
	for i := range page {
		if removed[i] {
			continue
		}
		if count, _ := page[i].Headers[headerDeliveryCount].(int64); s.renewVia != nil && count >= s.renewFrom {
			message := fromParked(&page[i]) // The visitor may have changed its own.
			copied := toCopy(&message, s.rabbit.maxHeaderBytes()-readerReserve, copyOptions{persist: s.persist, toBack: true})
			renewals.messages, renewals.errs = append(renewals.messages, copied), append(renewals.errs, nil)
			renewed = append(renewed, page[i].DeliveryTag)
		}
	}
	if len(renewed) == 0 {
		return visitErr
	}
	s.rabbit.publish(ctx, *s.renewVia, s.queue, &renewals, untried)
	var renewErr error
	for i, tag := range renewed {
		if renewals.errs[i] == nil {
			s.acker.Ack(tag)
		} else {
			renewErr = fmt.Errorf("stopped, as letters cannot be put back in %q without wearing them out: %w", s.queue, renewals.errs[i])
		}
	}
	return cmp.Or(renewErr, visitErr)
}

// finish puts back what is held, and waits until the next scan would find it.
func (s *scan) finish() {
	if s.channel != nil {
		s.acker.finish()
		_ = s.channel.Close() // Closing the connection has the same effect.
		for deadline := time.Now().Add(closeTimeout + time.Duration(s.kept)*50*time.Microsecond); time.Now().Before(deadline); time.Sleep(scanPoll) {
			if depth, exists, _ := s.admin.depth(s.queue); !exists || depth >= s.kept {
				break
			}
		}
	}
	if s.locked {
		_ = s.admin.call(func(ch *amqp.Channel) error { // It also ends with the connection, only later.
			_, err := ch.QueueDelete(s.lockName(), false, false, false)
			return err
		})
	}
}
