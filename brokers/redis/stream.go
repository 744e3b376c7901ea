package redis

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	tendEvery = time.Second
	// staleAfter is how idle a held entry may look to consumers that are not Tailrace's.
	staleAfter = 5 * time.Second
)

// source is a stream that a subscription reads. Its number is the scripts' for it.
type source int

const (
	fromTopic source = 1
	fromInbox source = 2
)

// ref is a pending entry.
type ref struct {
	source source
	id     string
}

// stream is one consumer of a group. A fetcher fills its buffer, and settle reports what became of the entries.
type stream struct {
	driver       *redis
	presence     *presence
	sub          subscription
	topic, inbox string
	bell         string
	// scriptKeys are those that lua/consumer.lua expects.
	scriptKeys []string

	// The link is the fetcher's. Its life is the stream's.
	*link
	running sync.WaitGroup
	// leaveErr is set once running is done.
	leaveErr error

	arrived, roomy, settled chan struct{}

	mu      sync.Mutex
	window  int
	buffer  []driver.Delivery
	lastTag uint64
	held    map[uint64]ref
	// acks and releases keep their places in the window until they are on their way.
	acks, releases []ref
	// returns counts the times that entries went back, which newer ones must not overtake.
	returns int
	// emptied counts the times that the buffer did.
	emptied int
}

func (r *redis) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return r.consume(ctx, sub.Queue, window, false)
}

func (r *redis) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return r.consume(ctx, sub.Queue, window, true)
}

func (r *redis) consume(ctx context.Context, queue string, window int, draining bool) (driver.Stream, error) {
	sub, err := r.subscription(ctx, queue)
	if err != nil {
		return nil, err
	}
	p, err := r.appear(ctx, sub.Group)
	if err != nil {
		return nil, err
	}
	s := &stream{
		driver: r, presence: p, link: r.dedicated(p.life),
		sub: sub, topic: r.keys.stream(sub.Topic), inbox: r.keys.inbox(queue), bell: r.keys.bell(queue),
		arrived: make(chan struct{}, 1), roomy: make(chan struct{}, 1), settled: make(chan struct{}, 1),
		window: window, held: map[uint64]ref{},
	}
	s.scriptKeys = []string{s.topic, s.inbox, r.keys.waiting(queue), s.bell, r.keys.parkingQueues(), r.keys.ownTopics()}
	f := &fetcher{stream: s, draining: draining, batch: firstBatch}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.streams == nil {
		p.end(driver.ErrClosed)
		return nil, driver.ErrClosed
	}
	r.streams[s] = struct{}{}
	s.running.Go(func() { s.end(f.run()) })
	s.running.Go(s.settle)
	return s, nil
}

func (s *stream) call(script script, args ...any) *goredis.Cmd {
	return script.call(s.scriptKeys, append([]any{s.driver.keys.lease(""), s.presence.lease, s.sub.Group, inboxGroup}, args...)...)
}

// room is how many more entries the window takes. The caller holds mu.
func (s *stream) room() int { return s.window - len(s.held) - len(s.acks) - len(s.releases) }

// wantsMore keeps reads large while the buffer lasts. The caller holds mu.
func (s *stream) wantsMore() bool { return s.room() > 0 && 2*s.room() >= len(s.buffer) }

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	for !s.Lost() {
		if delivery, ok := s.pop(); ok {
			return delivery, nil
		}
		select {
		case <-s.arrived:
		case <-s.life.Done():
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
	return driver.Delivery{}, context.Cause(s.life)
}

func (s *stream) pop() (delivery driver.Delivery, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.buffer) == 0 {
		return delivery, false
	}
	delivery, s.buffer[0] = s.buffer[0], delivery
	if s.buffer = s.buffer[1:]; s.wantsMore() {
		wake.Up(s.roomy)
	}
	return delivery, true
}

