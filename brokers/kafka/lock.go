package kafka

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// lockWait outlasts the session of a replay that was killed.
	lockWait = 20 * time.Second
	// lockLinger is how long a lock that nobody else wants is kept for the next scan.
	// By default Kafka makes the first member of a group wait for 3 s.
	lockLinger = time.Minute
	lockPulse  = 250 * time.Millisecond
)

// lock keeps two operators from taking the same letters. It is membership of a
// consumer group: whoever has the first partition of the removals topic holds it.
type lock struct {
	// name is that of both the topic and the group.
	name    string
	topicID kadm.TopicID
	client  *kgo.Client
	// held ends when the lock is lost or released, and has the cause.
	held    context.Context //nolint:containedctx // It is the lock's lifetime.
	release func()
}

// idleLock waits for another scan. Whoever removes it from idleLocks owns its lock.
type idleLock struct {
	*lock
	stopLingering context.CancelFunc
}

// lock returns a lock that the caller must pass to unlock.
func (k *kafka) lock(ctx context.Context, parking string) (*lock, error) {
	name := removalsTopic(parking)
	t, err := k.ensure(ctx, name, keeping(1))
	switch {
	case err != nil:
		return nil, err
	case t.forbids(kadm.OpWrite):
		return nil, fmt.Errorf("this user may not write to topic %q, which says which letters were replayed", name)
	case t.settings != nil && !t.keepsEverything():
		return nil, fmt.Errorf("topic %q would forget which letters were replayed: %s", name, k.alterCommand(name, keepingSettings))
	}
	k.mu.Lock()
	idle := k.idleLocks[name]
	delete(k.idleLocks, name)
	k.mu.Unlock()
	if idle != nil {
		// After a stall, the group may have dropped a member that does not know it yet.
		if idle.stopLingering(); idle.topicID == t.id && k.isOnlyMember(ctx, idle.lock) {
			return idle.lock, nil
		}
		idle.release()
	}
	return k.acquire(ctx, parking, t.id)
}

func (k *kafka) acquire(ctx context.Context, parking string, topicID kadm.TopicID) (*lock, error) {
	name := removalsTopic(parking)
	held, lose := context.WithCancelCause(k.open)
	connected, hangUp := context.WithCancel(k.open)
	acquired := make(chan struct{}, 1)
	onLoss := func(_ context.Context, _ *kgo.Client, lost map[string][]int32) {
		if slices.Contains(lost[name], 0) {
			lose(fmt.Errorf("lost the lock on %q", parking))
		}
	}
	client, err := k.newClient(connected,
		kgo.ConsumerGroup(name), kgo.ConsumeTopics(name), kgo.DisableAutoCommit(), kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()),
		kgo.SessionTimeout(k.config.SessionTimeout), kgo.HeartbeatInterval(lockPulse),
		kgo.OnPartitionsRevoked(onLoss), kgo.OnPartitionsLost(onLoss),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, assigned map[string][]int32) {
			if slices.Contains(assigned[name], 0) {
				wake.Up(acquired)
			}
		}),
		kgo.WithHooks(groupErrors(func(err error) {
			if isFatal(err) {
				lose(fmt.Errorf("cannot join group %q, which is the lock on %q: %w", name, parking, err))
			}
		})),
	)
	l := &lock{name: name, topicID: topicID, client: client, held: held, release: func() {
		defer hangUp()
		defer lose(nil)
		defer time.AfterFunc(commitTimeout, hangUp).Stop()
		if client != nil {
			client.Close()
		}
	}}
	if err == nil {
		select {
		case <-acquired:
			return l, nil
		case <-held.Done():
			err = k.orClosed(context.Cause(held))
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-time.After(lockWait):
			err = fmt.Errorf("%w: someone else is replaying %q; try again later", driver.ErrIncomplete, parking)
		}
	}
	l.release()
	return nil, err
}

// unlock keeps the lock for this driver's next scan, until another member joins its group.
func (k *kafka) unlock(l *lock) {
	lingering, stop := context.WithTimeout(l.held, lockLinger)
	idle := &idleLock{l, stop}
	k.mu.Lock()
	keep := k.idleLocks != nil && k.idleLocks[l.name] == nil
	if keep {
		k.idleLocks[l.name] = idle
		k.lingering.Go(func() { k.linger(lingering, idle) })
	}
	k.mu.Unlock()
	if !keep {
		stop()
		l.release()
	}
}

func (k *kafka) linger(ctx context.Context, idle *idleLock) {
	defer idle.stopLingering()
	for pulse, alone := time.Tick(lockPulse), true; alone; {
		select {
		case <-pulse:
			alone = k.isOnlyMember(ctx, idle.lock)
		case <-ctx.Done():
			alone = false
		}
	}
	k.mu.Lock()
	unclaimed := k.idleLocks[idle.name] == idle
	if unclaimed {
		delete(k.idleLocks, idle.name)
	}
	k.mu.Unlock()
	if unclaimed {
		idle.release()
	}
}

func (k *kafka) isOnlyMember(ctx context.Context, l *lock) bool {
	groups, err := k.admin.DescribeGroups(ctx, l.name)
	members := groups[l.name].Members
	self, _ := l.client.GroupMetadata()
	return err == nil && len(members) == 1 && members[0].MemberID == self && l.held.Err() == nil
}

type groupErrors func(error)

func (report groupErrors) OnGroupManageError(err error) { report(err) }
