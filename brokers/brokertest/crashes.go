package brokertest

import (
	"slices"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

var crashesAreIsolated = []testCase{
	{"NothingLoops/KillerIsParkedWithOneReplica", func(t *testing.T, e *env) { e.parkKiller(t, 1) }},
	{"NothingLoops/KillerIsParkedWithThreeReplicas", func(t *testing.T, e *env) { e.parkKiller(t, 3) }},

	{"NothingLoops/OrdinaryKillsParkNothing", func(t *testing.T, e *env) {
		// Each kill comes after some progress, and catches dozens of handlers, many of them again.
		const kills, progress = 7, 40
		e.declare(t)
		e.publish(t, rig.IDs("m", 1000)...)
		handled := map[string]bool{}
		for round := 0; len(handled) < 1000; round++ {
			events := newEvents()
			service := e.startService(t, serviceSpec{Handler: works}, events)
			for n := 0; (n < progress || round >= kills) && len(handled) < 1000; n++ {
				did := rig.Receive(t, "progress", events)
				if did.kind != "handled" {
					t.Fatalf("the service %s a message", did.kind)
				}
				handled[did.detail] = true
			}
			service.Kill()
			for len(events) > 0 {
				handled[(<-events).detail] = true
			}
		}
		rig.Equal(t, "letters", len(rig.Letters(t, e.broker, e.dlq)), 0)
	}},
}

func (e *env) parkKiller(t *testing.T, replicas int) {
	t.Helper()
	const healthy, mostCrashes = 1000, 6
	e.declare(t)
	e.publish(t, slices.Insert(rig.IDs("m", healthy), healthy/3, killerID)...)

	events := newEvents()
	for range replicas {
		e.startService(t, serviceSpec{Handler: works}, events)
	}
	handled, crashes := map[string]bool{}, 0
	for parked := false; !parked || len(handled) < healthy; {
		switch did := rig.Receive(t, "progress", events); did.kind {
		case "handled":
			handled[did.detail] = true
		case "parked":
			parked = true
		case "crash":
			if crashes++; crashes > mostCrashes {
				t.Fatalf("%d crashes, and it is not parked", crashes)
			}
			e.startService(t, serviceSpec{Handler: works}, events)
		}
	}
	t.Logf("parked after %d crashes", crashes)
	letter := rig.OnlyLetter(t, e.broker, e.dlq)
	rig.Equal(t, "letter", [3]string{letter.MessageID, string(letter.Reason), letter.Origin.Queue},
		[3]string{killerID, string(deadletter.DeliveryLimit), e.topic})
}

func (e *env) killBetweenAttempts(t *testing.T, inPlace bool) {
	t.Helper()
	e.declare(t)
	e.publish(t, "m")
	policy := middleware.RetryPolicy{MaxAttempts: 4, Waits: []time.Duration{2 * time.Second}, NoJitter: true}
	var calls []string
	for parked := false; !parked; {
		events := newEvents()
		service := e.startService(t, serviceSpec{Handler: fails, Retry: policy, Ordered: inPlace}, events)
		did := rig.Receive(t, "a call", events)
		for ; did.kind == "call"; did = rig.Receive(t, "a retry or a letter", events) {
			calls = append(calls, did.detail)
		}
		// It goes on until the kill, which may come late, and may cut off its last word.
		for service.Kill(); len(events) > 0; {
			if did = <-events; did.kind == "call" {
				calls = append(calls, did.detail)
			}
		}
		if parked = len(rig.Letters(t, e.broker, e.dlq)) > 0; len(calls) > 20 {
			t.Fatalf("it loops: %v", calls)
		}
	}
	// A kill between a confirm and its acknowledgement repeats an attempt, under the same cap.
	slices.Sort(calls)
	rig.Equal(t, "attempts", slices.Compact(calls), []string{"1", "2", "3", "4"})
	rig.Equal(t, "the letter's attempts", rig.Letters(t, e.broker, e.dlq)[0].Attempts, 4)
}
