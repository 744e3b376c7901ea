package kafka_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/rig"
)

type operations interface {
	driver.Driver
	driver.Inspector
	driver.Pauser
	driver.Examiner
}

// queuesOf returns the queues whose names have a prefix, in order.
func queuesOf(t *testing.T, inspector driver.Inspector, prefix string) []driver.Queue {
	t.Helper()
	all, err := inspector.Queues(t.Context())
	rig.Must(t, err)
	slices.SortFunc(all, func(a, b driver.Queue) int { return strings.Compare(a.Name, b.Name) })
	return slices.DeleteFunc(all, func(q driver.Queue) bool { return !strings.HasPrefix(q.Name, prefix) })
}

func TestQueuesAreFoundByNameAlone(t *testing.T) {
	cluster, plain, route := setUp(t)
	cluster, base := cluster.With("partitions=1"), route.Topic
	topic, broker := base+"/é", cluster.Open(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: topic, Group: "eu.billing", DeadLetterQueue: base + "-failed"}))
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: topic, Queue: base + "-adopted", DeadLetterQueue: base + "-failed"}))
	rig.Publish(t, broker, topic, rig.IDs("m", 3)...)
	for _, foreign := range []string{base + "-foreign", base + "-foreign-dlt"} {
		plain.Create(foreign, 1)
		plain.Send(&kgo.Record{Topic: foreign}, &kgo.Record{Topic: foreign}, &kgo.Record{Topic: foreign})
	}
	for group, offset := range map[string]int64{base + "-slow": 1, base + "-fast": 3} {
		offsets := kadm.Offsets{}
		offsets.AddOffset(base+"-foreign", 0, offset, -1)
		rig.Must(t, plain.Admin.CommitAllOffsets(t.Context(), group, offsets))
	}

	operator := cluster.Open(t).Driver().(operations)
	listed := []driver.Queue{
		{Name: base + "-adopted", Depth: 3, ParksIn: base + "-failed"},
		{Name: base + "-failed", Parking: true},
		{Name: base + "-foreign-dlt", Parking: true, Depth: 3},
		{Name: topic + ".eu.billing", Depth: 3, ParksIn: base + "-failed"},
	}
	rig.Equal(t, "queues", queuesOf(t, operator, base), listed)
	for _, want := range append(listed, driver.Queue{Name: base + "-foreign", Depth: 2}) {
		got, err := operator.Queue(t.Context(), want.Name)
		rig.Must(t, err)
		rig.Equal(t, "queue", got, want)
	}

	park := func(name string) error {
		to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: name}}
		return intake.Send(t.Context(), operator, to, deadletter.Envelope{ID: "m"})
	}
	for _, own := range []string{topic, base + "-adopted", base + "-adopted.replay", base + "-failed.removed"} {
		rig.ErrorHas(t, park(own), "is not a parking queue", base+"-failed")
	}
	rig.Must(t, park(base+"-failed"))
	rig.Must(t, park(base+"-imported"))
	rig.Equal(t, "a new parking queue with any name", queuesOf(t, operator, base+"-imported"), []driver.Queue{{Name: base + "-imported", Parking: true, Depth: 1}})
}

// findingsOn returns the findings on the topics with a prefix, by the rest of their name and their check.
func findingsOn(t *testing.T, broker *brokers.Broker, prefix string) map[string]string {
	t.Helper()
	findings, err := broker.Driver().(operations).Examine(t.Context())
	rig.Must(t, err)
	fixes := map[string]string{}
	for _, finding := range findings {
		if rest, matches := strings.CutPrefix(finding.Subject, prefix); matches {
			_, fixes[rest+" "+finding.Check], _ = strings.Cut(finding.Fix, " --alter --topic "+finding.Subject+" --add-config ")
		}
	}
	return fixes
}

func TestExaminerFindsHolesAndItsFixesCloseThem(t *testing.T) {
	cluster, plain, route := setUp(t)
	topic, broker := route.Topic, cluster.With("partitions=1").Open(t)
	plain.Create(topic, 1, "max.message.bytes=2000000")
	plain.Create(topic+".dlq", 1, "retention.ms=-1")
	plain.Create(topic+".dlq.removed", 1, "retention.ms=-1", "retention.bytes=1000000")
	plain.Create(topic+".replay", 1, "cleanup.policy=compact", "max.message.bytes=2000000")
	plain.Create(topic+".tailrace", 1)
	plain.Create(topic+"-foreign.DLT", 1)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: topic}))
	fixes := findingsOn(t, broker, topic)
	rig.Equal(t, "fixes", fixes, map[string]string{
		".dlq size-limit":        "max.message.bytes=3048576",
		".dlq.removed retention": "retention.ms=-1,retention.bytes=-1",
		".replay compaction":     "retention.ms=-1,retention.bytes=-1,cleanup.policy=delete",
		".tailrace retention":    "cleanup.policy=compact",
		"-foreign.DLT retention": "retention.ms=-1,retention.bytes=-1",
	})
	for finding, settings := range fixes {
		for setting := range strings.SplitSeq(settings, ",") {
			key, value, _ := strings.Cut(setting, "=")
			_, err := plain.Admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: key, Value: &value}}, topic+strings.Fields(finding)[0])
			rig.Must(t, err)
		}
	}
	rig.Poll(t, "the findings to be gone", func() bool { return len(findingsOn(t, broker, topic)) == 0 })
}

