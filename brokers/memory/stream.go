package memory

import (
	"context"
	"slices"
	"sort"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

type stream struct {
	client  *client
	queue   *queue
	window  int
	lent    map[uint64]*entry
	lastTag uint64
	ended   bool
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	for !s.ended {
		q := s.queue
		q.promote()
		if len(q.ready) > 0 && len(s.lent) < s.window {
			e := shift(&q.ready)
			if !e.redelivered {
				q.delivered++
				e.number = q.delivered
			}
			s.lastTag++
			s.lent[s.lastTag] = e
			q.lent++
			return driver.Delivery{Message: e.message.Clone(), Tag: s.lastTag, Redelivered: e.redelivered}, nil
		}
		var due <-chan time.Time
		if len(q.waiting) > 0 {
			due = time.After(time.Until(q.waiting[0].due))
		}
		if err := s.client.wait(ctx, due); err != nil {
			return driver.Delivery{}, err
		}
	}
	return driver.Delivery{}, driver.ErrClosed
}

func (s *stream) Resize(ctx context.Context, window int) error {
	return s.client.do(ctx, func() error {
		s.window = window
		return nil
	})
}

func (s *stream) Ack(tag uint64) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.settle(tag)
}

func (s *stream) Release(tag uint64) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.release(tag)
}

func (s *stream) settle(tag uint64) *entry {
	e := s.lent[tag]
	if e != nil {
		delete(s.lent, tag)
		s.queue.lent--
		s.client.notify()
	}
	return e
}

func (s *stream) release(tag uint64) {
	if e := s.settle(tag); e != nil {
		e.redelivered = true
		ready := s.queue.ready
		at := sort.Search(len(ready), func(i int) bool { return !ready[i].redelivered || ready[i].number > e.number })
		s.queue.ready = slices.Insert(ready, at, e)
	}
}

func (s *stream) Lost() bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.ended
}

func (s *stream) Close() error {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.end()
	return nil
}

func (s *stream) end() {
	for tag := range s.lent {
		s.release(tag)
	}
	s.ended = true
	delete(s.client.streams, s)
	s.client.notify()
}
