package kafka_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/triage"
)

func TestOffsetNeverPassesUnfinishedWork(t *testing.T) {
	cluster, plain, route := setUp(t)
	broker, finish := cluster.With("partitions=1").Open(t), make(chan struct{})
	s := rig.Start(t, broker, route, func(msg *message.Message) error {
		if msg.UUID == "m-000001" {
			<-finish
		}
		return nil
	})
	committedAt := func(offset int64, metadata string) {
		t.Helper()
		rig.Poll(t, fmt.Sprint("a commit at ", offset), func() bool {
			offsets, err := plain.Admin.FetchOffsets(t.Context(), route.Topic)
			commit, _ := offsets.Lookup(route.Topic, 0)
			return err == nil && commit.At == offset && commit.Metadata == metadata
		})
	}
	rig.Publish(t, broker, route.Topic, rig.IDs("m", 100)...)
	s.AwaitHandled(99)
	committedAt(1, "tailrace:1 true 1 AsQB") // one running, then 98 finished
	close(finish)
	s.AwaitHandled(100)
	s.Stop()
	committedAt(100, "tailrace:1 false 0 ")
}

func TestLetterNamesTheRecordThatFirstFailed(t *testing.T) {
	cluster, _, route := setUp(t)
	broker := cluster.With("partitions=1").Open(t)
	s := rig.Start(t, broker, route, func(msg *message.Message) error {
		if msg.UUID == "m-000007" {
			return errors.New("down")
		}
		return nil
	})
	rig.Publish(t, broker, route.Topic, rig.IDs("m", 10)...)
	s.AwaitParked(1)
	letter := rig.OnlyLetter(t, broker, route.Topic+".dlq")
	rig.Equal(t, "attempts", letter.Attempts, 3)
	rig.Equal(t, "partition", letter.Origin.Partition, new(int32(0)))
	rig.Equal(t, "offset", letter.Origin.Offset, new(int64(7)))
}

func TestOwnTopicsNeverExpire(t *testing.T) {
	cluster, plain, route := setUp(t)
	rig.Equal(t, "warnings", rig.Start(t, cluster.Open(t), route, rig.Succeed).Stop().Log, "")
	for _, suffix := range []string{".retry.short", ".retry.medium", ".retry.long", ".replay", ".dlq"} {
		described, err := plain.Admin.DescribeTopicConfigs(t.Context(), route.Topic+suffix)
		rig.Must(t, err)
		settings := map[string]string{}
		for _, setting := range described[0].Configs {
			settings[setting.Key] = setting.MaybeValue()
		}
		rig.Equal(t, suffix, [3]string{settings["retention.ms"], settings["retention.bytes"], settings["cleanup.policy"]}, [3]string{"-1", "-1", "delete"})
	}
}

func TestRecordJustUnderTheLimit(t *testing.T) {
	cluster, plain, route := setUp(t)
	const limit = 100_000
	for _, suffix := range []string{"", ".dlq"} {
		plain.Create(route.Topic+suffix, 1, fmt.Sprint("max.message.bytes=", limit))
	}
	broker := cluster.Open(t)
	s := rig.Start(t, broker, route, rig.Fail(errors.New(strings.Repeat("long ", 1000))))
	reasons := map[int]deadletter.Reason{limit - 2000: deadletter.Exhausted, limit - 450: deadletter.Exhausted, limit - 100: deadletter.Unknown}
	for size := range reasons {
		payload := make([]byte, size)
		_, _ = rand.Read(payload) // so that it does not compress
		plain.Send(&kgo.Record{Topic: route.Topic, Value: payload})
	}
	s.AwaitParked(len(reasons))
	got := map[int]deadletter.Reason{}
	for _, letter := range rig.Letters(t, broker, route.Topic+".dlq") {
		got[len(letter.Message.Payload)] = letter.Reason
	}
	rig.Equal(t, "reasons by payload size", got, reasons)
	rig.ErrorHas(t, broker.Publish(route.Topic, message.NewMessage("m", make([]byte, limit))), "the topic's limit is 100000")
}