func (s *stream) Resize(ctx context.Context, window int) error {
	var unwanted []ref
	s.mu.Lock()
	if s.window = window; window == 0 && len(s.buffer) > 0 {
		for _, delivery := range s.buffer {
			unwanted = append(unwanted, s.held[delivery.Tag])
			delete(s.held, delivery.Tag)
		}
		s.buffer = nil
		s.emptied++
	}
	s.mu.Unlock()
	wake.Up(s.roomy)
	if err := s.giveBack(ctx, unwanted); err != nil {
		s.end(err)
	}
	return context.Cause(s.life)
}

func (s *stream) giveBack(ctx context.Context, refs []ref) error {
	for batch := range slices.Chunk(refs, mostBatch) {
		args := make([]any, 0, 2*len(batch))
		for _, r := range batch {
			args = append(args, int(r.source), r.id)
		}
		if err := s.driver.all(ctx, s.call(giveBackScript, args...)); err != nil {
			return err
		}
		s.mu.Lock()
		s.returns++
		s.mu.Unlock()
	}
	return nil
}

func (s *stream) Ack(tag uint64)     { s.finish(tag, &s.acks) }
func (s *stream) Release(tag uint64) { s.finish(tag, &s.releases) }

func (s *stream) finish(tag uint64, list *[]ref) {
	s.mu.Lock()
	if r, held := s.held[tag]; held {
		delete(s.held, tag)
		*list = append(*list, r)
	}
	s.mu.Unlock()
	wake.Up(s.settled)
}

// settle sends acknowledgements as they come; those that come during a round trip share the next.
func (s *stream) settle() {
	// It has a little longer than the stream, for the last of them.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	context.AfterFunc(s.life, func() { time.AfterFunc(replyTimeout, cancel) })
	tick := time.NewTicker(tendEvery)
	defer tick.Stop()
	for !s.Lost() {
		var err error
		select {
		case <-s.settled:
			err = s.flush(ctx)
		case <-tick.C:
			err = s.driver.all(ctx, s.tend())
		case <-s.life.Done():
		}
		if err != nil {
			s.end(err)
		}
	}
	s.leaveErr = s.flush(ctx)
	if s.driver.all(ctx, s.tend(), s.call(leaveScript)) != nil {
		s.driver.abandon(s.presence.lease)
	}
	s.presence.end(driver.ErrClosed)
}

func (s *stream) tend() *goredis.Cmd {
	keep, isTopicsQueue := s.driver.keep, s.inbox == s.driver.keys.inbox(s.sub.Topic)
	return s.call(tendScript, cmp.Or(keep, defaultKeep).Milliseconds(), staleAfter.Milliseconds(), s.sub.Topic, keep > 0, isTopicsQueue)
}

func (s *stream) flush(ctx context.Context) error {
	s.mu.Lock()
	acks, releases := s.acks, s.releases
	if s.acks, s.releases = nil, nil; s.wantsMore() {
		wake.Up(s.roomy)
	}
	s.mu.Unlock()

	var commands []*goredis.Cmd
	for from, start := range map[source][]any{fromTopic: {"XACK", s.topic, s.sub.Group}, fromInbox: {"XACK", s.inbox, inboxGroup}} {
		args := start
		for _, ack := range acks {
			if ack.source == from {
				args = append(args, ack.id)
			}
		}
		if len(args) > len(start) {
			commands = append(commands, command(args...))
		}
	}
	if len(commands) > 0 {
		if err := s.driver.all(ctx, commands...); err != nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.acks = append(s.acks, acks...) // The last flush tries a new connection.
			return err
		}
	}
	return s.giveBack(ctx, releases)
}

func (s *stream) Lost() bool { return s.life.Err() != nil }

func (s *stream) Close() error {
	s.end(driver.ErrClosed)
	s.running.Wait()
	s.driver.mu.Lock()
	defer s.driver.mu.Unlock()
	delete(s.driver.streams, s)
	return s.leaveErr
}
