package memory

import (
	"context"
	"slices"
	"sort"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// queue is guarded by its Server's mutex, like everything in this package.
type queue struct {
	parking   bool
	paused    bool
	parksIn   string
	topics    []string
	ready     []*entry
	waiting   []*entry // soonest first
	lent      int
	delivered uint64
}

type entry struct {
	message     deadletter.Envelope
	due         time.Time
	redelivered bool
	// number is its place in the order of delivery, which it keeps when it is given back.
	number uint64
	// taken is set while a scan that may remove the entry holds it.
	taken bool
}

func (q *queue) push(message deadletter.Envelope, delay time.Duration) {
	added := &entry{message: message}
	if delay <= 0 {
		q.promote()
		q.ready = append(q.ready, added)
		return
	}
	added.due = time.Now().Add(delay)
	at := sort.Search(len(q.waiting), func(i int) bool { return q.waiting[i].due.After(added.due) })
	q.waiting = slices.Insert(q.waiting, at, added)
}

// promote moves the retries that are due to the ready list.
func (q *queue) promote() {
	for len(q.waiting) > 0 && !q.waiting[0].due.After(time.Now()) {
		q.ready = append(q.ready, shift(&q.waiting))
	}
}

func shift(entries *[]*entry) *entry {
	first := (*entries)[0]
	(*entries)[0] = nil
	*entries = (*entries)[1:]
	return first
}

func (s *Server) ensure(name string, parking bool) *queue {
	if s.queues == nil {
		s.queues = map[string]*queue{}
	}
	if s.queues[name] == nil {
		s.queues[name] = &queue{}
	}
	s.queues[name].parking = s.queues[name].parking || parking
	return s.queues[name]
}

func (s *Server) notify() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// wait releases the mutex until something changes or the alarm rings.
func (s *Server) wait(ctx context.Context, alarm <-chan time.Time) error {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	changed := s.changed
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-changed:
	case <-alarm:
	case <-ctx.Done():
	}
	return ctx.Err()
}
