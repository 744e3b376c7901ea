package nats

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

// linger is how long verdicts and small pulls wait for more, to share a write. No delivery waits for it.
const linger = 2 * time.Millisecond

var errStreamClosed = errors.New("the stream is closed")

// stream merges a subscription's consumers: the topic's, and that of its retries and replays.
// A delivery's tag is its sequence number, and then the index of its source.
type stream struct {
	client  *client
	link    *link
	sources []*source
	census  *nats.Subscription

	alive   context.Context //nolint:containedctx // It is the stream's lifetime.
	end     context.CancelCauseFunc
	running sync.WaitGroup
	closing sync.Once
	// arrived wakes Next, and chores the goroutine that writes.
	arrived, chores chan struct{}

	mu     sync.Mutex
	window int
	// held has the subject that settles each delivery, until it is settled. buffer has those that Next has not returned.
	held     map[uint64]string
	buffer   []driver.Delivery
	verdicts []verdict
	// lingering is set while later runs, to wake the goroutine that writes.
	lingering bool
	later     *time.Timer

	// writing keeps the verdicts in order, and guards written, whose memory they take turns with.
	writing sync.Mutex
	written []verdict
}

const sourceBits = 2

func (s *stream) sourceOf(tag uint64) *source { return s.sources[tag&(1<<sourceBits-1)] }

type verdict struct {
	tag     uint64
	subject string
	body    string
}

const (
	verdictAck     = "+ACK"
	verdictRelease = "-NAK"
	verdictRenew   = "+WPI"
)

func (c *client) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return c.consume(ctx, sub, window, false)
}

func (c *client) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return c.consume(ctx, sub, window, true)
}

func (c *client) consume(ctx context.Context, sub driver.Subscription, window int, drain bool) (driver.Stream, error) {
	s := &stream{client: c, window: window, held: map[uint64]string{}, arrived: make(chan struct{}, 1), chores: make(chan struct{}, 1)}
	s.later = time.AfterFunc(linger, func() { wake.Up(s.chores) })
	err := c.do(ctx, func(ctx context.Context, l *link) error {
		s.link = l
		if err := s.findSources(ctx, sub, drain); err != nil {
			return err
		}
		return s.join(ctx, sub.Queue)
	})
	if err != nil {
		return nil, err
	}
	s.alive, s.end = context.WithCancelCause(s.link.alive)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.streams == nil {
		s.end(driver.ErrClosed)
		return nil, errors.Join(driver.ErrClosed, s.census.Unsubscribe())
	}
	c.streams[s] = struct{}{}
	s.running.Go(s.write)
	s.running.Go(s.watch)
	wake.Up(s.chores)
	return s, nil
}

func (s *stream) findSources(ctx context.Context, sub driver.Subscription, drain bool) error {
	found, err := s.link.findSubscription(ctx, sub.Queue)
	if err != nil {
		return err
	}
	topic, due, err := s.link.consumers(ctx, found)
	if err != nil {
		return err
	}
	consumers := []*jetstream.ConsumerInfo{topic, due}
	if drain { // Acknowledging a schedule deletes it.
		config := s.link.consumerBlueprint(drainConsumer, waitSubject(sub.Queue, "*"))
		config.InactiveThreshold = time.Minute
		waiting, err := s.link.js.CreateOrUpdateConsumer(ctx, found.Config.Name, config)
		if err != nil {
			return err
		}
		consumers = append(consumers, waiting.CachedInfo())
	}
	for i, consumer := range consumers {
		s.sources = append(s.sources, newSource(s.link, consumer, i))
		if err := s.link.probeConsumer(ctx, consumer); err != nil {
			return err
		}
	}
	s.sources[0].subject = found.subject()
	s.sources[0].unparks = found.subject() == parkedSubject(sub.Queue)
	return nil
}

