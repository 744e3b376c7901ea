package kafka

import (
	"slices"

	"github.com/tailrace-go/tailrace/internal/wake"
)

// Records behind a key that retries stay lent for minutes, and would fill the window.
// So a partition gets only a share of it, and its further records stand aside, in order.
// The stream's methods here need its mutex.

const (
	// crowdingRatio is how many places a partition may hold for each one that is free.
	crowdingRatio = 3
	// asideBytes of a partition's records may stand aside before its fetching pauses.
	asideBytes = 1 << 20
)

func (*kafka) WindowShare(window int) int {
	return (window*crowdingRatio + crowdingRatio) / (crowdingRatio + 1)
}

func (s *stream) hasItsShare(p *partition) bool {
	return p.lent >= crowdingRatio*(s.window-len(s.lent))
}

// takeReady returns the next record that may be lent, or nil.
func (s *stream) takeReady() *item {
	isReleased := len(s.ready) > 0 && s.ready[0].tag != 0 // It is older than whatever stands aside.
	if i := slices.IndexFunc(s.crowded, func(p *partition) bool { return !s.hasItsShare(p) }); i >= 0 && !isReleased {
		return s.takeAside(i)
	}
	for len(s.ready) > 0 && s.ready[0].partition.announced {
		next := s.ready[0]
		s.ready[0] = nil
		s.ready, s.readyBytes = s.ready[1:], s.readyBytes-next.cost()
		if !s.isFull() {
			wake.Up(s.drained)
		}
		p := next.partition
		if next.tag != 0 || len(p.aside) == 0 && (len(next.record.Key) == 0 || !s.hasItsShare(p)) {
			return next
		}
		if p.aside = append(p.aside, next); len(p.aside) == 1 {
			s.crowded = append(s.crowded, p)
		}
		s.hold(next, asideBytes)
	}
	return nil
}

func (s *stream) takeAside(crowdedIndex int) *item {
	p := s.crowded[crowdedIndex]
	next := p.aside[0]
	p.aside[0] = nil
	// Going to the back gives the other partitions their turn.
	s.crowded = slices.Delete(s.crowded, crowdedIndex, crowdedIndex+1)
	if p.aside = p.aside[1:]; len(p.aside) > 0 {
		s.crowded = append(s.crowded, p)
	}
	s.unhold(next, asideBytes)
	return next
}