func TestRecordThatFitsOnlyCompressed(t *testing.T) {
	cluster, plain, route := setUp(t)
	plain.Create(route.Topic+".dlq", 1)
	broker, payload := cluster.Open(t), []byte(strings.Repeat("abc", 700_000))
	s := rig.Start(t, broker, route, rig.Fail(errDown))
	cluster.Dial(t, kgo.ProducerBatchMaxBytes(8<<20)).Send(&kgo.Record{Topic: route.Topic, Value: payload})
	s.AwaitParked(1)
	rig.Equal(t, "payload bytes", len(rig.OnlyLetter(t, broker, route.Topic+".dlq").Message.Payload), len(payload))
}

func TestRaisingATopicsLimitTakesEffect(t *testing.T) {
	cluster, plain, route := setUp(t)
	plain.Create(route.Topic, 1, "max.message.bytes=5000")
	broker, large := cluster.Open(t), message.NewMessage("m", make([]byte, 20_000))
	rig.ErrorHas(t, broker.Publish(route.Topic, large), "the topic's limit is 5000")
	_, err := plain.Admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "max.message.bytes", Value: new("100000")}}, route.Topic)
	rig.Must(t, err)
	rig.Poll(t, "the publish to succeed", func() bool { return broker.Publish(route.Topic, large) == nil })
}

func TestReplayRefusesRemovalsThatWouldExpire(t *testing.T) {
	cluster, plain, route := setUp(t)
	plain.Create(route.Topic+".dlq.removed", 1)
	broker := cluster.Open(t)
	s := rig.Start(t, broker, route, failUntilReplayed)
	rig.Publish(t, broker, route.Topic, "m")
	s.AwaitParked(1)
	_, err := triage.Replay(t.Context(), broker, route.Topic+".dlq", triage.ReplayOptions{})
	rig.ErrorHas(t, err, "would forget", "retention.ms=-1")
}

func TestPlainHeadersAndTransactions(t *testing.T) {
	cluster, _, route := setUp(t)
	broker := cluster.With("partitions=1").Open(t)
	s := rig.Start(t, broker, route, rig.Fail(errDown))
	producer := cluster.Dial(t, kgo.TransactionalID(route.Topic))
	for _, commit := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit, kgo.TryAbort} {
		rig.Must(t, producer.BeginTransaction())
		producer.Send(&kgo.Record{Topic: route.Topic, Value: fmt.Append(nil, commit), Headers: []kgo.RecordHeader{
			{Key: "hop", Value: []byte("b")}, {Key: "null"}, {Key: "hop", Value: []byte{0, 0xff}}, {Key: "tailrace-types", Value: []byte("[{")},
		}})
		rig.Must(t, producer.EndTransaction(t.Context(), commit))
	}
	s.AwaitParked(1)
	rig.AwaitStats(t, broker, route.Topic, rig.Quick, brokers.Stats{Parked: 1})
	letter := rig.OnlyLetter(t, broker, route.Topic+".dlq")
	rig.Equal(t, "payload", string(letter.Message.Payload), "true")
	rig.Equal(t, "headers", letter.Message.Headers, deadletter.Headers{{Name: "hop", Value: "b"}, {Name: "null"}, {Name: "hop", Value: "\x00\xff"}})
}

func TestParkingTopicThatIsMadeAnew(t *testing.T) {
	cluster, plain, route := setUp(t)
	broker := cluster.With("partitions=1").Open(t)
	s := rig.Start(t, broker, route, failUntilReplayed)
	for round := 1; round <= 2; round++ { // The second letter has the offset of the first, which was replayed.
		rig.Publish(t, broker, route.Topic, "m")
		s.AwaitParked(round)
		rig.Replay(t, broker, route.Topic+".dlq", deadletter.Exhausted, 1)
		plain.Delete(route.Topic + ".dlq")
	}
}

