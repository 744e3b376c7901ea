package kafka_test

import (
	"errors"
	"math"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// These need only Go. kfake stands in where real Kafka cannot be made to fail on cue.

func TestBadURLsAndUnreachableBrokers(t *testing.T) {
	t.Parallel()
	gone := rig.Listen(t)
	rig.Must(t, gone.Close())
	at := "kafka://" + gone.Addr().String()
	for url, cause := range map[string]string{
		at + "," + gone.Addr().String():                   "connection refused",
		at + "?partitioner=crc32":                         "java or sarama",
		at + "?start=yesterday":                           "RFC 3339",
		at + "?partitions=-1":                             `"partitions"`,
		at + "?tls=maybe":                                 "true or false",
		at + "?cacertfile=missing.pem":                    "no such file",
		at + "?sasl=plain":                                "no user",
		at + "?acks=1":                                    "unknown",
		at + "/orders":                                    "must look like",
		"kafka://":                                        "must look like",
		"kafka://app:hunter2@127.0.0.1:1":                 "no TLS",
		"kafka://app:hunter2@127.0.0.1:1?sasl=gssapi":     "must be plain",
		"kafka://app:12?hunter@127.0.0.1:1":               "percent-encode",
		"kafka://app:hunter/2@127.0.0.1:1?sasl=plain":     "percent-encode",
		"kafka://app:hunter2@127.0.0.1:1?sasl=plain&x=%z": "must look like",
	} {
		rig.Refused(t, url, cause)
	}
}

func fakeCluster(t *testing.T) (*kfake.Cluster, *brokers.Broker) {
	t.Helper()
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3))
	rig.Must(t, err)
	t.Cleanup(cluster.Close)
	broker, err := brokers.Open(t.Context(), "kafka://"+strings.Join(cluster.ListenAddrs(), ","))
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return cluster, broker
}

func TestRefusedLetterIsHeld(t *testing.T) {
	cluster, broker := fakeCluster(t)
	route := router.Route{Topic: "orders", Retry: rig.Quick}
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	rig.Publish(t, broker, "orders", "m")
	var refusing atomic.Bool
	refusing.Store(true)
	cluster.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		response := request.ResponseKind().(*kmsg.ProduceResponse)
		for _, topic := range request.(*kmsg.ProduceRequest).Topics {
			answer := kmsg.ProduceResponseTopic{Topic: topic.Topic, TopicID: topic.TopicID}
			for _, partition := range topic.Partitions {
				answer.Partitions = append(answer.Partitions, kmsg.ProduceResponseTopicPartition{Partition: partition.Partition, ErrorCode: kerr.PolicyViolation.Code})
			}
			response.Topics = append(response.Topics, answer)
		}
		return response, nil, refusing.Load()
	})
	s := rig.Start(t, broker, route, rig.Fail(middleware.Permanent(errDown)))
	s.AwaitLog("POLICY_VIOLATION", 2)
	refusing.Store(false)
	rig.Equal(t, "calls", len(s.AwaitParked(1).Calls), 1)
	rig.Equal(t, "reason", rig.OnlyLetter(t, broker, "orders.dlq").Reason, deadletter.Permanent)
}

// endEpochsAt says where the log of an earlier leader ended. By itself kfake says that
// it does not know, unless a later leader has written, and a client then reads records again.
func endEpochsAt(cluster *kfake.Cluster, offset int64) {
	cluster.ControlKey(int16(kmsg.OffsetForLeaderEpoch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		response := request.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
		for _, topic := range request.(*kmsg.OffsetForLeaderEpochRequest).Topics {
			answer := kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic.Topic}
			for _, p := range topic.Partitions {
				answer.Partitions = append(answer.Partitions, kmsg.OffsetForLeaderEpochResponseTopicPartition{Partition: p.Partition, LeaderEpoch: p.LeaderEpoch, EndOffset: offset})
			}
			response.Topics = append(response.Topics, answer)
		}
		return response, nil, true
	})
}

func TestLogThatWasCutBackIsReadAgain(t *testing.T) {
	cluster, broker := fakeCluster(t)
	endEpochsAt(cluster, 0)
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	rig.Publish(t, broker, "orders", "m")
	s.AwaitHandled(1)
	cluster.ShufflePartitionLeaders()
	s.AwaitLog("lost records", 1)
	rig.Equal(t, "handled", s.AwaitHandled(2).Handled[:2], []string{"m", "m"})
}

func TestLeadersMoveAndCommitsFail(t *testing.T) {
	cluster, broker := fakeCluster(t)
	endEpochsAt(cluster, math.MaxInt64)
	s := rig.Start(t, broker, router.Route{Topic: "orders", Retry: rig.Quick}, failUntilReplayed)
	var commits atomic.Int32
	cluster.ControlKey(int16(kmsg.OffsetCommit), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		return nil, net.ErrClosed, commits.Add(1)%3 == 0
	})
	for _, id := range rig.IDs("m", 5) {
		rig.Publish(t, broker, "orders", id)
		cluster.ShufflePartitionLeaders()
	}
	s.AwaitParked(5)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Parked: 5})
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 5)
	s.AwaitHandled(5)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
	record := s.Stop()
	rig.Equal(t, "handled", record.HandledIDs(), rig.IDs("m", 5))
	rig.Equal(t, "calls", len(record.Calls), 5*(rig.Quick.MaxAttempts+1))
}

