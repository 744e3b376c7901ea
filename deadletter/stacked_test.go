package deadletter_test

import (
	"math"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestTheNewestWriterGivesTheReason(t *testing.T) {
	// ours has the golden letter's story, which ends at second 9. Deaths are at second 30.
	ours := func(change func(*deadletter.Letter), pairs ...any) deadletter.Envelope {
		letter := goldenLetter()
		letter.Message = bare(pairs...)
		change(&letter)
		message, _ := letter.Encode(math.MaxInt)
		return message
	}
	parked := func(*deadletter.Letter) {}
	parkedLater := func(l *deadletter.Letter) { l.LastFailedAt = second(50) }
	retrying := func(l *deadletter.Letter) { l.Reason = "" }
	replayed := func(l *deadletter.Letter) { *l = l.Replayed(second(10)) }
	connect := func(topic string) []any { return []any{"__connect.errors.topic", topic} }
	republished := bare("x-original-exchange", "", "x-original-routingKey", "work")
	lateFault := with(bare(nServiceBusFault...), "NServiceBus.TimeOfFailure", "2027-01-02 03:04:50:000000 Z")

	for name, c := range map[string]struct {
		message  deadletter.Envelope
		parkedIn string
		dialect  deadletter.Dialect
		reason   deadletter.Reason
		origin   string
		replays  int
		// keeps is a failure header that a replay must deliver. It strips all of them otherwise.
		keeps string
	}{
		"a route parked another's letter":       {ours(parked, poisoned...), "dead", "tailrace", "exhausted", "orders.billing", 1, "reason_poisoned"},
		"a route parked it later":               {ours(parkedLater, nServiceBusFault...), "dead", "tailrace", "exhausted", "orders.billing", 1, "NServiceBus.FailedQ"},
		"another's clock is ahead":              {ours(parked, nServiceBusFault...), "orders.billing.dlq", "tailrace", "exhausted", "orders.billing", 1, "NServiceBus.FailedQ"},
		"another parked ours later":             {ours(parked, nServiceBusFault...), "dead", "nservicebus", "rejected", "billing", 1, ""},
		"another failed on our parking queue":   {ours(parked, connect("orders.billing.dlq")...), "dead", "kafka-connect", "rejected", "orders.billing.dlq", 1, ""},
		"another parked our replay":             {ours(replayed, poisoned...), "dead", "watermill", "rejected", "orders", 2, ""},
		"our retry of another's letter expired": {died(ours(retrying, poisoned...), "", "", death("orders.billing", "expired", 1)), "dead", "rabbitmq", "expired", "orders.billing", 1, "reason_poisoned"},

		"delayed, then parked":           {died(republished, "delay", "expired", death("delay", "expired", 1)), "dead", "spring-amqp", "rejected", "work", 0, ""},
		"a wait loop, then parked":       {died(republished, "work", "rejected", death("wait", "expired", 2), death("work", "rejected", 2)), "dead", "spring-amqp", "rejected", "work", 0, ""},
		"parked, returned, and again":    {died(republished, "work.dlq", "expired", death("work.dlq", "expired", 1)), "work.dlq", "spring-amqp", "rejected", "work", 0, ""},
		"parked, then expired":           {died(republished, "errors", "expired", death("errors", "expired", 1)), "dead", "rabbitmq", "expired", "work", 0, ""},
		"parked, moved, then pushed out": {died(republished, "other", "maxlen", death("other", "maxlen", 1)), "dead", "rabbitmq", "maxlen", "other", 0, ""},
		"a fault before the death":       {died(bare(nServiceBusFault...), "billing", "expired", death("billing", "expired", 1)), "dead", "rabbitmq", "expired", "billing", 0, ""},
		"a fault after the death":        {died(lateFault, "billing", "maxlen", death("billing", "maxlen", 1)), "dead", "nservicebus", "rejected", "billing", 0, ""},

		"two with times":             {with(lateFault, massTransitFault...), "dead", "nservicebus", "rejected", "billing", 0, ""},
		"two, appended":              {with(bare(poisoned...), connect("sink")...), "dead", "kafka-connect", "rejected", "sink", 0, ""},
		"two, the other way":         {with(bare(connect("sink")...), poisoned...), "dead", "watermill", "rejected", "orders", 0, ""},
		"two, by the queue's name":   {with(bare(connect("sink")...), poisoned...), "sink.dlq", "kafka-connect", "rejected", "sink", 0, ""},
		"one read the other's queue": {with(bare(connect("orders_poison")...), poisoned...), "dead", "kafka-connect", "rejected", "orders_poison", 0, "reason_poisoned"},
	} {
		t.Run(name, func(t *testing.T) {
			letter := deadletter.Read(c.message, c.parkedIn)
			rig.Equal(t, "letter", []any{letter.Dialect, letter.Reason, letter.Origin.Queue, letter.Replays}, []any{c.dialect, c.reason, c.origin, c.replays})
			if c.keeps == "" {
				rig.Equal(t, "the dialect left on a replay", deadletter.Read(letter.Message, "").Dialect, deadletter.DialectUnknown)
			} else if _, kept := letter.Message.Headers.Get(c.keeps); !kept {
				t.Errorf("%s is missing from %v", c.keeps, letter.Message.Headers)
			}
		})
	}
}

func TestANewerWriterLeavesNoStaleDetail(t *testing.T) {
	original := goldenLetter()
	replayed := original.Replayed(second(10))
	copied, _ := replayed.Encode(math.MaxInt)
	letter := deadletter.Read(died(with(copied, "topic_poisoned", "orders"), "delay", "expired", death("delay", "expired", 1)), "dead")
	rig.Equal(t, "letter", []any{letter.Error, letter.Attempts, letter.LastFailedAt, letter.Origin},
		[]any{deadletter.Error{}, deadletter.Count(0), time.Time{}, topic("orders")})
	rig.Equal(t, "the newest events", letter.History[:3], []deadletter.Event{
		{Kind: "death", Queue: "orders", Reason: "rejected", Count: 1},
		{Kind: "death", At: second(30), Queue: "delay", Reason: "expired", Count: 1},
		replayed.History[0],
	})
}
