package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	commitInterval = 100 * time.Millisecond
	// commitTimeout outlasts a busy broker, since what a last commit misses is handled again.
	commitTimeout = 10 * time.Second
	// handoverTime is how long a rebalance waits for running handlers. Slower ones run again elsewhere.
	handoverTime = 25 * time.Second
	// lapseTime is then left for those that are cancelled to return.
	lapseTime = 2 * time.Second
	// joinFailures in a row end a stream, so that its route says why it gets nothing.
	joinFailures = 3
	// joinPatience lets a start-up report a refusal, without failing on a group that is slow to rebalance.
	joinPatience  = 15 * time.Second
	watchInterval = 2 * time.Second
	trimInterval  = time.Minute
	// maxSuspects exceeds what a window holds, plus what finishes between two commits once the journal sets the pace.
	maxSuspects = 5000
)

func (k *kafka) Consume(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	return k.join(ctx, sub, window, retryTopics(sub))
}

// Drain joins the subscription's group, so it shares the partitions with any replica that still runs.
func (k *kafka) Drain(ctx context.Context, sub driver.Subscription, window int) (driver.Stream, error) {
	if known, _ := k.control(ctx, sub.Queue); known.Subscription != nil { // Failing that, the caller's names stand.
		sub = known.Subscription.subscription()
	}
	for _, name := range consumedTopics(sub) {
		if _, err := k.ensure(ctx, name, nil); err != nil {
			return nil, err
		}
	}
	return k.join(ctx, sub, window, nil)
}

func (k *kafka) join(ctx context.Context, sub driver.Subscription, window int, delayed []string) (driver.Stream, error) {
	newSignal := func() chan struct{} { return make(chan struct{}, 1) }
	s := &stream{
		kafka: k, sub: sub, delayed: delayed, window: window, partitions: map[partitionID]*partition{}, lent: map[uint64]*item{},
		reported: map[partitionID]time.Time{},
		arrived:  newSignal(), drained: newSignal(), mustCommit: newSignal(), settled: newSignal(), joined: newSignal(),
	}
	s.live, s.end = context.WithCancelCause(context.Background())
	ids := map[string]kadm.TopicID{}
	for _, name := range consumedTopics(sub) {
		t, _ := k.knownTopic(name)
		ids[name] = t.id
	}

	connected, hangUp := context.WithCancel(k.open)
	created := make(chan struct{})
	var err error
	s.client, err = k.newClient(connected, append(consumerOptions(),
		kgo.ConsumerGroup(groupID(sub)), kgo.ConsumeTopics(consumedTopics(sub)...), kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(),
		// Range is for a group that still has members on other clients.
		kgo.Balancers(kgo.CooperativeStickyBalancer(), kgo.RangeBalancer(), kgo.RoundRobinBalancer()),
		kgo.SessionTimeout(k.config.SessionTimeout), kgo.HeartbeatInterval(min(time.Second, k.config.SessionTimeout/4)),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, assigned map[string][]int32) {
			if <-created; len(assigned) == 0 { // No takeOver follows.
				wake.Up(s.joined)
			}
		}),
		kgo.AdjustFetchOffsetsFn(s.takeOver),
		kgo.OnPartitionsRevoked(func(_ context.Context, _ *kgo.Client, revoked map[string][]int32) { s.handOver(revoked) }),
		kgo.OnPartitionsLost(func(_ context.Context, _ *kgo.Client, lost map[string][]int32) { s.forget(s.revoke(lost)) }),
	)...)
	if close(created); err != nil {
		hangUp()
		return nil, err
	}
	var running sync.WaitGroup
	running.Go(s.fetch)
	running.Go(s.commitRegularly)
	running.Go(func() { s.watch(ids) })
	s.close = sync.OnceValue(func() error { return s.leave(&running, hangUp) })

	select {
	case <-s.joined:
	case <-time.After(joinPatience):
	case <-s.live.Done():
	case <-ctx.Done():
	}
	k.mu.Lock()
	if err = cmp.Or(context.Cause(s.live), ctx.Err()); k.streams == nil {
		err = driver.ErrClosed
	} else if err == nil {
		k.streams[s] = struct{}{}
	}
	k.mu.Unlock()
	if err != nil {
		_ = s.Close() // It has delivered nothing.
		return nil, err
	}
	return s, nil
}

