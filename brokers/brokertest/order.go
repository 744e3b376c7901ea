package brokertest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// keyOf reads the key from an id such as "a-000001".
func keyOf(id string) string {
	key, _, _ := strings.Cut(id, "-")
	return key
}

func (e *env) publishKeyed(t *testing.T, ids ...string) {
	t.Helper()
	messages := make([]*message.Message, len(ids))
	for i, id := range ids {
		messages[i] = message.NewMessage(id, []byte(id))
		brokers.SetKey(messages[i], keyOf(id))
	}
	rig.Must(t, e.broker.Publish(e.topic, messages...))
}

// interleaved returns n messages for each of some keys, taking turns.
func interleaved(keys, n int) (ids []string) {
	for i := range n {
		for key := range keys {
			ids = append(ids, fmt.Sprintf("k%d-%06d", key, i))
		}
	}
	return ids
}

// checkOrder allows a duplicate, but no message that first finishes before an earlier one of its key has.
func checkOrder(t *testing.T, finished []string, total int) {
	t.Helper()
	latest, seen := map[string]string{}, map[string]bool{}
	for _, id := range finished {
		if !seen[id] && id < latest[keyOf(id)] {
			t.Fatalf("%s finished after %s", id, latest[keyOf(id)])
		}
		seen[id], latest[keyOf(id)] = true, max(id, latest[keyOf(id)])
	}
	rig.Equal(t, "finished messages", len(seen), total)
}

var keysKeepTheirOrder = []testCase{
	{"KeysKeepTheirOrder/WithATenthOfAttemptsFailing", func(t *testing.T, e *env) {
		route := e.route()
		route.Retry.MaxAttempts = 50
		s := rig.Start(t, e.broker, route, func(*message.Message) error {
			if rand.N(10) == 0 { //nolint:gosec // Any failures will do.
				return errDown
			}
			return nil
		})
		ids := interleaved(25, 40)
		e.publishKeyed(t, ids...)
		record := s.AwaitHandled(len(ids))
		checkOrder(t, record.Handled, len(ids))
		rig.Equal(t, "there were retries", len(record.Retried) > 20, true)
	}},

	{"KeysKeepTheirOrder/OtherKeysFlowAndParkingMovesOn", func(t *testing.T, e *env) {
		route := e.route()
		route.Concurrency, route.Key = 1, func(msg *message.Message) string { return keyOf(msg.UUID) }
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
			return map[string]error{"stuck-1": middleware.RetryAfter(errDown, time.Hour), "bad-1": errDown}[msg.UUID]
		})
		e.publishKeyed(t, "stuck-1", "stuck-2", "bad-1", "bad-2")
		e.publish(t, rig.IDs("free", 200)...)
		record := s.AwaitHandled(201)
		rig.Equal(t, "calls behind the one that waits", len(record.Attempts("stuck-2")), 0)
		rig.Equal(t, "attempts of the parked one", record.Attempts("bad-1"), []int{1, 2, 3})
		rig.Equal(t, "the letter's key", string(rig.OnlyLetter(t, e.broker, e.dlq).Message.Key), "bad")
		rig.Equal(t, "the next with its key was handled", slices.Contains(record.Handled, "bad-2"), true)
	}},

	{"KeysKeepTheirOrder/BlockedKeysThatFillTheWindowSaySo", func(t *testing.T, e *env) {
		route := e.route()
		route.Window.Messages = 16
		s := rig.Start(t, e.broker, route, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
		e.publishKeyed(t, interleaved(1, 40)...)
		s.AwaitLog("stalled", 1)
		rig.Equal(t, "state", s.Router.Health().Routes[0].State, router.Stalled)
		rig.Equal(t, "calls", len(s.Stop().Calls), 1)
		e.awaitStats(t, brokers.Stats{Ready: 40})
	}},

	{"KeysKeepTheirOrder/AcrossRestartsAndPauses", func(t *testing.T, e *env) {
		e.declare(t)
		ids := interleaved(5, 80)
		e.publishKeyed(t, ids...)
		var mu sync.Mutex
		var finished []string
		distinct, route := map[string]bool{}, e.route()
		route.Retry.MaxAttempts = 50
		for done := false; !done; {
			s := rig.Start(t, e.broker, route, func(msg *message.Message) error {
				if time.Sleep(time.Millisecond); rand.N(10) == 0 { //nolint:gosec // Any failures will do.
					return errDown
				}
				mu.Lock()
				defer mu.Unlock()
				finished, distinct[msg.UUID] = append(finished, msg.UUID), true
				return nil
			})
			progress := func(n int) {
				s.Await("progress", func(r rig.Record) bool {
					mu.Lock()
					defer mu.Unlock()
					done = len(distinct) == len(ids)
					return done || len(r.Handled) >= n
				})
			}
			progress(40)
			rig.Must(t, s.Router.Pause(e.topic))
			rig.Must(t, s.Router.Resume(e.topic))
			progress(80)
			s.Stop()
			rig.Poll(t, "the broker to have the rest back", func() bool {
				stats, err := e.broker.Stats(t.Context(), brokers.Subscription{Topic: e.topic, RetryWaits: route.Retry.Ranges()})
				done = len(distinct) == len(ids)
				return err == nil && stats.Ready >= len(ids)-len(distinct)
			})
		}
		checkOrder(t, finished, len(ids))
	}},
}
