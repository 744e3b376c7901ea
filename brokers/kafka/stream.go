package kafka

import (
	"container/heap"
	"context"
	"fmt"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// Fetching pauses while this much is ready.
	readyRecords = 2000
	readyBytes   = 16 << 20
	// A partition of a retry topic is fetched while it has less than this waiting in memory.
	waitingBytes = 8 << 20
	// recordCost is what a record takes in memory, beyond its bytes.
	recordCost = 256
)

type partitionID struct {
	topic string
	index int32
}

func (id partitionID) blame(err error) error {
	if id.index < 0 { // The client blames no one partition.
		return err
	}
	return fmt.Errorf("partition %d of topic %q: %w", id.index, id.topic, err)
}

// partition is one that the stream owns, or did until revoked ended.
type partition struct {
	partitionID
	progress
	revoked context.Context //nolint:containedctx // It is the ownership's lifetime.
	revoke  context.CancelFunc
	// lapsed ends once another member may have the partition.
	lapsed context.Context //nolint:containedctx // It is the handover's lifetime.
	lapse  context.CancelFunc
	// isSource is set for the subscription's own topic, and holdsRetries for a retry topic.
	isSource, holdsRetries bool
	fetched                int64
	// suspects of the records before suspectBelow may have been running when the last owner died.
	suspects     int
	suspectBelow int64
	// gaveBack is set once a delivery was released, and so has run before.
	gaveBack bool
	// announced is set once busy is committed, which must precede the first delivery.
	announced, changed bool
	// aside has the records that wait for the partition to have a share of the window again.
	aside []*item
	// heldBytes counts those, or the waiting retries.
	heldBytes int
	paused    bool
}

type item struct {
	record      *kgo.Record
	partition   *partition
	due         time.Time
	redelivered bool
	position    driver.Position
	// tag is zero until its first delivery.
	tag uint64
}

func (i *item) cost() int { return recordCost + len(i.record.Key) + len(i.record.Value) }

type dueHeap []*item

func (h dueHeap) Len() int           { return len(h) }
func (h dueHeap) Less(i, j int) bool { return h[i].due.Before(h[j].due) }
func (h dueHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *dueHeap) Push(x any)        { *h = append(*h, x.(*item)) }

func (h *dueHeap) Pop() any {
	last := len(*h) - 1
	popped := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return popped
}

// stream is a member of a consumer group. This file has its deliveries, and group.go and fetch.go its dealings with Kafka.
type stream struct {
	kafka  *kafka
	sub    driver.Subscription
	client *kgo.Client
	// delayed are the topics whose records wait until they are due.
	delayed []string
	// live ends with the stream, and has the cause.
	live  context.Context //nolint:containedctx // It is the stream's lifetime.
	end   context.CancelCauseFunc
	close func() error
	// These wake, in turn: Next, the fetcher, the committer, a revocation, and the start-up.
	arrived, drained, mustCommit, settled, joined chan struct{}
	// committing keeps commits in the order of their snapshots.
	committing  sync.Mutex
	failedJoins atomic.Int32
	report      atomic.Pointer[func(error)]

	mu         sync.Mutex
	partitions map[partitionID]*partition
	ready      []*item
	readyBytes int
	waiting    dueHeap
	crowded    []*partition // those with records aside
	lent       map[uint64]*item
	lastTag    uint64
	window     int
	reported   map[partitionID]time.Time // when each one's trouble last was
	// lentRetry is set if the last delivery was a due retry.
	lentRetry bool
}

func (s *stream) Next(ctx context.Context) (driver.Delivery, error) {
	for s.live.Err() == nil {
		next, wait := s.lend()
		if next != nil {
			delivery := driver.Delivery{
				Message: fromRecord(next.record), Tag: next.tag, Redelivered: next.redelivered,
				Revoked: next.partition.revoked, Lapsed: next.partition.lapsed,
			}
			if next.partition.isSource {
				delivery.Position = &next.position
			}
			return delivery, nil
		}
		var due <-chan time.Time
		if wait > 0 {
			due = time.After(wait)
		}
		select {
		case <-s.arrived:
		case <-due:
		case <-s.live.Done():
		case <-ctx.Done():
			return driver.Delivery{}, ctx.Err()
		}
	}
	return driver.Delivery{}, context.Cause(s.live)
}

