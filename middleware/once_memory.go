package middleware

import (
	"context"
	"sync"
	"time"
)

// MemoryOnceStore returns a store for one process, which a restart empties. Past
// limit marks it forgets the oldest; zero or less means 100,000.
func MemoryOnceStore(limit int) OnceStore {
	if limit <= 0 {
		limit = 100_000
	}
	return &memoryStore{limit: limit, entries: map[onceKey]memoryEntry{}}
}

type memoryStore struct {
	limit int

	mu      sync.Mutex
	entries map[onceKey]memoryEntry
	// marks is oldest first.
	marks []memoryMark
}

// memoryEntry is a claim, or without a holder a mark.
type memoryEntry struct {
	holder  string
	expires time.Time
}

type memoryMark struct {
	key   onceKey
	entry memoryEntry
}

func (s *memoryStore) Claim(_ context.Context, subscription, id, holder string, lease time.Duration) (claimed, handled bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key, now := onceKey{subscription, id}, time.Now()
	if entry := s.entries[key]; entry.expires.After(now) && entry.holder != holder {
		return false, entry.holder == "", nil
	}
	s.entries[key] = memoryEntry{holder, now.Add(lease)}
	return true, false, nil
}

func (s *memoryStore) Mark(_ context.Context, subscription, id string, retention time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	mark := memoryMark{onceKey{subscription, id}, memoryEntry{expires: now.Add(retention)}}
	s.entries[mark.key], s.marks = mark.entry, append(s.marks, mark)
	for len(s.marks) > s.limit || len(s.marks) > 0 && s.marks[0].entry.expires.Before(now) {
		if oldest := s.marks[0]; s.entries[oldest.key] == oldest.entry {
			delete(s.entries, oldest.key)
		}
		s.marks[0] = memoryMark{}
		s.marks = s.marks[1:]
	}
	return nil
}

func (s *memoryStore) Release(_ context.Context, subscription, id, holder string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if key := (onceKey{subscription, id}); s.entries[key].holder == holder {
		delete(s.entries, key)
	}
	return nil
}
