package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// dueReserve is the room that headerDue takes.
const dueReserve = 48

func destinationTopic(to driver.Destination) string {
	switch sub := to.Subscription; {
	case to.Kind == driver.ToTopic:
		return escape(sub.Topic)
	case to.Kind == driver.ToParking:
		return parkingTopic(sub)
	case to.Delay > 0:
		return retryTopic(sub, to.Delay)
	default:
		return replayTopic(sub.Queue)
	}
}

// blueprintFor says how to create a destination's topic, or is nil if that is not ours to do.
func (k *kafka) blueprintFor(to driver.Destination) *blueprint {
	if to.Kind == driver.ToParking || to.Kind == driver.ToQueue && to.Delay > 0 {
		return k.ownBlueprint(to.Subscription)
	}
	return nil
}

func (k *kafka) HeaderRoom(to driver.Destination, message *deadletter.Envelope) int {
	var names []string
	if to.Kind == driver.ToQueue && to.Subscription.RetryQueue != "" {
		names = retryTopics(to.Subscription)
	} else {
		names = []string{destinationTopic(to)}
	}
	limit := math.MaxInt
	for _, name := range names {
		t, known := k.knownTopic(name)
		if !known && to.Kind == driver.ToQueue { // A replay has not looked yet, and the topic is most likely ours.
			return ownRecordBytes
		}
		limit = min(limit, t.maxBytes())
	}
	record, err := toRecord("", message, math.MaxInt)
	if err != nil {
		return 0
	}
	return limit - recordSize(record) - dueReserve
}

func (k *kafka) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	name, plan := destinationTopic(to), k.blueprintFor(to)
	if to.Kind == driver.ToParking && to.Subscription.Queue == "" {
		if err := k.adoptParking(ctx, to.Subscription.DeadLetterQueue); err != nil {
			return driver.FailAll(len(messages), err)
		}
	}
	due := time.Now().Add(to.Delay)
	build := func(i, limit int) (*kgo.Record, error) {
		if to.Kind == driver.ToTopic {
			limit = math.MaxInt // A new message is refused rather than changed.
		}
		record, err := toRecord(name, &messages[i], limit-dueReserve)
		if err == nil && to.Delay > 0 {
			record.Headers = append(record.Headers, dueHeader(due))
		}
		return record, err
	}
	errs := k.produce(ctx, name, plan, len(messages), build)
	for i, err := range errs {
		if errors.Is(err, kerr.MessageTooLarge) && to.Kind != driver.ToTopic {
			if record, err := build(i, math.MaxInt); err == nil && k.storeCompressed(ctx, record) == nil {
				errs[i] = nil
			}
		}
		if missing := errors.Is(err, driver.ErrQueueNotFound); missing && to.Kind == driver.ToTopic {
			errs[i] = fmt.Errorf("%w: the topic does not exist", driver.ErrNoSubscription)
		} else if missing && to.Kind == driver.ToQueue {
			errs[i] = fmt.Errorf("%w: %q is no Tailrace subscription", driver.ErrQueueNotFound, to.Subscription.Queue)
		}
	}
	return nilUnlessAny(errs)
}

func nilUnlessAny(errs []error) []error {
	if cmp.Or(errs...) == nil {
		return nil
	}
	return errs
}

// storeCompressed is for the copy of a record that fitted its topic only because it came
// compressed. Kafka measures it so, but the shared client measures it before compression.
func (k *kafka) storeCompressed(ctx context.Context, record *kgo.Record) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(k.open, cancel)()
	client, err := k.newClient(ctx, kgo.RequiredAcks(kgo.AllISRAcks()), kgo.RecordPartitioner(k.config.partitioner()),
		kgo.ProducerBatchMaxBytes(maxRecordBytes), kgo.ProducerBatchCompression(kgo.ZstdCompression()))
	if err != nil {
		return err
	}
	defer client.Close()
	return client.ProduceSync(ctx, record).FirstErr()
}

// produce stores n records in a topic. If that may have changed, it looks once more.
func (k *kafka) produce(ctx context.Context, name string, plan *blueprint, n int, build func(i, limit int) (*kgo.Record, error)) []error {
	errs, pending := make([]error, n), func(error) bool { return true }
	t, known := k.knownTopic(name)
	for range 2 {
		var err error
		if !known {
			t, err = k.ensure(ctx, name, plan)
		}
		records := make([]*kgo.Record, n)
		for i := 0; i < n && err == nil; i++ {
			if pending(errs[i]) {
				records[i], err = build(i, t.maxBytes())
			}
		}
		if err != nil {
			for i := range errs {
				if pending(errs[i]) {
					errs[i] = err
				}
			}
			return errs
		}
		k.store(ctx, records, errs, t)
		if known, pending = false, isStale; !slices.ContainsFunc(errs, isStale) {
			break
		}
	}
	return nilUnlessAny(errs)
}

// isStale matches the failures of a write to a topic that is gone, was made anew, or may have a new limit.
func isStale(err error) bool {
	return isUnknownTopic(err) || errors.Is(err, kerr.InconsistentTopicID) || errors.Is(err, kerr.MessageTooLarge) ||
		err != nil && err.Error() == "topic purged while buffered"
}

// store records the outcome of each record that is not nil.
func (k *kafka) store(ctx context.Context, records []*kgo.Record, errs []error, t topic) {
	type outcome struct {
		index int
		err   error
	}
	unconfirmed := errors.New("unconfirmed")
	outcomes, waiting := make(chan outcome, len(records)), 0
	// The client fails a whole batch when the context of its first record ends, and callers share batches.
	shared := context.WithoutCancel(ctx)
	for i, record := range records {
		if record != nil {
			errs[i], record.Context = unconfirmed, shared
			waiting++
			k.client.Produce(ctx, record, func(_ *kgo.Record, err error) { outcomes <- outcome{i, err} })
		}
	}
	for ; waiting > 0; waiting-- {
		select {
		case result := <-outcomes:
			if errs[result.index] = k.orClosed(result.err); errors.Is(result.err, kerr.MessageTooLarge) {
				errs[result.index] = fmt.Errorf("the record is about %d bytes; the topic's limit is %d: %w",
					recordSize(records[result.index]), t.maxBytes(), result.err)
			}
		case <-ctx.Done():
			for i := range errs {
				if errors.Is(errs[i], unconfirmed) {
					errs[i] = fmt.Errorf("no confirm from Kafka: %w", ctx.Err())
				}
			}
			return
		}
	}
}
