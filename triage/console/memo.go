package console

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"
)

// memo asks the broker in the background, once for all the tabs that have the same question.
type memo[T any] struct {
	work            *background
	maxAge, timeout time.Duration
	// most bounds the questions that are kept.
	most int
	// neglect, if set, is how long a question is pursued after it was last asked.
	neglect time.Duration

	mu        sync.Mutex
	questions map[string]*question[T]
}

type question[T any] struct {
	last answer[T]
	// asking is closed when the answer is in, and nil when none is expected.
	asking chan struct{}
	// giveUp ends the asking when it is neglected.
	giveUp *time.Timer
}

type answer[T any] struct {
	value T
	err   error
	// at is zero if there has been no answer yet.
	at time.Time
	// pending is set if this answer is out of date, and a newer one is on its way.
	pending bool
}

const (
	// errorAge is long enough for a page that was loading to fetch its error.
	errorAge = 3 * time.Second
	// mostQuestions bounds what visitors can make the console keep, or do at once.
	mostQuestions = 4096
)

var errBusy = errors.New("the console has too much to do; try again in a moment")

func (m *memo[T]) init(work *background, maxAge, timeout time.Duration) {
	m.work, m.maxAge, m.timeout, m.most, m.questions = work, maxAge, timeout, mostQuestions, map[string]*question[T]{}
}

func (m *memo[T]) isFresh(q *question[T]) bool {
	age := time.Since(q.last.at)
	return age < m.maxAge && (q.last.err == nil || age < errorAge)
}

// get returns a fresh answer, or the last one if ctx ends first.
func (m *memo[T]) get(ctx context.Context, key string, ask func(context.Context) (T, error)) answer[T] {
	m.mu.Lock()
	defer m.mu.Unlock()
	q := m.questions[key]
	if q == nil {
		if q = m.add(key); q == nil {
			return answer[T]{err: errBusy, at: time.Now()}
		}
	}
	if m.isFresh(q) {
		return q.last
	}
	if q.asking == nil {
		q.asking = make(chan struct{})
		stop := m.work.start(func(ctx context.Context) {
			ctx, cancel := context.WithTimeout(ctx, m.timeout)
			defer cancel()
			value, err := ask(ctx)
			m.mu.Lock()
			defer m.mu.Unlock()
			close(q.asking)
			q.last, q.asking = answer[T]{value: value, err: err, at: time.Now()}, nil
		})
		if m.neglect > 0 {
			q.giveUp = time.AfterFunc(m.neglect, stop)
		}
	} else if q.giveUp != nil {
		q.giveUp.Reset(m.neglect)
	}
	asking := q.asking
	m.mu.Unlock()
	select {
	case <-asking:
	case <-ctx.Done():
	}
	m.mu.Lock()
	last := q.last
	last.pending = q.asking == asking
	return last
}

// add returns nil if there is no room.
func (m *memo[T]) add(key string) *question[T] {
	maps.DeleteFunc(m.questions, func(_ string, q *question[T]) bool {
		return q.asking == nil && time.Since(q.last.at) > m.maxAge+time.Minute
	})
	if len(m.questions) >= m.most {
		var oldest *question[T]
		var oldestKey string
		for other, q := range m.questions {
			if q.asking == nil && (oldest == nil || q.last.at.Before(oldest.last.at)) {
				oldest, oldestKey = q, other
			}
		}
		if oldest != nil {
			delete(m.questions, oldestKey)
		}
	}
	if len(m.questions) < m.most {
		m.questions[key] = &question[T]{}
	}
	return m.questions[key]
}

// peek returns the last answer, however old, and asks nothing.
func (m *memo[T]) peek(key string) (value T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if q := m.questions[key]; q != nil {
		value = q.last.value
	}
	return value
}

// put keeps an answer that came by another way.
func (m *memo[T]) put(key string, value T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if q := m.add(key); q != nil {
		q.last = answer[T]{value: value, at: time.Now()}
	}
}

// forget drops every answer, and those that are on their way.
func (m *memo[T]) forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.questions)
}