func TestScanSaysWhatAnOpenTransactionHides(t *testing.T) {
	cluster, plain, route := setUp(t)
	dlq, producer := route.Topic+".dlq", cluster.Dial(t, kgo.TransactionalID(route.Topic), kgo.TransactionTimeout(5*rig.Patience))
	plain.Create(dlq, 1)
	plain.Send(&kgo.Record{Topic: dlq})
	rig.Must(t, producer.BeginTransaction())
	producer.Send(&kgo.Record{Topic: dlq})
	plain.Send(&kgo.Record{Topic: dlq})
	scan := func() (seen int, err error) {
		err = cluster.Open(t).Driver().Scan(context.Background(), dlq, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
			seen += len(page)
			return nil, nil
		})
		return seen, err
	}
	if seen, err := scan(); seen != 1 || !errors.Is(err, driver.ErrIncomplete) {
		t.Errorf("saw %d letters and %v, want 1 and ErrIncomplete", seen, err)
	}
	rig.Must(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	seen, err := scan()
	rig.Must(t, err)
	rig.Equal(t, "letters", seen, 2)
}

func TestLockOutlastsAScanUntilItIsWanted(t *testing.T) {
	cluster, plain, route := setUp(t)
	dlq := route.Topic + ".dlq"
	plain.Create(dlq, 1)
	plain.Send(&kgo.Record{Topic: dlq})
	holder := func(broker *brokers.Broker) (member string) {
		t.Helper()
		rig.Must(t, broker.Driver().Scan(t.Context(), dlq, driver.Take, func([]deadletter.Envelope) ([]int, error) {
			groups, err := plain.Admin.DescribeGroups(t.Context(), dlq+".removed")
			members := groups[dlq+".removed"].Members
			rig.Equal(t, "members", len(members), 1)
			member = members[0].MemberID
			return nil, err
		}))
		return member
	}
	first, second := cluster.Open(t), cluster.Open(t)
	original := holder(first)
	rig.Equal(t, "the next scan's member", holder(first), original)
	rig.Equal(t, "the other operator has the same member", holder(second) == original, false)
	rig.Equal(t, "the first operator has its old member", holder(first) == original, false)
}

func TestSubscriptionWithoutRightsOnItsControlTopic(t *testing.T) {
	cluster, admin, route := setUp(t)
	app, topics := *cluster, []string{route.Topic}
	app.URL = secureURL(cluster, "app:secret", "")
	for _, suffix := range []string{".retry.short", ".retry.medium", ".retry.long", ".replay", ".dlq", ".journal"} {
		topics = append(topics, route.Topic+suffix)
	}
	for _, name := range topics {
		admin.Create(name, 1, "retention.ms=-1")
	}
	_, err := admin.Admin.CreateACLs(t.Context(),
		kadm.NewACLs().Topics(topics...).Groups(route.Topic).Allow("User:app").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpAll))
	rig.Must(t, err)
	broker := app.Open(t)
	rig.Poll(t, "the rights to apply", func() bool { return broker.Declare(t.Context(), brokers.Subscription{Topic: route.Topic}) == nil })
	s := rig.Start(t, broker, route, rig.Succeed)
	s.AwaitLog("neither list nor pause", 1)
	rig.Publish(t, broker, route.Topic, "m")
	s.AwaitHandled(1)
	s.Stop()

	replica := broker.Driver().(operations)
	paused, err := replica.Paused(t.Context(), route.Topic)
	rig.Must(t, err)
	rig.Equal(t, "paused", paused, false)
	rig.ErrorHas(t, replica.SetPaused(t.Context(), route.Topic, true), "may not describe", ".tailrace")
	admin.Send(&kgo.Record{Topic: route.Topic + ".replay"}, &kgo.Record{Topic: route.Topic + ".replay"})
	queue, err := replica.Queue(t.Context(), route.Topic)
	rig.Must(t, err)
	rig.Equal(t, "the backlog of replays", queue.Depth, 2)
}
