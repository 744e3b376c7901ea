package brokertest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

// parkLetters parks a letter for each id, with the reasons in turn.
func (e *env) parkLetters(t *testing.T, ids []string, reasons ...deadletter.Reason) {
	t.Helper()
	e.declare(t)
	parked := make([]deadletter.Envelope, len(ids))
	for i, id := range ids {
		letter := deadletter.Letter{
			Reason: reasons[i%len(reasons)], Attempts: 1, Origin: deadletter.Origin{Queue: e.topic},
			Message: deadletter.Envelope{ID: id, Payload: []byte(id), Properties: deadletter.Properties{DeliveryMode: 2}},
		}
		parked[i], _ = letter.Encode(1000)
	}
	rig.Park(t, e.broker, e.topic, parked...)
}

func sortedByID(letters []deadletter.Letter) []deadletter.Letter {
	slices.SortFunc(letters, func(a, b deadletter.Letter) int { return strings.Compare(a.ID, b.ID) })
	return letters
}

var lookingChangesNothing = []testCase{
	{"LookingChangesNothing/WholeAndPartialListings", func(t *testing.T, e *env) {
		e.parkLetters(t, rig.IDs("m", 40), deadletter.Permanent)
		before := sortedByID(rig.Letters(t, e.broker, e.dlq))
		rig.Equal(t, "letters", len(before), 40)
		for range 25 {
			for _, err := range triage.Scan(t.Context(), e.broker, e.dlq, triage.Filter{}) {
				rig.Must(t, err)
				break
			}
			rig.Equal(t, "letters", sortedByID(rig.Letters(t, e.broker, e.dlq)), before)
		}
	}},

	{"LookingChangesNothing/ReplayTakesOnlyWhatMatches", func(t *testing.T, e *env) {
		const each = 1500 // several pages
		e.parkLetters(t, rig.IDs("m", 2*each), deadletter.Permanent, deadletter.Exhausted)
		rig.Replay(t, e.broker, e.dlq, deadletter.Exhausted, each)
		letters := rig.Letters(t, e.broker, e.dlq)
		rig.Equal(t, "letters left", len(letters), each)
		if slices.ContainsFunc(letters, func(l deadletter.Letter) bool { return l.Reason != deadletter.Permanent }) {
			t.Error("a replayed letter is still parked")
		}
		e.awaitStats(t, brokers.Stats{Ready: each, Parked: each})
	}},

	{"LookingChangesNothing/ReplayWhileStillBroken", func(t *testing.T, e *env) {
		ids := rig.IDs("m", 60)
		e.parkLetters(t, ids, deadletter.Exhausted)
		s := rig.Start(t, e.broker, e.route(), rig.Fail(errDown))
		rig.Replay(t, e.broker, e.dlq, deadletter.Exhausted, len(ids))
		rig.Equal(t, "calls", len(s.AwaitParked(len(ids)).Calls), 3*len(ids))
		letters := rig.Letters(t, e.broker, e.dlq)
		rig.Equal(t, "parked", messageIDs(letters), ids)
		for _, letter := range letters {
			rig.Equal(t, "attempts and replays", [2]int{int(letter.Attempts), letter.Replays}, [2]int{3, 1})
		}
	}},

	{"LookingChangesNothing/TwoOperatorsReplayOnce", func(t *testing.T, e *env) {
		const n = 1200
		e.parkLetters(t, rig.IDs("m", n), deadletter.Exhausted)
		var replayed atomic.Int64
		var operators sync.WaitGroup
		for _, broker := range []*brokers.Broker{e.open(t), e.open(t)} {
			operators.Go(func() {
				report, err := triage.Replay(t.Context(), broker, e.dlq, triage.ReplayOptions{Canary: triage.CanaryOff})
				if err != nil {
					t.Log("an operator may be told to wait:", err)
				}
				replayed.Add(int64(report.Replayed))
			})
		}
		operators.Wait()
		rig.Equal(t, "replayed", replayed.Load(), n)
		e.awaitStats(t, brokers.Stats{Ready: n})
	}},

	{"LookingChangesNothing/FailedReplayRemovesNothing", func(t *testing.T, e *env) {
		e.parkLetters(t, rig.IDs("m", 30), deadletter.Exhausted)
		report, err := triage.Replay(t.Context(), e.broker, e.dlq, triage.ReplayOptions{To: e.topic + "-missing"})
		if !errors.Is(err, brokers.ErrQueueNotFound) {
			t.Errorf("got %v, want ErrQueueNotFound", err)
		}
		rig.Equal(t, "replayed and left", [2]int{report.Replayed, report.Left}, [2]int{0, 30})

		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := triage.Replay(cancelled, e.broker, e.dlq, triage.ReplayOptions{}); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want context.Canceled", err)
		}
		rig.Equal(t, "letters", len(rig.Letters(t, e.broker, e.dlq)), 30)
	}},

	{"LookingChangesNothing/OnlyParkingQueuesAreRead", func(t *testing.T, e *env) {
		for range 2 { // The first look must not have created it.
			if _, err := triage.List(t.Context(), e.broker, e.dlq, triage.Filter{}); !errors.Is(err, brokers.ErrQueueNotFound) {
				t.Errorf("got %v, want ErrQueueNotFound", err)
			}
		}
		e.declare(t)
		_, err := triage.List(t.Context(), e.broker, e.topic, triage.Filter{})
		rig.ErrorHas(t, err, "work queue", e.dlq)
	}},

	{"LookingChangesNothing/RouteOnAParkingQueue", func(t *testing.T, e *env) {
		e.parkLetters(t, []string{"m"}, deadletter.Permanent)
		alerts := rig.Start(t, e.broker, router.Route{Topic: e.dlq, Retry: rig.Quick}, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
		alerts.AwaitRetried(1)
		rig.AwaitStats(t, e.broker, e.dlq, rig.Quick, brokers.Stats{Waiting: 1})
		alerts.Stop()
		e.parkLetters(t, []string{"next"}, deadletter.Permanent)
		rig.Equal(t, "letter", rig.OnlyLetter(t, e.broker, e.dlq).MessageID, "next")
	}},
}

var unknownStaysUnknown = []testCase{
	{"UnknownStaysUnknown/LetterWithoutHeaders", func(t *testing.T, e *env) {
		e.declare(t)
		rig.Park(t, e.broker, e.topic, deadletter.Envelope{Payload: []byte("x")})
		letter := rig.OnlyLetter(t, e.broker, e.dlq)
		rig.Equal(t, "the id on a second look", rig.OnlyLetter(t, e.broker, e.dlq).ID, letter.ID)
		rig.Replay(t, e.broker, e.dlq, deadletter.Unknown, 0) // A guess is no target.
		letter.ID, letter.Message = "", deadletter.Envelope{}
		rig.Equal(t, "letter", letter, deadletter.Letter{
			Reason: deadletter.Unknown, Dialect: deadletter.DialectUnknown, Origin: deadletter.Origin{Queue: e.topic, Inferred: true},
		})
	}},
}
