package triage_test

import (
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func park(t *testing.T, broker *brokers.Broker, id string, reason deadletter.Reason, replays int) {
	t.Helper()
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
	letter := deadletter.Letter{Reason: reason, Replays: replays, Origin: deadletter.Origin{Queue: "orders"}, Message: deadletter.Envelope{ID: id}}
	parked, _ := letter.Encode(1000)
	rig.Park(t, broker, "orders", parked)
}

func TestReplayBranchesOnReason(t *testing.T) {
	broker := memory.New()
	defer broker.Close()
	park(t, broker, "a", deadletter.Exhausted, 2)
	park(t, broker, "b", deadletter.MaxLen, 0)
	park(t, broker, "c", deadletter.Permanent, 0)
	park(t, broker, "d", deadletter.Exhausted, 3)

	report, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
	rig.Must(t, err)
	rig.Equal(t, "unasked", report, triage.Report{Replayed: 2, Left: 2, Groups: []triage.Group{
		{Reason: deadletter.Exhausted, Target: "orders", Count: 1},
		{Reason: deadletter.MaxLen, Target: "orders", Count: 1},
		{Reason: deadletter.Permanent, Target: "orders", LeftBecause: triage.NeedsDecision, Count: 1},
		{Reason: deadletter.Exhausted, Target: "orders", LeftBecause: triage.ReplayedOften, Count: 1},
	}})

	byLetterID := rig.Letters(t, broker, "orders.dlq")[0].ID
	report, err = triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{Filter: triage.Filter{IDs: []string{byLetterID, "d", "z"}}, Force: true})
	rig.Must(t, err)
	rig.Equal(t, "by id", [2]any{report.Replayed, report.UnknownIDs}, [2]any{2, []string{"z"}})
}

func TestPlanRunsOnlyWhatItShowed(t *testing.T) {
	broker := memory.New()
	defer broker.Close()
	park(t, broker, "seen", deadletter.Exhausted, 0)
	plan, err := triage.PlanReplay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
	rig.Must(t, err)
	rig.Equal(t, "letters after planning", len(rig.Letters(t, broker, "orders.dlq")), 1)

	park(t, broker, "later", deadletter.Exhausted, 0)
	report, err := plan.Run(t.Context())
	rig.Must(t, err)
	rig.Equal(t, "report", report, plan.Report)
	rig.Equal(t, "left", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "later")
}

func TestEmptyIDSelectsNothing(t *testing.T) {
	broker := memory.New()
	defer broker.Close()
	park(t, broker, "", deadletter.Exhausted, 0)
	letters, err := triage.List(t.Context(), broker, "orders.dlq", triage.Filter{IDs: []string{""}})
	rig.Must(t, err)
	rig.Equal(t, "letters", len(letters), 0)
}

func TestReplayTwiceOnAClockThatStandsStill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker := memory.New()
		defer broker.Close()
		park(t, broker, "m", deadletter.Permanent, 0)
		s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Fail(middleware.BadPayload(brokers.ErrClosed)))
		for i := range 2 {
			rig.Replay(t, broker, "orders.dlq", deadletter.Permanent, 1)
			s.AwaitParked(i + 1)
		}
	})
}