func (s *stream) leave(running *sync.WaitGroup, hangUp context.CancelFunc) error {
	s.end(driver.ErrClosed)
	defer time.AfterFunc(commitTimeout+time.Second, hangUp).Stop()
	running.Wait()
	s.mu.Lock()
	owned := slices.Collect(maps.Values(s.partitions))
	s.mu.Unlock()
	err := s.commitLast(owned)
	s.client.CloseAllowingRebalance()
	hangUp()
	s.kafka.mu.Lock()
	defer s.kafka.mu.Unlock()
	delete(s.kafka.streams, s)
	return err
}

// takeOver finds where each newly assigned partition stands.
func (s *stream) takeOver(ctx context.Context, assigned map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
	if len(assigned) == 0 {
		return assigned, nil
	}
	names := slices.Collect(maps.Keys(assigned))
	asking, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	bounds, _ := s.kafka.bounds(asking, names...) // One partition without a leader must not stop the others.
	for name, offsets := range assigned {
		for index := range offsets {
			if _, found := bounds[partitionID{name, index}]; !found {
				bounds[partitionID{name, index}] = span{0, math.MaxInt64}
			}
		}
	}
	positions, err := s.kafka.positions(ctx, s.sub, bounds)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, offsets := range assigned {
		for index := range offsets {
			id := partitionID{name, index}
			position := positions[id]
			p := s.own(id, position.progress)
			if position.busy {
				p.suspects, p.suspectBelow = maxSuspects, position.end
			}
			offsets[index] = kgo.NewOffset().At(p.fetched).WithEpoch(-1)
		}
	}
	s.failedJoins.Store(0)
	wake.Up(s.mustCommit)
	wake.Up(s.joined) // Only now is nothing skipped, whatever its timestamp.
	return assigned, nil
}

// own needs the mutex.
func (s *stream) own(id partitionID, from progress) *partition {
	if old := s.partitions[id]; old != nil {
		s.disown(old)
	}
	p := &partition{
		partitionID: id, progress: progress{finished: from.finished, busy: true}, fetched: from.offset(), changed: true,
		isSource: id.topic == escape(s.sub.Topic), holdsRetries: slices.Contains(s.delayed, id.topic),
	}
	p.revoked, p.revoke = context.WithCancel(context.Background())
	p.lapsed, p.lapse = context.WithCancel(context.Background())
	s.partitions[id] = p
	return p
}

func (s *stream) revoke(which map[string][]int32) (revoked []*partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, indexes := range which {
		for _, index := range indexes {
			if p := s.partitions[partitionID{name, index}]; p != nil {
				s.disown(p)
				revoked = append(revoked, p)
			}
		}
	}
	return revoked
}

func (s *stream) forget(partitions []*partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range partitions {
		p.lapse()
		delete(s.partitions, p.partitionID)
	}
}

// handOver lets running handlers finish, so that the next owner neither repeats nor overtakes them.
func (s *stream) handOver(which map[string][]int32) {
	revoked := s.revoke(which)
	s.awaitHandlers(revoked, handoverTime)
	for _, p := range revoked {
		p.lapse()
	}
	s.awaitHandlers(revoked, lapseTime)
	_ = s.commitLast(revoked) // Failing that, the last commit stands.
}

func (s *stream) awaitHandlers(revoked []*partition, patience time.Duration) {
	isRunning := func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.ContainsFunc(revoked, func(p *partition) bool { return p.lent > 0 })
	}
	ctx, cancel := context.WithTimeout(s.live, patience)
	defer cancel()
	for ctx.Err() == nil && isRunning() {
		select {
		case <-s.settled:
		case <-ctx.Done():
		}
	}
}

// commitLast commits partitions for the last time.
func (s *stream) commitLast(partitions []*partition) error {
	defer s.forget(partitions)
	return s.commit(func() []*partition {
		for _, p := range partitions {
			// The next owner must look in the journal for whatever has run and is unfinished.
			p.busy, p.lent = p.lent > 0 || p.gaveBack || p.suspects > 0 && p.offset() < p.suspectBelow, 0
			p.changed = false
		}
		return partitions
	})
}

