package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

// parkMany parks a letter for each id in <queue>.dlq. The payload, the error and the trace id hold its number.
func parkMany(tb testing.TB, broker *brokers.Broker, queue string, ids []string, like deadletter.Letter) {
	tb.Helper()
	rig.Must(tb, broker.Declare(tb.Context(), brokers.Subscription{Topic: queue}))
	parked := make([]deadletter.Envelope, len(ids))
	for i, id := range ids {
		letter := like
		letter.Error.Message = strings.ReplaceAll(like.Error.Message, "N", strconv.Itoa(i))
		letter.Message = deadletter.Envelope{
			ID: id, Payload: fmt.Appendf(nil, `{"n":%d,"card":{"number":"4111-%d"}}`, i, i), Properties: deadletter.Properties{DeliveryMode: 2},
			Headers: deadletter.Headers{{Name: "token", Value: "s3cret"}, {Name: "traceparent", Value: fmt.Sprintf("00-%032x-00f067aa0ba902b7-01", i+1)}},
		}
		parked[i], _ = letter.Encode(4000)
	}
	for chunk := range slices.Chunk(parked, 1000) {
		rig.Park(tb, broker, queue, chunk...)
	}
}

// scriptTB makes rig's failures those of the script, which runs in a subtest.
type scriptTB struct {
	testing.TB
	ts *testscript.TestScript
}

func (s scriptTB) Fatal(args ...any)                 { s.ts.Fatalf("%s", fmt.Sprint(args...)) }
func (s scriptTB) Fatalf(format string, args ...any) { s.ts.Fatalf(format, args...) }
func (s scriptTB) Errorf(format string, args ...any) { s.ts.Fatalf(format, args...) }
func (s scriptTB) Logf(format string, args ...any)   { s.ts.Logf(format, args...) }
func (s scriptTB) Cleanup(f func())                  { s.ts.Defer(f) }

// scriptState is what a script's commands share.
type scriptState struct {
	scriptTB
	broker  *brokers.Broker
	service *rig.Service
}

func (s *scriptState) number(text string) int {
	n, err := strconv.Atoi(text)
	s.ts.Check(err)
	return n
}

// park QUEUE N REASON AGE ERROR [ORIGIN] parks letters whose ids start with the reason, or with the origin.
func (s *scriptState) park(args []string) {
	age, err := time.ParseDuration(args[3])
	s.ts.Check(err)
	like := deadletter.Letter{
		Reason: deadletter.Reason(args[2]), Attempts: 1, LastFailedAt: time.Now().Add(-age),
		Error: deadletter.Error{Message: args[4]}, Origin: deadletter.Origin{Queue: args[0]},
	}
	prefix := args[2]
	if len(args) > 5 {
		like.Origin.Queue, prefix = args[5], args[5]
	}
	parkMany(s, s.broker, args[0], rig.IDs(prefix, s.number(args[1])), like)
}

// serve QUEUE [PREFIX] starts a route that fails the messages whose ids start with the prefix.
func (s *scriptState) serve(args []string) {
	route := router.Route{Topic: args[0], Retry: rig.Quick}
	s.service = rig.Start(s, s.broker, route, func(msg *message.Message) error {
		if len(args) > 1 && strings.HasPrefix(msg.UUID, args[1]) {
			return errors.New("still down")
		}
		return nil
	})
}

// handled N waits until the route has handled that many, stops it, and prints each id with its payload.
func (s *scriptState) handled(args []string) {
	s.service.AwaitHandled(s.number(args[0]))
	for _, call := range s.service.Stop().Calls {
		fmt.Fprintf(s.ts.Stdout(), "%s %s %v\n", call.ID, call.Envelope.Payload, call.Metadata)
	}
}

// holds QUEUE READY PARKED waits for those depths.
func (s *scriptState) holds(args []string) {
	rig.AwaitStats(s, s.broker, args[0], rig.Quick, brokers.Stats{Ready: s.number(args[1]), Parked: s.number(args[2])})
}

// state STATE waits until the route is in it.
func (s *scriptState) state(args []string) {
	rig.Poll(s, "the route to be "+args[0], func() bool { return string(s.service.Router.Health().Routes[0].State) == args[0] })
}

// completes COMMAND PREFIX NAME waits until a shell is offered the name. It gets nothing while the broker is slow.
func (s *scriptState) completes(args []string) {
	rig.Poll(s, "the completion "+args[2], func() bool {
		s.ts.Check(s.ts.Exec("tailrace", "__complete", args[0], args[1]))
		return slices.Contains(strings.Split(s.ts.ReadFile("stdout"), "\n"), args[2])
	})
}

func commonCommands(t *testing.T) map[string]func(*testscript.TestScript, bool, []string) {
	commands, s := map[string]func(*testscript.TestScript, bool, []string){"fails": fails}, &scriptState{}
	for name, run := range map[string]func([]string){
		"park": s.park, "serve": s.serve, "handled": s.handled, "holds": s.holds, "state": s.state, "completes": s.completes,
	} {
		commands[name] = func(ts *testscript.TestScript, _ bool, args []string) {
			if s.broker == nil {
				broker, err := brokers.Open(t.Context(), ts.Getenv("TAILRACE_BROKER"))
				ts.Check(err)
				ts.Defer(func() { _ = broker.Close() })
				s.scriptTB, s.broker = scriptTB{t, ts}, broker
			}
			run(args)
		}
	}
	return commands
}