func TestNamesThatKafkaForbidsAreEscaped(t *testing.T) {
	cluster, plain, route := setUp(t)
	base := route.Topic
	route.Topic += "/é"
	broker := cluster.With("partitions=1").Open(t)
	s := rig.Start(t, broker, route, failUntilReplayed)
	rig.Publish(t, broker, route.Topic, "m")
	s.AwaitParked(1)
	rig.Replay(t, broker, route.Topic+".dlq", deadletter.Exhausted, 1)
	s.AwaitHandled(1)
	rig.Equal(t, "the parking topic exists", plain.Has(base+"_2F_C3A9.dlq"), true)
}

func TestReplicasJoinAndLeaveDuringWaits(t *testing.T) {
	cluster, _, route := setUp(t)
	cluster = cluster.With("partitions=6")
	route.Retry = middleware.RetryPolicy{MaxAttempts: 20, Waits: []time.Duration{300 * time.Millisecond}}
	const keys, each = 30, 60
	var mu sync.Mutex
	finished, last, progress := map[string]int{}, map[string]string{}, make(chan struct{}, 4*keys*each)
	start := func() *rig.Service {
		return rig.Start(t, cluster.Open(t), route, func(msg *message.Message) error {
			if time.Sleep(5 * time.Millisecond); mathrand.N(10) == 0 { //nolint:gosec // Any failures will do.
				return errDown
			}
			mu.Lock()
			defer mu.Unlock()
			if key, _, keyed := strings.Cut(msg.UUID, "-"); keyed {
				if msg.UUID < last[key] {
					t.Errorf("%s finished after %s", msg.UUID, last[key])
				}
				last[key] = msg.UUID
			}
			finished[msg.UUID]++
			progress <- struct{}{}
			return nil
		})
	}
	producer, replicas := cluster.Open(t), []*rig.Service{start()}
	join := func() { replicas = append(replicas, start()) }
	leave := func() {
		rig.Equal(t, "parked", len(replicas[0].Stop().Parked), 0)
		replicas = replicas[1:]
	}
	steps := []func(){join, join, leave, join, leave, leave}
	for step, change := range steps {
		var batch []*message.Message
		for i := step * each / len(steps); i < (step+1)*each/len(steps); i++ {
			for key := range keys {
				keyed := message.NewMessage(fmt.Sprintf("k%d-%03d", key, i), nil)
				brokers.SetKey(keyed, fmt.Sprint("k", key))
				batch = append(batch, keyed, message.NewMessage(fmt.Sprintf("free%d.%d", key, i), nil))
			}
		}
		rig.Must(t, producer.Publish(route.Topic, batch...))
		for range len(batch) / 2 {
			rig.Receive(t, "progress", progress)
		}
		change()
	}
	for range keys * each {
		rig.Receive(t, "progress", progress)
	}
	rig.AwaitStats(t, producer, route.Topic, route.Retry, brokers.Stats{})
	leave()
	rig.Equal(t, "distinct messages, and duplicates", [2]int{len(finished), len(progress)}, [2]int{2 * keys * each, 0})
}

func TestRebalanceKeepsTheCountOfARetryInPlace(t *testing.T) {
	cluster, _, route := setUp(t)
	route.Ordered, route.Retry = true, middleware.RetryPolicy{MaxAttempts: 2, Waits: []time.Duration{12 * time.Second}, NoJitter: true}
	first := rig.Start(t, cluster.Open(t), route, rig.Fail(errDown))
	rig.Publish(t, cluster.Open(t), route.Topic, "m")
	due := first.AwaitRetried(1).Retried[0].RetryAt
	first.Stop()
	record := rig.Start(t, cluster.Open(t), route, rig.Fail(errDown)).AwaitParked(1)
	rig.Equal(t, "attempts on the next replica", record.Attempts("m"), []int{2})
	rig.Equal(t, "it was early", record.Calls[0].At.Before(due), false)
	rig.Equal(t, "the last error that it saw", record.Calls[0].Attempt.LastError.Message, errDown.Error())
}
