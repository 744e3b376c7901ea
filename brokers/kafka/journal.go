package kafka

import (
	"cmp"
	"context"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

var journalBlueprint = &blueprint{1, map[string]string{
	"cleanup.policy": "delete", "retention.ms": "86400000", "retention.bytes": "8388608", "segment.bytes": "2097152",
}}

// journalKey keeps the records in one order, on a topic that someone created with several partitions.
var journalKey = []byte("journal")

func (k *kafka) Append(ctx context.Context, sub driver.Subscription, record []byte) error {
	name := journalTopic(sub)
	return cmp.Or(k.produce(ctx, name, journalBlueprint, 1, func(int, int) (*kgo.Record, error) {
		return &kgo.Record{Topic: name, Key: journalKey, Value: record}, nil
	})...)
}

func (k *kafka) Tail(ctx context.Context, sub driver.Subscription, visit func([]byte)) error {
	name := journalTopic(sub)
	t, err := k.ensure(ctx, name, journalBlueprint)
	if err != nil {
		return err
	}
	everything := map[partitionID]span{}
	for index := range t.partitions {
		everything[partitionID{name, index}] = span{0, endless}
	}
	return k.read(ctx, everything, func(_ string, records []*kgo.Record) error {
		for _, record := range records {
			visit(record.Value)
		}
		return nil
	})
}
