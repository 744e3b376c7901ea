package receipt

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

type journal struct {
	driver.Driver
	records []string
}

func (j *journal) Append(_ context.Context, _ driver.Subscription, record []byte) error {
	j.records = append(j.records, string(record))
	return nil
}

func (j *journal) Tail(_ context.Context, _ driver.Subscription, visit func([]byte)) error {
	for _, record := range j.records {
		visit([]byte(record))
	}
	return nil
}

// A command and a service of different releases must understand each other.
func TestVersion1(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := &journal{}
		w := NewWriter(j, driver.Subscription{}, slog.Default())
		canary := &deadletter.Envelope{Headers: deadletter.Headers{{Name: "tailrace-receipt", Value: "run.0"}}}
		for _, passed := range []bool{true, false, true} {
			for _, message := range []*deadletter.Envelope{canary, {}} {
				w.Begin(message)
				w.End(message, passed)
			}
		}
		w.Close()
		golden := []string{`{"v":1,"event":"receipt","wave":"run.0","passed":0,"failed":0}`, `{"v":1,"event":"receipt","wave":"run.0","passed":2,"failed":1}`}
		if !slices.Equal(j.records, golden) {
			t.Errorf("wrote %q", j.records)
		}

		in := NewInbox(t.Context(), "run")
		in.Follow(&journal{records: append(golden, `{"v":1,"event":"receipt","wave":"runner.0","passed":9}`, `{"v":1,"event":"end"}`)}, "orders")
		in.Close()
		if got, want := in.Take(), []Receipt{{"orders", "run.0", Count{}}, {"orders", "run.0", Count{2, 1}}}; !slices.Equal(got, want) {
			t.Errorf("read %v, want %v", got, want)
		}
	})
}
