package kafka_test

import (
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

// startingAtTheEnd gives a broker whose new groups skip what "orders" holds, and a way to write to that topic.
func startingAtTheEnd(t *testing.T) (*kfake.Cluster, *brokers.Broker, func(id string, at time.Time)) {
	t.Helper()
	cluster, _ := fakeCluster(t)
	broker, err := brokers.Open(t.Context(), "kafka://"+strings.Join(cluster.ListenAddrs(), ",")+"?start=end&partitions=1")
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	rig.Must(t, err)
	t.Cleanup(client.Close)
	write := func(id string, at time.Time) {
		record := &kgo.Record{Topic: "orders", Timestamp: at, Headers: []kgo.RecordHeader{{Key: "_watermill_message_uuid", Value: []byte(id)}}}
		if err := client.ProduceSync(t.Context(), record).FirstErr(); err != nil {
			t.Error(err)
		}
	}
	write("old", time.Now().Add(-time.Hour))
	return cluster, broker, write
}

func TestRecordWrittenWhileAGroupFindsItsStartIsHandled(t *testing.T) {
	cluster, broker, write := startingAtTheEnd(t)
	writeOnce := sync.OnceFunc(func() { write("meanwhile", time.Now()) })
	cluster.ControlKey(int16(kmsg.ListOffsets), func(request kmsg.Request) (kmsg.Response, error, bool) {
		byTime := request.(*kmsg.ListOffsetsRequest).Topics[0].Partitions[0].Timestamp >= 0
		if byTime {
			cluster.SleepControl(writeOnce)
		}
		response := request.ResponseKind().(*kmsg.ListOffsetsResponse)
		nothingYet := kmsg.ListOffsetsResponseTopicPartition{Offset: -1, Timestamp: -1}
		response.Topics = []kmsg.ListOffsetsResponseTopic{{Topic: "orders", Partitions: []kmsg.ListOffsetsResponseTopicPartition{nothingYet}}}
		return response, nil, byTime
	})
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	rig.Equal(t, "handled", s.AwaitHandled(1).Handled, []string{"meanwhile"})
}

func TestRunningRouteHandlesAProducerWhoseClockIsBehind(t *testing.T) {
	_, broker, write := startingAtTheEnd(t)
	s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Succeed)
	write("late clock", time.Now().Add(-time.Minute))
	rig.Equal(t, "handled", s.AwaitHandled(1).Handled, []string{"late clock"})
}
