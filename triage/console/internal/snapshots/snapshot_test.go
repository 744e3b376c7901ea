package snapshots_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console/internal/snapshots"
)

var snapshotEpoch = time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC)

// variedQueue parks letters out of order in "orders.dlq". Every tenth is foreign, and has no time.
func variedQueue(t *testing.T, n int) *brokers.Broker {
	t.Helper()
	broker := memory.New()
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	messages := make([]deadletter.Envelope, n)
	for i := range messages {
		letter := deadletter.Letter{
			ID: fmt.Sprintf("%016x", i), Reason: []deadletter.Reason{deadletter.Exhausted, deadletter.Permanent, deadletter.Expired}[i%3],
			Attempts: deadletter.Count(i % 5), Replays: i % 4, BusinessID: fmt.Sprint("b", i), Origin: deadletter.Origin{Queue: []string{"orders", "refunds"}[i%2]},
			LastFailedAt: snapshotEpoch.Add(time.Duration(i*7919%n) * time.Second), Error: deadletter.Error{Message: fmt.Sprint("no user pin", i), Type: "T"},
			History: []deadletter.Event{{Kind: deadletter.EventReplay, Traceparent: fmt.Sprintf("00-%032x-00f067aa0ba902b7-01", i+1)}},
			Message: deadletter.Envelope{
				ID: fmt.Sprint("m", i), Key: fmt.Append(nil, "k", i%7), Payload: fmt.Appendf(nil, `{"n":%d,"pin":"pin%[1]d"}`, i),
				Headers: deadletter.Headers{{Name: "n", Value: int64(i)}, {Name: "raw", Value: []byte{0xff, 0}}},
			},
		}
		if messages[i], _ = letter.Encode(1 << 20); i%10 == 9 {
			messages[i] = deadletter.Envelope{ID: fmt.Sprint("m", i), Headers: deadletter.Headers{{Name: "reason_poisoned", Value: "bad"}}}
		}
	}
	rig.Park(t, broker, "orders", messages...)
	return broker
}

func TestASnapshotAgreesWithTheBroker(t *testing.T) {
	const queue, n = "orders.dlq", 1500
	broker := variedQueue(t, n)
	for _, redaction := range []triage.Redaction{{}, {Fields: []string{"pin"}}} {
		snapshot := snapshots.New(queue, snapshots.Options{Redaction: redaction})
		rig.Must(t, snapshot.Fill(t.Context(), broker))
		all := rig.Letters(t, broker, queue)
		for _, i := range []int{0, 9, 700, n - 2} {
			letter, found, err := snapshot.Letter(all[i].ID)
			rig.Must(t, err)
			rig.Equal(t, "found", found, true)
			rig.Equal(t, "letter", letter, redaction.Apply(&all[i]))
		}
		for _, filter := range []triage.Filter{
			{}, {IDs: []string{"m3", all[4].ID}}, {Reasons: []deadletter.Reason{deadletter.Expired}, Limit: 7}, {Causes: []string{triage.CauseOf(new(redaction.Apply(&all[1])))}},
			{Origins: []string{"refunds"}, Since: snapshotEpoch.Add(time.Minute), Before: snapshotEpoch.Add(9 * time.Minute)},
			{ErrorText: "t: NO USER pin12"}, {TraceIDs: []string{fmt.Sprintf("%032x", 8)}}, {Where: `payload.pin == "pin5" || headers.reason_poisoned == "bad"`},
			{Where: `key == "k3" && attempts > 1 && replays == 3 && headers.n > 20 && business_id != "" && message_id != ""`},
		} {
			filter.Redaction = redaction
			view, err := snapshot.View(t.Context(), filter)
			rig.Must(t, err)
			diagnosis := triage.Diagnosis{Queue: queue}
			for letter, err := range triage.Scan(t.Context(), broker, queue, filter) {
				rig.Must(t, err)
				shown := redaction.Apply(&letter)
				diagnosis.Add(triage.CauseOf(&shown), &shown)
			}
			rig.Equal(t, fmt.Sprint("the causes of ", filter), view.Causes, diagnosis.Causes())
			rig.Equal(t, "examined", view.Examined, n)
			letters := view.Letters(0, n)
			rig.Equal(t, "newest first", slices.IsSortedFunc(letters, func(a, b snapshots.Summary) int { return b.LastFailedAt.Compare(a.LastFailedAt) }), true)
			rig.Equal(t, "pages", slices.Concat(view.Letters(0, 5), view.Letters(5, n)), slices.Concat(letters))
		}
	}
}

func TestABucketIsWhatItsFilterSelects(t *testing.T) {
	snapshot := snapshots.New("orders.dlq", snapshots.Options{})
	rig.Must(t, snapshot.Fill(t.Context(), variedQueue(t, 1000)))
	view, err := snapshot.View(t.Context(), triage.Filter{})
	rig.Must(t, err)
	total := view.Histogram.Undated
	for _, bucket := range view.Histogram.Buckets {
		part, err := snapshot.View(t.Context(), triage.Filter{Since: bucket.Since, Before: bucket.Before})
		rig.Must(t, err)
		rig.Equal(t, "reasons", bucket.ByReason, part.ByReason)
		total += bucket.Count
	}
	rig.Equal(t, "undated, and all", [2]int{view.Histogram.Undated, total}, [2]int{100, 1000})
}

func TestAViewWithoutTimeGetsThereInSteps(t *testing.T) {
	broker, snapshot := variedQueue(t, 5000), snapshots.New("orders.dlq", snapshots.Options{})
	filled := make(chan error, 1)
	go func() { filled <- snapshot.Fill(t.Context(), broker) }()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	rig.Poll(t, "the whole view", func() bool {
		view, err := snapshot.View(ended, triage.Filter{Where: `message_id != ""`})
		rig.Must(t, err)
		rig.Equal(t, "matches", view.Count, view.Examined)
		return view.State.Done && view.Count == 5000
	})
	rig.Must(t, <-filled)
}

func TestASnapshotIsBounded(t *testing.T) {
	const limit = 200 << 10
	snapshot := snapshots.New("orders.dlq", snapshots.Options{MaxBytes: limit})
	err := snapshot.Fill(t.Context(), variedQueue(t, 2000))
	if state := snapshot.State(); !errors.Is(err, brokers.ErrIncomplete) || !state.Done || state.Letters == 0 || state.Bytes > limit*11/10 {
		t.Errorf("the state is %+v", state)
	}
}
