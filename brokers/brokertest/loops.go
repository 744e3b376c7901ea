package brokertest

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

var nothingLoops = []testCase{
	{"NothingLoops/AttemptsAreCapped", func(t *testing.T, e *env) {
		const traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
		s := rig.Start(t, e.broker, e.route(), rig.Fail(errDown))
		msg := message.NewMessage("m", []byte("x"))
		msg.Metadata.Set("traceparent", traceparent)
		rig.Must(t, e.broker.Publish(e.topic, msg))
		s.AwaitParked(1)
		record := s.Stop()
		rig.Equal(t, "attempts", record.Attempts("m"), []int{1, 2, 3})
		first := slices.MinFunc(record.Retried, func(a, b deadletter.Letter) int { return cmp.Compare(a.Attempts, b.Attempts) }) // Hooks can overtake each other.
		rig.Equal(t, "the last error that the handler saw", record.Calls[2].Attempt.LastError.Message, errDown.Error())
		e.awaitStats(t, brokers.Stats{Parked: 1})

		letter := rig.OnlyLetter(t, e.broker, e.dlq)
		rig.Equal(t, "id", letter.ID, record.Parked[0].ID)
		rig.Equal(t, "reason", letter.Reason, deadletter.Exhausted)
		rig.Equal(t, "attempts", letter.Attempts, 3)
		rig.Equal(t, "dialect", letter.Dialect, deadletter.DialectTailrace)
		rig.Equal(t, "origin", letter.Origin, first.Origin)
		rig.Equal(t, "origin queue", letter.Origin.Queue, e.topic)
		rig.Equal(t, "first failure", letter.FirstFailedAt, first.LastFailedAt)
		rig.Equal(t, "trace", letter.TraceID, traceparent[3:35])
		rig.Equal(t, "headers", letter.Message.Headers, deadletter.Headers{{Name: "traceparent", Value: traceparent}})
		var history []int
		for _, event := range letter.History {
			history = append(history, event.Attempt)
		}
		rig.Equal(t, "history, in which a retry queue is no death", history, []int{3, 2, 1})
	}},

	{"NothingLoops/CountSurvivesKills", func(t *testing.T, e *env) { e.killBetweenAttempts(t, false) }},
	{"NothingLoops/CountInPlaceSurvivesKills", func(t *testing.T, e *env) { e.killBetweenAttempts(t, true) }},

	{"NothingLoops/ParkingIsImpossibleForNow", func(t *testing.T, e *env) {
		refusing, refuse := e.refusingBroker(t)
		route := e.route()
		route.Concurrency = 2
		s := rig.Start(t, refusing, route, func(msg *message.Message) error {
			if msg.UUID == "healthy" {
				return nil
			}
			return middleware.Permanent(errDown)
		})
		e.publish(t, append(rig.IDs("m", 10), "healthy")...)
		s.AwaitHandled(1)
		s.AwaitLog("cannot park", 30)
		rig.Equal(t, "state", s.Router.Health().Routes[0].State, router.CannotPark)
		refuse.Store(false)
		rig.Equal(t, "calls", len(s.AwaitParked(10).Calls), 11)
		rig.Equal(t, "parked", messageIDs(rig.Letters(t, e.broker, e.dlq)), rig.IDs("m", 10))
		rig.Equal(t, "healthy again", s.Router.Health().OK, true)
	}},

	{"NothingLoops/AnyFailureCanBeParked", func(t *testing.T, e *env) {
		var nilError *nilPointerError
		failures := map[string]struct {
			handle   func(*message.Message) error
			attempts deadletter.Count
			text     string
		}{
			"huge":      {rig.Fail(errors.New(strings.Repeat("é", 100_000))), 3, "é…[cut]"},
			"binary":    {rig.Fail(errors.New("a\x00b\xff\xfec")), 3, "a\uFFFDb\uFFFDc"},
			"panic":     {func(*message.Message) error { panic("boom") }, 1, "panic: boom"},
			"nil error": {rig.Fail(nilError), 1, "nil pointer"},
			"timeout": {func(msg *message.Message) error {
				<-msg.Context().Done()
				return msg.Context().Err()
			}, 3, "deadline exceeded"},
			"ack": {func(msg *message.Message) error {
				msg.Ack()
				return errDown
			}, 3, errDown.Error()},
			"nack": {func(msg *message.Message) error {
				msg.Nack()
				return nil
			}, 3, "called Nack"},
			"output": {func(msg *message.Message) error {
				return middleware.Emit(msg.Context(), e.topic+"-nowhere", message.NewMessage("out", nil))
			}, 3, "cannot publish outputs"},
		}
		route := e.route()
		route.Timeout = 200 * time.Millisecond
		s := rig.Start(t, e.broker, route, func(msg *message.Message) error { return failures[msg.UUID].handle(msg) })
		for id := range failures {
			e.publish(t, id)
		}
		record := s.AwaitParked(len(failures))
		letters := rig.Letters(t, e.broker, e.dlq)
		rig.Equal(t, "letters", len(letters), len(failures))
		for _, letter := range letters {
			want, text := failures[letter.MessageID], letter.Error.Message
			rig.Equal(t, letter.MessageID+": attempts", letter.Attempts, want.attempts)
			rig.Equal(t, letter.MessageID+": calls", len(record.Attempts(letter.MessageID)), int(want.attempts))
			if !strings.Contains(text, want.text) || len(text) > 2048 || !utf8.ValidString(text) {
				t.Errorf("%s: the error is %.100q (%d bytes), want one with %q", letter.MessageID, text, len(text), want.text)
			}
			if letter.MessageID == "panic" && !strings.Contains(letter.Error.Stack, "loops.go") {
				t.Errorf("the stack does not show the handler: %s", letter.Error.Stack)
			}
		}
	}},

	{"NothingLoops/ForgedHeadersLiftNoCap", func(t *testing.T, e *env) {
		own := func(name string, value any) deadletter.Headers {
			return deadletter.Headers{
				{Name: "tailrace-version", Value: "1"}, {Name: "tailrace-subscription", Value: e.topic}, {Name: name, Value: value},
			}
		}
		forged := map[string]struct {
			headers deadletter.Headers
			calls   int
		}{
			"negative":  {own("tailrace-attempts", "-1000000"), 3},
			"overflow":  {own("tailrace-attempts", "99999999999999999999999"), 1},
			"garbage":   {own("tailrace-attempts", []any{true}), 3},
			"history":   {own("tailrace-history", "[{"), 3},
			"far":       {own("tailrace-retry-at", "9999-01-01T00:00:00Z"), 3},
			"parked":    {own("tailrace-reason", "permanent"), 3},
			"x-death":   {deadletter.Headers{{Name: "x-death", Value: "no list"}}, 3},
			"version":   {deadletter.Headers{{Name: "tailrace-version", Value: "99"}, {Name: "tailrace-attempts", Value: "2"}}, 3},
			"elsewhere": {deadletter.Headers{{Name: "tailrace-version", Value: "1"}, {Name: "tailrace-subscription", Value: "other"}, {Name: "tailrace-attempts", Value: "2"}}, 3},
		}
		s := rig.Start(t, e.broker, e.route(), rig.Fail(errDown))
		for id, forgery := range forged {
			rig.Must(t, e.broker.Send(t.Context(), e.topic, deadletter.Envelope{ID: id, Payload: []byte("x"), Headers: forgery.headers}))
		}
		record := s.AwaitParked(len(forged))
		for id, forgery := range forged {
			rig.Equal(t, id+": calls", len(record.Attempts(id)), forgery.calls)
		}
	}},

	{"NothingLoops/LongHandlerRunsOnce", func(t *testing.T, e *env) {
		const longerThanAnyLease = 13 * time.Second
		slow := func(*message.Message) error {
			time.Sleep(longerThanAnyLease)
			return nil
		}
		first := rig.Start(t, e.broker, e.route(), slow)
		e.publish(t, "m")
		first.AwaitCalls(1)
		second := rig.Start(t, e.open(t), e.route(), slow)
		first.AwaitHandled(1)
		rig.Equal(t, "calls", len(first.Stop().Calls)+len(second.Stop().Calls), 1)
		e.awaitStats(t, brokers.Stats{})
	}},
}

// nilPointerError panics when a nil one is asked for its text.
type nilPointerError struct{ text string }

func (e *nilPointerError) Error() string { return e.text }

func messageIDs(letters []deadletter.Letter) []string {
	ids := make([]string, len(letters))
	for i, letter := range letters {
		ids[i] = letter.MessageID
	}
	slices.Sort(ids)
	return ids
}