// lend takes due retries and other records in turn, so that neither kind starves.
// Without either it says how long until a retry is due, or zero.
func (s *stream) lend() (next *item, wait time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.lent) >= s.window {
		return nil, 0
	}
	retryIsDue := false
	if len(s.waiting) > 0 {
		wait = time.Until(s.waiting[0].due)
		retryIsDue = wait <= 0 && s.waiting[0].partition.announced
	}
	if !retryIsDue || s.lentRetry {
		next = s.takeReady()
	}
	if s.lentRetry = next == nil && retryIsDue; s.lentRetry {
		next = heap.Pop(&s.waiting).(*item)
		s.unhold(next, waitingBytes)
	}
	if next == nil {
		return nil, wait
	}
	p := next.partition
	if p.suspects > 0 && next.record.Offset < p.suspectBelow {
		p.suspects--
		next.redelivered = true
	}
	if next.tag == 0 {
		s.lastTag++
		next.tag = s.lastTag
	}
	s.lent[next.tag] = next
	p.lent, p.changed = p.lent+1, true
	return next, 0
}

func (s *stream) isFull() bool { return len(s.ready) >= readyRecords || s.readyBytes >= readyBytes }

// hold counts a record that stays in memory, and pauses its partition past a limit.
func (s *stream) hold(held *item, limit int) {
	p := held.partition
	if p.heldBytes += held.cost(); p.heldBytes > limit && !p.paused {
		s.setPaused(p, true)
	}
}

func (s *stream) unhold(held *item, limit int) {
	p := held.partition
	if p.heldBytes -= held.cost(); p.heldBytes < limit/2 && p.paused {
		s.setPaused(p, false)
	}
}

func (s *stream) setPaused(p *partition, paused bool) {
	which := map[string][]int32{p.topic: {p.index}}
	if p.paused = paused; paused {
		s.client.PauseFetchPartitions(which)
	} else {
		s.client.ResumeFetchPartitions(which)
	}
}

// accept takes in a fetched record. It needs the mutex.
func (s *stream) accept(p *partition, record *kgo.Record) {
	p.finished.add(p.fetched, record.Offset) // compacted away, aborted or expired
	p.fetched, p.changed = record.Offset+1, true
	switch next := (&item{record: record, partition: p, position: driver.Position{Partition: p.index, Offset: record.Offset}}); {
	case record.Attrs.IsControl():
		p.finished.add(record.Offset, record.Offset+1)
	case p.finished.has(record.Offset):
	case p.holdsRetries:
		next.due = dueTime(record)
		heap.Push(&s.waiting, next)
		s.hold(next, waitingBytes)
	default:
		s.ready, s.readyBytes = append(s.ready, next), s.readyBytes+next.cost()
	}
}

// disown drops a partition's undelivered records. It needs the mutex.
func (s *stream) disown(p *partition) {
	p.revoke()
	s.ready = slices.DeleteFunc(s.ready, func(i *item) bool {
		if i.partition == p {
			s.readyBytes -= i.cost()
		}
		return i.partition == p
	})
	s.waiting = slices.DeleteFunc(s.waiting, func(i *item) bool { return i.partition == p })
	heap.Init(&s.waiting)
	p.aside, s.crowded = nil, slices.DeleteFunc(s.crowded, func(other *partition) bool { return other == p })
	if p.paused {
		s.setPaused(p, false)
	}
	wake.Up(s.drained)
	wake.Up(s.arrived)
}

// Resize has nothing to give back: what was fetched stays with the partition's owner.
func (s *stream) Resize(_ context.Context, window int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window = window
	return nil
}

func (s *stream) Ack(tag uint64) {
	s.settle(tag, func(done *item) { done.partition.finished.add(done.record.Offset, done.record.Offset+1) })
}

func (s *stream) Release(tag uint64) {
	s.settle(tag, func(back *item) {
		if back.redelivered, back.partition.gaveBack = true, true; back.partition.revoked.Err() != nil {
			return
		}
		at := sort.Search(len(s.ready), func(i int) bool { return s.ready[i].tag == 0 || s.ready[i].tag > tag })
		s.ready, s.readyBytes = slices.Insert(s.ready, at, back), s.readyBytes+back.cost()
	})
}

func (s *stream) settle(tag uint64, record func(*item)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	settled := s.lent[tag]
	if len(s.lent) >= s.window || len(s.ready) == 0 {
		wake.Up(s.arrived)
	}
	delete(s.lent, tag)
	p := settled.partition
	p.lent, p.changed = p.lent-1, true
	if record(settled); p.lent == 0 {
		wake.Up(s.settled)
	}
}

func (s *stream) Lost() bool { return s.live.Err() != nil }

func (s *stream) Close() error { return s.close() }
