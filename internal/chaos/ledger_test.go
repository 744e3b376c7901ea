package chaos

import (
	"fmt"
	"slices"
	"sync"
)

// ledger sets what the broker confirmed against what became of it. Letters
// count only when they are found in the parking queue, never on a service's word.
type ledger struct {
	mu        sync.Mutex
	confirmed []string
	handled   map[string]int
	parked    map[string]int
	// resent counts messages that were published again, as their first outcome was unknown.
	resent int
}

func newLedger() *ledger { return &ledger{handled: map[string]int{}, parked: map[string]int{}} }

func (l *ledger) write(entry func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry()
}

type audit struct {
	confirmed, resent, duplicates int
	lost, healthyParked           []string
}

func (l *ledger) audit() audit {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := audit{confirmed: len(l.confirmed), resent: l.resent}
	for _, id := range l.confirmed {
		ends := l.handled[id] + l.parked[id]
		a.duplicates += max(0, ends-1)
		if ends == 0 {
			a.lost = append(a.lost, id)
		}
		if l.parked[id] > 0 && !isBad(id) {
			a.healthyParked = append(a.healthyParked, id)
		}
	}
	slices.Sort(a.lost)
	return a
}

func (a audit) String() string {
	return fmt.Sprintf("%d confirmed, %d lost, %d healthy parked, %d duplicates (the producer resent %d)",
		a.confirmed, len(a.lost), len(a.healthyParked), a.duplicates, a.resent)
}
