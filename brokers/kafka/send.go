package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// dueReserve is the room that headerDue and headerUndated take.
const dueReserve = 64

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
	if to.Kind == driver.ToParking && to.Subscription.Queue == "" {
		return keeping(1)
	}
	if to.Kind == driver.ToParking || to.Kind == driver.ToQueue && to.Delay > 0 {
		return k.ownBlueprint(to.Subscription)
	}
	return nil
}

func (k *kafka) HeaderRoom(to driver.Destination, message *deadletter.Envelope) int {
	var limit int
	switch {
	case to.Kind != driver.ToQueue:
		limit = k.limitOf(destinationTopic(to), defaultRecordBytes)
	case to.Subscription.RetryQueue == "": // A replay may not have looked yet, and the topic is most likely ours.
		limit = k.limitOf(destinationTopic(to), ownRecordBytes)
	default:
		limit = math.MaxInt
		for _, tier := range tiers {
			limit = min(limit, k.limitOf(escape(to.Subscription.RetryQueue)+tier.suffix, ownRecordBytes))
		}
	}
	size, err := envelopeSize(message)
	if err != nil {
		return 0
	}
	return limit - size - dueReserve
}

func (k *kafka) limitOf(name string, ifUnknown int) int {
	if t, known := k.knownTopic(name); known {
		return t.maxBytes
	}
	return ifUnknown
}

func (k *kafka) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	name := destinationTopic(to)
	if to.Kind == driver.ToParking && to.Subscription.Queue == "" {
		if err := k.adoptParking(ctx, to.Subscription.DeadLetterQueue); err != nil {
			return driver.FailAll(len(messages), err)
		}
	}
	var due time.Time
	if to.Delay > 0 {
		due = time.Now().Add(to.Delay)
	}
	build := func(i, limit int) (*kgo.Record, error) {
		if to.Kind == driver.ToTopic {
			limit = math.MaxInt // A new message is refused rather than changed.
		}
		record, err := toRecord(name, &messages[i], limit-dueReserve)
		if err == nil && to.Delay > 0 {
			record.Headers = append(record.Headers, dueHeader(due))
		}
		if err == nil && to.Kind != driver.ToTopic && messages[i].Properties.Timestamp.IsZero() {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: headerUndated})
		}
		return record, err
	}
	errs := k.produce(ctx, name, k.blueprintFor(to), len(messages), build)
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
				records[i], err = build(i, t.maxBytes)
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
	return err != nil && (isUnknownTopic(err) || errors.Is(err, kerr.InconsistentTopicID) || errors.Is(err, kerr.MessageTooLarge) ||
		err.Error() == "topic purged while buffered")
}

var errUnconfirmed = errors.New("unconfirmed")

// outcomes collects the confirms of one call's records, and wakes the caller once.
type outcomes struct {
	mu sync.Mutex
	// errs is nil once the caller has stopped waiting.
	errs    []error
	waiting int
	done    chan struct{}
}

func (o *outcomes) note(index int, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.errs == nil {
		return
	}
	if o.errs[index], o.waiting = err, o.waiting-1; o.waiting == 0 {
		close(o.done)
	}
}

// store records the outcome of each record that is not nil.
func (k *kafka) store(ctx context.Context, records []*kgo.Record, errs []error, t topic) {
	o := &outcomes{errs: errs, done: make(chan struct{})}
	// The client fails a whole batch when the context of its first record ends, and callers share batches.
	shared := context.WithoutCancel(ctx)
	for i, record := range records {
		if record != nil {
			errs[i], record.Context = errUnconfirmed, shared
			o.waiting++
		}
	}
	if o.waiting == 0 {
		return
	}
	for i, record := range records {
		if record != nil {
			k.client.Produce(ctx, record, func(_ *kgo.Record, err error) { o.note(i, err) })
		}
	}
	select {
	case <-o.done:
	case <-ctx.Done():
		o.mu.Lock()
		o.errs = nil
		o.mu.Unlock()
	}
	for i, err := range errs {
		switch {
		case err == nil || records[i] == nil:
		case errors.Is(err, errUnconfirmed):
			errs[i] = fmt.Errorf("no confirm from Kafka: %w", ctx.Err())
		case errors.Is(err, kerr.MessageTooLarge):
			errs[i] = fmt.Errorf("the record is about %d bytes; the topic's limit is %d: %w", recordSize(records[i]), t.maxBytes, err)
		default:
			errs[i] = k.orClosed(err)
		}
	}
}
