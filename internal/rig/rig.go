// Package rig runs routes for tests, and lets tests wait on what they do.
package rig

import (
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/go-cmp/cmp"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/triage"
)

// Patience is how long a test waits for something that should happen.
const Patience = 90 * time.Second

// Quick is a policy of three attempts with short waits.
var Quick = middleware.RetryPolicy{MaxAttempts: 3, Waits: []time.Duration{20 * time.Millisecond}, NoJitter: true}

// Topic returns a name that no other test uses.
func Topic() string { return "t-" + strings.ToLower(rand.Text()[:12]) }

// Must fails the test on an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Equal checks that two values are deeply equal.
func Equal[T any](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if !reflect.DeepEqual(got, want) {
		tb.Errorf("%s (-want +got):\n%s", what, cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true })))
	}
}

// ErrorHas checks that there is an error, and that its text holds each part.
func ErrorHas(tb testing.TB, err error, parts ...string) {
	tb.Helper()
	if err == nil {
		tb.Fatalf("got no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			tb.Errorf("error %q lacks %q", err, part)
		}
	}
}

// Receive waits for a value from a channel.
func Receive[T any](tb testing.TB, what string, from <-chan T) (value T) {
	tb.Helper()
	select {
	case value = <-from:
	case <-time.After(Patience):
		tb.Fatalf("timed out waiting for %s", what)
	}
	return value
}

// Poll waits for a state of a broker, which sends no event for it.
func Poll(tb testing.TB, what string, reached func() bool) {
	tb.Helper()
	tick, deadline := time.NewTicker(25*time.Millisecond), time.After(Patience)
	defer tick.Stop()
	for !reached() {
		select {
		case <-tick.C:
		case <-deadline:
			tb.Fatalf("timed out waiting for %s", what)
		}
	}
}

// Open connects to a broker until the test ends.
func Open(t *testing.T, url string) *brokers.Broker {
	t.Helper()
	broker, err := brokers.Open(t.Context(), url)
	Must(t, err)
	t.Cleanup(func() { Must(t, broker.Close()) })
	return broker
}

// Publish publishes a message for each id, with the id as its payload.
func Publish(tb testing.TB, publisher message.Publisher, topic string, ids ...string) {
	tb.Helper()
	messages := make([]*message.Message, len(ids))
	for i, id := range ids {
		messages[i] = message.NewMessage(id, []byte(id))
	}
	Must(tb, publisher.Publish(topic, messages...))
}

// IDs returns n message ids, in sorted order.
func IDs(prefix string, n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = fmt.Sprintf("%s-%06d", prefix, i)
	}
	return ids
}

// Letters lists a parking queue.
func Letters(tb testing.TB, broker *brokers.Broker, queue string) []deadletter.Letter {
	tb.Helper()
	letters, err := triage.List(tb.Context(), broker, queue, triage.Filter{})
	Must(tb, err)
	return letters
}

// OnlyLetter returns the one letter of a parking queue.
func OnlyLetter(tb testing.TB, broker *brokers.Broker, queue string) deadletter.Letter {
	tb.Helper()
	letters := Letters(tb, broker, queue)
	if len(letters) != 1 {
		tb.Fatalf("%s holds %d letters, want 1", queue, len(letters))
	}
	return letters[0]
}

// Replay replays the letters with a reason, and checks how many there were.
func Replay(tb testing.TB, broker *brokers.Broker, queue string, reason deadletter.Reason, want int) {
	tb.Helper()
	report, err := triage.Replay(tb.Context(), broker, queue, triage.ReplayOptions{
		Filter: triage.Filter{Reasons: []deadletter.Reason{reason}}, Canary: triage.CanaryOff,
	})
	Must(tb, err)
	Equal(tb, "replayed", report.Replayed, want)
}

// Park stores messages in a queue's parking queue as they are.
func Park(tb testing.TB, broker *brokers.Broker, queue string, messages ...deadletter.Envelope) {
	tb.Helper()
	to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{Queue: queue, DeadLetterQueue: queue + ".dlq"}}
	for _, err := range broker.Driver().Send(context.Background(), to, messages) {
		Must(tb, err)
	}
}

// AwaitStats waits until a queue whose route has the given policy holds exactly so many messages.
func AwaitStats(tb testing.TB, broker *brokers.Broker, queue string, policy middleware.RetryPolicy, want brokers.Stats) {
	tb.Helper()
	var got brokers.Stats
	defer func() {
		if got != want {
			tb.Logf("the last stats were %+v", got)
		}
	}()
	Poll(tb, fmt.Sprintf("%s to hold %+v", queue, want), func() bool {
		var err error
		got, err = broker.Stats(tb.Context(), brokers.Subscription{Topic: queue, Queue: queue, RetryWaits: policy.Ranges()})
		Must(tb, err)
		return got == want
	})
}

// ToTopic is a driver's destination for a publish.
func ToTopic(topic string) driver.Destination {
	return driver.Destination{Subscription: driver.Subscription{Topic: topic}}
}

// Refused checks that opening a URL fails in one line, which names the cause and not the password "hunter…".
func Refused(tb testing.TB, url, cause string) {
	tb.Helper()
	_, err := brokers.Open(tb.Context(), url)
	ErrorHas(tb, err, cause)
	if text := err.Error(); strings.Contains(text, "hunter") || strings.Contains(text, "\n") {
		tb.Errorf("the error has a password or a line break: %q", text)
	}
}