func (s *stream) commitRegularly() {
	tick := time.NewTicker(commitInterval)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-s.mustCommit:
		case <-s.live.Done():
			return
		}
		var changed []*partition
		err := s.commit(func() []*partition {
			for _, p := range s.partitions {
				if p.changed && p.revoked.Err() == nil {
					p.changed, changed = false, append(changed, p)
				}
			}
			return changed
		})
		if len(changed) == 0 {
			continue
		}
		s.mu.Lock()
		for _, p := range changed {
			p.changed, p.announced = p.changed || err != nil, p.announced || err == nil
		}
		s.mu.Unlock()
		wake.Up(s.arrived)
	}
}

// commit commits the partitions that choose returns. choose runs under the mutex.
func (s *stream) commit(choose func() []*partition) (err error) {
	s.committing.Lock()
	defer s.committing.Unlock()
	offsets, metadata := map[string]map[int32]kgo.EpochOffset{}, map[partitionID]string{}
	s.mu.Lock()
	for _, p := range choose() {
		if offsets[p.topic] == nil {
			offsets[p.topic] = map[int32]kgo.EpochOffset{}
		}
		offsets[p.topic][p.index], metadata[p.partitionID] = kgo.EpochOffset{Epoch: -1, Offset: p.offset()}, p.metadata()
	}
	s.mu.Unlock()
	if len(offsets) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), commitTimeout)
	defer cancel()
	ctx = kgo.PreCommitFnContext(ctx, func(request *kmsg.OffsetCommitRequest) error {
		for _, t := range request.Topics {
			for i, p := range t.Partitions {
				t.Partitions[i].Metadata = new(metadata[partitionID{t.Topic, p.Partition}])
			}
		}
		return nil
	})
	s.client.CommitOffsetsSync(ctx, offsets, func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, failure error) {
		if err = failure; err != nil {
			return
		}
		for _, t := range response.Topics {
			for _, p := range t.Partitions {
				err = cmp.Or(err, kerr.ErrorForCode(p.ErrorCode))
			}
		}
	})
	if isFatal(err) {
		s.end(fmt.Errorf("cannot commit for group %q: %w", groupID(s.sub), err))
	}
	return err
}

// isFatal matches the errors that the client would meet again and again, in silence.
func isFatal(err error) bool {
	return slices.ContainsFunc([]error{
		kerr.GroupAuthorizationFailed, kerr.TopicAuthorizationFailed, kerr.SaslAuthenticationFailed,
		kerr.InvalidSessionTimeout, kerr.InconsistentGroupProtocol, kerr.OffsetMetadataTooLarge, kerr.GroupMaxSizeReached,
	}, func(fatal error) bool { return errors.Is(err, fatal) })
}

// watch ends the stream when Kafka is out of reach or a topic was deleted, and reports
// a partition without a leader. The client would sit out all three in silence.
func (s *stream) watch(ids map[string]kadm.TopicID) {
	check, trim := time.NewTicker(watchInterval), time.NewTicker(trimInterval)
	defer check.Stop()
	defer trim.Stop()
	for {
		select {
		case <-check.C:
			ctx, cancel := context.WithTimeout(s.live, s.kafka.config.SessionTimeout)
			details, err := s.kafka.metadata(ctx, consumedTopics(s.sub)...)
			if cancel(); err != nil {
				s.end(fmt.Errorf("lost %s: %w", s.kafka, err))
			}
			for name, detail := range details {
				if isUnknownTopic(detail.Err) || detail.Err == nil && detail.ID != ids[name] {
					s.end(fmt.Errorf("topic %q was deleted", name))
				}
				for index, p := range detail.Partitions {
					if errors.Is(p.Err, kerr.LeaderNotAvailable) {
						s.complain(partitionID{name, index}, p.Err)
					}
				}
			}
		case <-trim.C:
			s.trim()
		case <-s.live.Done():
			return
		}
	}
}

// trim deletes finished retries and replays from the topics that would keep them for ever.
func (s *stream) trim() {
	finished := kadm.Offsets{}
	s.mu.Lock()
	for id, p := range s.partitions {
		if t, _ := s.kafka.knownTopic(id.topic); !p.isSource && t.keepsEverything() && !t.forbids(kadm.OpDelete) && p.offset() > 0 {
			finished.AddOffset(id.topic, id.index, p.offset(), -1)
		}
	}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(s.live, commitTimeout)
	defer cancel()
	_, _ = s.kafka.admin.DeleteRecords(ctx, finished) // The next round tries again.
}
