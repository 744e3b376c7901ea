package intake

import (
	"sync"

	"github.com/tailrace-go/tailrace/deadletter"
)

// progressMemory stands in for a journal on a transport that has none. Such a transport
// may take a message back in the middle of a wait, as at an acknowledgement deadline,
// and the count must outlast that. The zero value is ready, and safe for concurrent use.
type progressMemory struct {
	mu sync.Mutex
	// Two generations bound what is kept of messages that went on to another replica.
	newer, older map[string]Progress
}

const generationSize = 25_000

// memoryKey leaves headers out where it can, as a transport may add its own to each delivery.
func memoryKey(message *deadletter.Envelope) string {
	if message.ID != "" {
		message = &deadletter.Envelope{ID: message.ID, Payload: message.Payload}
	}
	return message.Fingerprint()
}

func (m *progressMemory) store(message *deadletter.Envelope, progress Progress) {
	key := memoryKey(message)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.newer == nil || len(m.newer) >= generationSize {
		m.newer, m.older = map[string]Progress{}, m.newer
	}
	m.newer[key] = progress
}

func (m *progressMemory) load(message *deadletter.Envelope) Progress {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.newer)+len(m.older) == 0 {
		return Progress{}
	}
	key := memoryKey(message)
	if progress, found := m.newer[key]; found {
		return progress
	}
	return m.older[key]
}

func (m *progressMemory) forget(message *deadletter.Envelope) {
	key := memoryKey(message)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.newer, key)
	delete(m.older, key)
}
