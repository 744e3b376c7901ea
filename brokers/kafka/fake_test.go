package kafka_test

import (
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// These need only Go. kfake stands in where real Kafka cannot be made to fail on cue.

func TestBadURLsAndUnreachableBrokers(t *testing.T) {
	t.Parallel()
	gone, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	rig.Must(t, err)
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

func TestLeadersMoveAndCommitsFail(t *testing.T) {
	cluster, broker := fakeCluster(t)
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
	var stats brokers.Stats // A failed commit may repeat a message, and so its letter.
	rig.Poll(t, "everything to be committed", func() bool {
		var err error
		stats, err = broker.Stats(t.Context(), brokers.Subscription{Topic: "orders"})
		rig.Must(t, err)
		return stats.Ready+stats.Waiting == 0
	})
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, stats.Parked)
	s.Await("every message to be handled", func(r rig.Record) bool { return slices.Equal(slices.Compact(r.HandledIDs()), rig.IDs("m", 5)) })
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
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