func TestAPartitionWithoutALeaderStopsNoOther(t *testing.T) {
	cluster, broker := fakeCluster(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	rig.Publish(t, broker, "orders", "m")
	cluster.ControlKey(int16(kmsg.ListOffsets), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		response, affected := request.ResponseKind().(*kmsg.ListOffsetsResponse), false
		for _, topic := range request.(*kmsg.ListOffsetsRequest).Topics {
			answer := kmsg.ListOffsetsResponseTopic{Topic: topic.Topic}
			for _, partition := range topic.Partitions {
				affected = affected || topic.Topic == "orders.retry.long" && partition.Partition == 2
				answer.Partitions = append(answer.Partitions, kmsg.ListOffsetsResponseTopicPartition{Partition: partition.Partition, ErrorCode: kerr.LeaderNotAvailable.Code})
			}
			response.Topics = append(response.Topics, answer)
		}
		return response, nil, affected
	})
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	rig.Equal(t, "handled", s.AwaitHandled(1).Handled, []string{"m"})
}

func TestAPartitionThatLosesItsLeaderIsReported(t *testing.T) {
	cluster, broker := fakeCluster(t)
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Metadata}, Topic: "orders", Partitions: []int32{1}, Err: kerr.LeaderNotAvailable, Count: -1})
	s.AwaitLog(`partition 1 of topic \"orders\": LEADER_NOT_AVAILABLE`, 1)
}

// From version 10 commits name their topics by id, which the client can forget while it looks them up.
func TestCommitsAreFetchedByTopicName(t *testing.T) {
	cluster, broker := fakeCluster(t)
	versions := make(chan int16, 1)
	cluster.ControlKey(int16(kmsg.OffsetFetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.DropControl()
		versions <- request.GetVersion()
		return nil, net.ErrClosed, false
	})
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
	rig.Equal(t, "version", rig.Receive(t, "a request", versions), 9)
}

func TestRetriesThatAreAlwaysDueStarveNoNewMessage(t *testing.T) {
	_, broker := fakeCluster(t)
	route := router.Route{Topic: "orders", Concurrency: 1, Window: router.Window{Messages: 1}, Guard: router.OutageGuard{Disabled: true}}
	route.Retry = middleware.RetryPolicy{MaxAttempts: 1000, Waits: []time.Duration{time.Millisecond}}
	s := rig.Start(t, broker, route, func(msg *message.Message) error {
		if msg.UUID == "new" {
			return nil
		}
		time.Sleep(20 * time.Millisecond) // Meanwhile the others fall due.
		return errDown
	})
	rig.Publish(t, broker, "orders", rig.IDs("m", 30)...)
	s.AwaitRetried(30)
	rig.Publish(t, broker, "orders", "new")
	s.AwaitHandled(1)
}

func TestExaminerChecksReplicas(t *testing.T) {
	cluster, broker := fakeCluster(t)
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	rig.Must(t, err)
	defer client.Close()
	for name, plan := range map[string]struct {
		replicas int16
		inSync   string
	}{"alone.dlq": {1, "1"}, "lax.dlq": {3, "1"}, "safe.dlq": {3, "2"}} {
		_, err := kadm.NewClient(client).CreateTopic(t.Context(), 1, plan.replicas, map[string]*string{"retention.ms": new("-1"), "min.insync.replicas": &plan.inSync}, name)
		rig.Must(t, err)
	}
	rig.Equal(t, "fixes", findingsOn(t, broker, ""),
		map[string]string{"alone.dlq replication": "min.insync.replicas=2", "lax.dlq min-insync-replicas": "min.insync.replicas=2"})
}

func TestUnreadablePartitionIsReportedAndStopsNoOther(t *testing.T) {
	cluster, broker := fakeCluster(t)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders.dlq"}))
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	rig.Must(t, err)
	defer client.Close()
	rig.Must(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: "orders.dlq", Partition: 0}, &kgo.Record{Topic: "orders.dlq", Partition: 1}).FirstErr())
	fault := cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: "orders.dlq", Partitions: []int32{1}, Err: kerr.UnsupportedCompressionType, Count: -1})

	seen := 0
	err = broker.Driver().Scan(t.Context(), "orders.dlq", driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		seen += len(page)
		return nil, nil
	})
	rig.ErrorHas(t, err, "partition 1", "UNSUPPORTED_COMPRESSION_TYPE")
	rig.Equal(t, "letters seen, and whether the scan was incomplete", []any{seen, errors.Is(err, driver.ErrIncomplete)}, []any{1, true})

	s := rig.Start(t, broker, router.Route{Topic: "orders.dlq"}, rig.Succeed)
	s.AwaitLog("UNSUPPORTED_COMPRESSION_TYPE", 1)
	s.AwaitHandled(1)
	fault.Remove()
	rig.Equal(t, "it reconnected", strings.Contains(s.AwaitHandled(2).Log, "reconnect"), false)
}
