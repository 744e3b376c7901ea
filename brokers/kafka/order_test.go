package kafka_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func keyed(topic string, partition int32, id string, bytes int) *kgo.Record {
	return &kgo.Record{
		Topic: topic, Partition: partition, Key: fmt.Append(nil, partition), Value: make([]byte, bytes),
		Headers: []kgo.RecordHeader{{Key: "_watermill_message_uuid", Value: []byte(id)}},
	}
}

func TestAStuckKeyLeavesOtherPartitionsFlowing(t *testing.T) {
	cluster, _, route := setUp(t)
	plain := cluster.Dial(t, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	plain.Create(route.Topic, 3)
	// More than the window, and than the stream reads ahead.
	stuck := [][]string{rig.IDs("a", 3000), rig.IDs("b", 3000)}
	for partition, ids := range stuck {
		var records []*kgo.Record
		for _, id := range ids {
			records = append(records, keyed(route.Topic, int32(partition), id, 1000))
		}
		plain.Send(records...)
	}
	heal := make(chan struct{})
	s := rig.Start(t, cluster.Open(t), route, func(msg *message.Message) error {
		if msg.UUID != "free" {
			<-heal
		}
		return nil
	})
	s.AwaitCalls(2)
	plain.Send(keyed(route.Topic, 2, "free", 0))
	rig.Equal(t, "handled", s.AwaitHandled(1).Handled, []string{"free"})

	close(heal)
	var got [2][]string
	for _, id := range s.AwaitHandled(6001).Handled[1:] {
		got[id[0]-'a'] = append(got[id[0]-'a'], id)
	}
	rig.Equal(t, "order", got[:], stuck)
}

func TestAHandlerThatOutlastsARebalanceCannotFinishOutOfTurn(t *testing.T) {
	cluster, _, route := setUp(t)
	plain := cluster.Dial(t, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	plain.Create(route.Topic, 2)
	for partition := range int32(2) {
		plain.Send(keyed(route.Topic, partition, fmt.Sprint(partition, "-first"), 0), keyed(route.Topic, partition, fmt.Sprint(partition, "-second"), 0))
	}
	var cancelled sync.Map
	finish := make(chan struct{})
	defer close(finish)
	rig.Start(t, cluster.Open(t), route, func(msg *message.Message) error {
		select {
		case <-msg.Context().Done():
			cancelled.Store(msg.UUID, true)
			return msg.Context().Err()
		case <-finish:
			return nil
		}
	}).AwaitCalls(2)

	next := rig.Start(t, cluster.Open(t), route, func(msg *message.Message) error {
		if _, found := cancelled.Load(msg.UUID); !found && strings.HasSuffix(msg.UUID, "first") {
			t.Errorf("%s runs on two replicas at once", msg.UUID)
		}
		return nil
	})
	record := next.AwaitFor(2*time.Minute, "a partition to move", func(r rig.Record) bool { return len(r.Handled) >= 2 })
	rig.Equal(t, "attempts", record.Attempts(record.Handled[0]), []int{1})
}
