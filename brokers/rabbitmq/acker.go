package rabbitmq

import (
	"slices"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// ackDelay is how long an acknowledgement waits for others to share its frame.
	ackDelay = 2 * time.Millisecond
	// stragglerDelay is how long it waits for an earlier delivery, before it goes alone.
	stragglerDelay = 25 * time.Millisecond
)

type acknowledger interface {
	Ack(tag uint64, multiple bool) error
	Nack(tag uint64, multiple, requeue bool) error
}

// acker settles a channel's deliveries. One acknowledgement can cover every
// delivery up to its tag, which a quorum queue commits as one entry, but only
// when none of those is still unsettled.
type acker struct {
	channel acknowledger
	// first is signalled by the first of a batch, and full by the one that completes it.
	first, full chan struct{}
	stop, done  chan struct{}

	mu       sync.Mutex
	window   int
	acks     []uint64
	releases []uint64

	// These belong to run. unsettled and held are ascending, and no tag in them exceeds highest.
	highest   uint64
	unsettled []uint64
	held      []uint64
	heldSince time.Time
}

func newAcker(channel acknowledger) *acker {
	a := &acker{
		channel: channel,
		first:   make(chan struct{}, 1), full: make(chan struct{}, 1),
		stop: make(chan struct{}), done: make(chan struct{}),
	}
	go a.run()
	return a
}

func (a *acker) setWindow(window int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.window = window
}

func (a *acker) Ack(tag uint64)     { a.add(&a.acks, tag) }
func (a *acker) Release(tag uint64) { a.add(&a.releases, tag) }

func (a *acker) add(list *[]uint64, tag uint64) {
	a.mu.Lock()
	*list = append(*list, tag)
	pending, batch := len(a.acks)+len(a.releases), max(1, a.window/4)
	a.mu.Unlock()
	if pending == 1 {
		wake.Up(a.first)
	}
	if pending == batch {
		wake.Up(a.full)
	}
}

// finish sends everything that is pending.
func (a *acker) finish() {
	close(a.stop)
	<-a.done
}

func (a *acker) run() {
	defer close(a.done)
	defer a.flush(true)
	timer := time.NewTimer(ackDelay)
	defer timer.Stop()
	for {
		if len(a.held) == 0 {
			select {
			case <-a.first:
			case <-a.stop:
				return
			}
		}
		timer.Reset(ackDelay)
		select {
		case <-a.full:
		case <-timer.C:
		case <-a.stop:
			return
		}
		a.flush(false)
	}
}

// flush ignores errors: they mean that the channel is closed, which the stream reports.
func (a *acker) flush(all bool) {
	a.mu.Lock()
	acks, releases, window := a.acks, a.releases, a.window
	a.acks, a.releases = make([]uint64, 0, cap(acks)), nil
	a.mu.Unlock()

	for _, tag := range releases {
		_ = a.channel.Nack(tag, false, true)
	}
	a.markSettled(slices.Concat(acks, releases))
	if len(a.held) == 0 {
		a.heldSince = time.Now()
	}
	a.held = append(a.held, acks...)
	slices.Sort(a.held)

	covered := len(a.held)
	if len(a.unsettled) > 0 {
		covered, _ = slices.BinarySearch(a.held, a.unsettled[0])
	}
	if covered > 0 {
		_ = a.channel.Ack(a.held[covered-1], true)
		a.held, a.heldSince = slices.Delete(a.held, 0, covered), time.Now()
	}
	// While the oldest delivery does not move, the rest must still free the window.
	if all || time.Since(a.heldSince) >= stragglerDelay || len(a.held) >= window-window/8 {
		for _, tag := range a.held {
			_ = a.channel.Ack(tag, false)
		}
		a.held = a.held[:0]
	}
}

func (a *acker) markSettled(tags []uint64) {
	if len(tags) == 0 {
		return
	}
	slices.Sort(tags)
	for a.highest < tags[len(tags)-1] {
		a.highest++
		a.unsettled = append(a.unsettled, a.highest)
	}
	// A scan leaves most of its queue unsettled, so the untouched start is skipped.
	start, _ := slices.BinarySearch(a.unsettled, tags[0])
	rest := slices.DeleteFunc(a.unsettled[start:], func(tag uint64) bool {
		_, settled := slices.BinarySearch(tags, tag)
		return settled
	})
	a.unsettled = a.unsettled[:start+len(rest)]
}