func (s *stream) receive(from *source, msg *nats.Msg) {
	if statusOf(msg) != "" {
		s.receiveStatus(from, msg)
		return
	}
	about, valid := readReceipt(msg.Reply)
	if !valid {
		return
	}
	delivery := driver.Delivery{Message: from.envelope(msg), Tag: about.sequence<<sourceBits | from.index, Redelivered: about.deliveries > 1}
	s.mu.Lock()
	from.asked, from.backlog, from.heard, from.lastReceipt = max(0, from.asked-1), about.backlog, true, msg.Reply
	// A lease can lapse while the message is still here, as when the process was suspended.
	if _, duplicate := s.held[delivery.Tag]; !duplicate {
		s.buffer = append(s.buffer, delivery)
	}
	s.held[delivery.Tag] = msg.Reply
	if from.asked == 0 {
		s.writeSoon(s.window - len(s.held))
	}
	s.mu.Unlock()
	wake.Up(s.arrived)
}

// writeSoon does so at once if there are enough places to ask for.
func (s *stream) writeSoon(places int) {
	if places >= worthAPull(s.window) {
		wake.Up(s.chores)
	} else if !s.lingering {
		s.lingering = true
		s.later.Reset(linger)
	}
}

func (s *stream) receiveStatus(from *source, msg *nats.Msg) {
	unfilled, err := strconv.Atoi(msg.Header.Get("Nats-Pending-Messages"))
	if statusOf(msg) != statusExpired || err != nil {
		s.end(fmt.Errorf("the consumer %q: %w", from.info.Name, statusError(msg)))
		return
	}
	s.mu.Lock()
	from.asked, from.backlog, from.heard = max(0, from.asked-unfilled), 0, true
	s.mu.Unlock()
	wake.Up(s.chores)
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	for s.alive.Err() == nil {
		s.mu.Lock()
		// Each source may fill the window's free places, so together they can bring more.
		if len(s.buffer) > 0 && len(s.held)-len(s.buffer) < s.window {
			delivery := s.buffer[0]
			s.buffer[0], s.buffer = driver.Delivery{}, s.buffer[1:]
			s.mu.Unlock()
			return delivery, nil
		}
		s.mu.Unlock()
		select {
		case <-s.arrived:
		case <-s.alive.Done():
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
	return driver.Delivery{}, context.Cause(s.alive)
}

func (s *stream) Ack(tag uint64)     { s.settle(tag, verdictAck) }
func (s *stream) Release(tag uint64) { s.settle(tag, verdictRelease) }

func (s *stream) settle(tag uint64, body string) {
	s.mu.Lock()
	full := len(s.held)-len(s.buffer) >= s.window
	s.settleLocked(tag, body)
	s.writeSoon(len(s.verdicts))
	s.mu.Unlock()
	if full {
		wake.Up(s.arrived)
	}
}

func (s *stream) settleLocked(tag uint64, body string) {
	if subject, held := s.held[tag]; held {
		delete(s.held, tag)
		s.verdicts = append(s.verdicts, verdict{tag, subject, body})
	}
}

// write sends verdicts and pulls as they arise, and renews the leases.
func (s *stream) write() {
	renewal := time.NewTicker(s.pulse())
	defer renewal.Stop()
	for {
		select {
		case <-s.chores:
		case <-renewal.C:
			s.mu.Lock()
			// All are renewed, and in order, so that they also lapse in order.
			for _, tag := range slices.Sorted(maps.Keys(s.held)) {
				s.verdicts = append(s.verdicts, verdict{tag, s.held[tag], verdictRenew})
			}
			s.mu.Unlock()
		case <-s.alive.Done():
			return
		}
		if err := s.flush(); err != nil {
			s.end(err)
		}
	}
}

// pulse is a quarter of the shortest lease.
func (s *stream) pulse() time.Duration {
	pulse := longestPull
	for _, source := range s.sources {
		pulse = min(pulse, source.pulse)
	}
	return pulse
}

func (s *stream) flush() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	var batches [1 << sourceBits]int
	s.mu.Lock()
	verdicts := s.verdicts
	s.verdicts, s.written, s.lingering = s.written[:0], verdicts, false
	for i, source := range s.sources {
		batches[i] = source.plan(s.window, len(s.held))
	}
	s.mu.Unlock()
	for _, v := range verdicts {
		if err := s.sourceOf(v.tag).pass(v); err != nil {
			return err
		}
	}
	for i, source := range s.sources {
		if batches[i] > 0 {
			if err := source.pull(batches[i], func(msg *nats.Msg) { s.receive(source, msg) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// watch asks after a consumer that has been silent, as it is when it has no pull to answer.
// One that was deleted and made anew must not get this one's acknowledgements.
func (s *stream) watch() {
	tick := time.NewTicker(2 * longestPull)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-s.alive.Done():
			return
		}
		for _, source := range s.sources {
			s.mu.Lock()
			heard, asked := source.heard, source.asked
			source.heard = false
			s.mu.Unlock()
			if heard {
				continue
			}
			if err := source.check(s.alive); err != nil {
				s.end(err)
				return
			}
			s.mu.Lock()
			if !source.heard && time.Since(source.askedAt) > 2*longestPull { // Its pulls went with a leader.
				source.asked = max(0, source.asked-asked)
			}
			s.mu.Unlock()
			wake.Up(s.chores)
		}
	}
}

func (s *stream) Resize(ctx context.Context, window int) error {
	if s.Lost() {
		return context.Cause(s.alive)
	}
	if window > 0 {
		s.mu.Lock()
		s.window = window
		s.mu.Unlock()
		wake.Up(s.chores)
		wake.Up(s.arrived)
		return nil
	}
	err := s.giveBack(ctx, false)
	if err != nil {
		s.end(err)
	}
	return err
}

// giveBack stops the flow, and releases in order what Next has not returned, or everything.
func (s *stream) giveBack(ctx context.Context, everything bool) (err error) {
	s.writing.Lock()
	s.mu.Lock()
	s.window = 0
	s.mu.Unlock()
	for _, source := range s.sources {
		err = errors.Join(err, source.cancelPulls(ctx))
	}
	s.writing.Unlock()

	s.mu.Lock()
	var tags []uint64
	if everything {
		tags = slices.Collect(maps.Keys(s.held))
	} else {
		for _, delivery := range s.buffer {
			tags = append(tags, delivery.Tag)
		}
	}
	slices.Sort(tags)
	for _, tag := range tags {
		s.settleLocked(tag, verdictRelease)
	}
	s.buffer = nil
	var receipts []string
	for _, source := range s.sources {
		if source.asked = 0; source.lastReceipt != "" {
			receipts = append(receipts, source.lastReceipt)
		}
	}
	s.mu.Unlock()
	if err = errors.Join(err, s.flush()); err != nil {
		return err
	}
	for _, receipt := range receipts {
		err = errors.Join(err, s.link.awaitVerdicts(ctx, receipt))
	}
	return err
}

func (s *stream) Lost() bool { return s.alive.Err() != nil }

func (s *stream) Close() error { return s.shutDown(errStreamClosed) }

func (s *stream) shutDown(cause error) (err error) {
	s.closing.Do(func() {
		lost := s.Lost()
		s.end(cause)
		s.running.Wait()
		if lost { // Its consumer may be another by now.
			s.mu.Lock()
			s.verdicts = nil
			s.mu.Unlock()
		}
		ctx, cancel := context.WithTimeout(s.link.alive, answerTimeout)
		defer cancel()
		if err = s.giveBack(ctx, true); lost {
			err = nil
		}
		_ = s.census.Unsubscribe() // It fails only on a closed connection.
		s.client.mu.Lock()
		defer s.client.mu.Unlock()
		delete(s.client.streams, s)
	})
	return err
}
