package kafka

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

func workQueue(sub driver.Subscription, backlog driver.Stats) driver.Queue {
	return driver.Queue{Name: sub.Queue, Depth: backlog.Ready, Waiting: backlog.Waiting, ParksIn: sub.DeadLetterQueue}
}

func (k *kafka) Queue(ctx context.Context, queue string) (driver.Queue, error) {
	known, err := k.recentControl(ctx, queue)
	if err != nil && !errors.Is(err, kerr.TopicAuthorizationFailed) { // A foreign topic's users have no rights on ours.
		return driver.Queue{}, err
	}
	if known.Subscription != nil && !alwaysParks(queue) {
		sub := known.Subscription.subscription()
		backlog, err := k.backlog(ctx, sub)
		return workQueue(sub, backlog), err
	}
	name, described := escape(queue), driver.Queue{Name: queue, Parking: known.Parking || hasParkingName(queue)}
	var use usage
	if !described.Parking {
		if use, err = k.usageOf(ctx, queue); err != nil {
			return described, err
		}
	}
	if described.Parking = described.Parking || use.parking; described.Parking {
		described.Depth, err = k.countLetters(ctx, name)
	} else {
		described.Depth, err = k.largestLag(ctx, use)
	}
	return described, err
}

// registration is a subscription's names, as they were read a moment ago.
type registration struct {
	control
	read time.Time
}

// recentControl halves the requests of a replay, which asks for its target's backlog before every page.
func (k *kafka) recentControl(ctx context.Context, queue string) (control, error) {
	const life = 5 * time.Second
	if last, found := k.registrations.Load(queue); found && time.Since(last.(registration).read) < life {
		return last.(registration).control, nil
	}
	known, err := k.control(ctx, queue)
	if known.Subscription != nil {
		k.registrations.Store(queue, registration{known, time.Now()})
	}
	return known, err
}

// usage is what a topic is for, where neither its name nor a control topic says so.
type usage struct {
	topic   string
	parking bool
	// groups have offsets on the topic.
	groups  []string
	learned time.Time
}

// usageLife spares the cluster a look at all its topics and groups each time that a replay asks for a backlog.
const usageLife = 30 * time.Second

func (k *kafka) usageOf(ctx context.Context, queue string) (usage, error) {
	k.mu.Lock()
	use := k.usages[queue]
	k.mu.Unlock()
	if time.Since(use.learned) < usageLife {
		return use, nil
	}
	use = usage{topic: escape(queue), learned: time.Now()}
	if _, err := k.ensure(ctx, replayTopic(queue), nil); err == nil { // a subscription that could not register
		use.topic = replayTopic(queue)
	} else if _, err := k.ensure(ctx, use.topic, nil); err != nil {
		return use, err
	}
	c, err := k.catalog(ctx)
	if err != nil {
		return use, err
	}
	if use.parking = c.parking[use.topic] != ""; !use.parking {
		if use.groups, err = k.groupsOn(ctx, use.topic); err != nil {
			return use, err
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.usages[queue] = use
	return use, nil
}

// groupsOn leaves out groups without members if others have some, as an abandoned group's lag never shrinks.
func (k *kafka) groupsOn(ctx context.Context, name string) ([]string, error) {
	listed, err := k.admin.ListGroups(ctx)
	if err != nil {
		return nil, k.orClosed(err)
	}
	var active, empty []string
	for group, committed := range k.admin.FetchManyOffsets(ctx, listed.Groups()...) {
		if len(committed.Fetched[name]) > 0 && listed[group].State == "Empty" {
			empty = append(empty, group)
		} else if len(committed.Fetched[name]) > 0 {
			active = append(active, group)
		}
	}
	if len(active) > 0 {
		return active, nil
	}
	return empty, nil
}

func (k *kafka) largestLag(ctx context.Context, use usage) (largest int, err error) {
	bounds, err := k.bounds(ctx, use.topic)
	if err != nil {
		return 0, topicError(use.topic, err)
	}
	for _, committed := range k.admin.FetchManyOffsets(ctx, use.groups...) {
		if err := commitsError(committed.Fetched, committed.Err); err != nil {
			return 0, k.orClosed(err)
		}
		lag := 0
		for _, p := range positionsFrom(committed.Fetched, bounds, nil) {
			lag += p.unlent()
		}
		largest = max(largest, lag)
	}
	return largest, nil
}

// Queues leaves out those that this user may not look into, as Kafka does with topics.
func (k *kafka) Queues(ctx context.Context) ([]driver.Queue, error) {
	return despiteDeletions(func() ([]driver.Queue, error) {
		c, err := k.catalog(ctx)
		if err != nil {
			return nil, err
		}
		names := slices.Collect(maps.Keys(c.parking))
		for _, sub := range c.subscriptions {
			names = append(names, consumedTopics(sub)...)
		}
		slices.Sort(names)
		bounds, err := k.bounds(ctx, slices.DeleteFunc(slices.Compact(names), func(name string) bool { return !c.has(name) })...)
		if err != nil {
			return nil, err
		}
		held := map[string]map[partitionID]span{}
		for id, offsets := range bounds {
			if held[id.topic] == nil {
				held[id.topic] = map[partitionID]span{}
			}
			held[id.topic][id] = offsets
		}
		parking, err := k.parkingQueues(ctx, c, held)
		if err != nil {
			return nil, err
		}
		work, err := k.workQueues(ctx, c, held)
		return append(work, parking...), err
	})
}

func (k *kafka) parkingQueues(ctx context.Context, c *catalog, held map[string]map[partitionID]span) (queues []driver.Queue, _ error) {
	readable := kadm.TopicDetails{}
	for name := range c.parking {
		if beside := removalsTopic(name); c.has(beside) && !c.forbids(beside, kadm.OpRead) {
			readable[beside] = c.topics[beside]
		}
	}
	removed, err := k.removals.catchUp(ctx, k, readable)
	if err != nil {
		return nil, err
	}
	for name, queue := range c.parking {
		if beside := removalsTopic(name); !c.forbids(beside, kadm.OpRead) {
			letters := survey{name, c.topics[name].ID.String(), held[name], removed[beside]}
			queues = append(queues, driver.Queue{Name: queue, Parking: true, Depth: letters.letters()})
		}
	}
	return queues, nil
}

func (k *kafka) workQueues(ctx context.Context, c *catalog, held map[string]map[partitionID]span) (queues []driver.Queue, _ error) {
	var groups []string
	for _, sub := range c.subscriptions {
		groups = append(groups, groupID(sub))
	}
	slices.Sort(groups)
	commits := k.admin.FetchManyOffsets(ctx, slices.Compact(groups)...)
	for _, sub := range c.subscriptions {
		committed := commits[groupID(sub)]
		err := commitsError(committed.Fetched, committed.Err)
		if errors.Is(err, kerr.GroupAuthorizationFailed) || alwaysParks(sub.Queue) || !c.has(escape(sub.Topic)) {
			continue
		}
		bounds := map[partitionID]span{}
		for _, name := range consumedTopics(sub) {
			maps.Copy(bounds, held[name])
		}
		first, firstErr := k.firstOffsets(ctx, sub, committed.Fetched, bounds)
		if err = cmp.Or(err, firstErr); err != nil {
			return nil, k.orClosed(err)
		}
		queues = append(queues, workQueue(sub, countBacklog(sub, positionsFrom(committed.Fetched, bounds, first))))
	}
	return queues, nil
}
