package deadletter_test

import (
	"math"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// The adapter's tests read real deaths from both versions of RabbitMQ. These cover what is hard to stage there.

func death(queue, reason string, count int64) any {
	return deadletter.Headers{
		{Name: "count", Value: count}, {Name: "exchange", Value: "to-" + queue}, {Name: "queue", Value: queue},
		{Name: "reason", Value: reason}, {Name: "routing-keys", Value: []any{"key-" + queue}}, {Name: "time", Value: second(30)},
	}
}

func died(message deadletter.Envelope, firstQueue, firstReason string, deaths ...any) deadletter.Envelope {
	message.Headers = append(message.Headers, deadletter.Headers{
		{Name: "x-death", Value: deaths}, {Name: "x-first-death-queue", Value: firstQueue}, {Name: "x-first-death-reason", Value: firstReason},
	}...)
	return message
}

func TestRepeatedDeathsLeaveTheLastTimeUnknown(t *testing.T) {
	letter := deadletter.Read(died(deadletter.Envelope{}, "work", "rejected", death("work", "rejected", 3), death("wait", "expired", 2)), "dead")
	rig.Equal(t, "reason", letter.Reason, deadletter.Rejected)
	rig.Equal(t, "attempts", letter.Attempts, 3)
	rig.Equal(t, "origin", letter.Origin, deadletter.Origin{Queue: "work", Exchange: "to-work", RoutingKeys: []string{"key-work"}})
	rig.Equal(t, "times", [2]time.Time{letter.FirstFailedAt, letter.LastFailedAt}, [2]time.Time{second(30), {}})
	rig.Equal(t, "headers left", len(letter.Message.Headers), 0)
}

func TestDeathAfterOurRetry(t *testing.T) {
	waiting := goldenLetter()
	waiting.Reason = ""
	retry, _ := waiting.Encode(math.MaxInt)
	const slot = "orders.billing.retry.5000ms"

	letter := deadletter.Read(died(retry, slot, "expired", death("orders.billing", "maxlen", 1), death(slot, "expired", 1)), "dead")
	rig.Equal(t, "reason", letter.Reason, deadletter.MaxLen)
	rig.Equal(t, "origin", letter.Origin, waiting.Origin)
	rig.Equal(t, "events, without the slot", len(letter.History), len(waiting.History)+1)

	// A consumer that copied our headers into its output must not send that output's replay here.
	leaked := deadletter.Read(died(retry, "invoices", "rejected", death("invoices", "rejected", 1)), "dead")
	rig.Equal(t, "origin and attempts", [2]any{leaked.Origin.Queue, leaked.Attempts}, [2]any{"invoices", deadletter.Count(1)})
}

func TestDeathsElsewhereSpendNoAttempt(t *testing.T) {
	letter := deadletter.Resume(died(deadletter.Envelope{}, "other", "rejected", death("other", "rejected", 9)), "orders")
	rig.Equal(t, "attempts and events", [2]int{int(letter.Attempts), len(letter.History)}, [2]int{0, 1})
}

func TestADelayQueueIsNoOrigin(t *testing.T) {
	for parkedIn, reason := range map[string]string{"dead": "rejected", "work.dlq": "expired"} {
		letter := deadletter.Read(died(deadletter.Envelope{}, "delay", "expired", death("work", reason, 1), death("delay", "expired", 1)), parkedIn)
		rig.Equal(t, "origin", letter.Origin.Queue, "work")
	}
}
