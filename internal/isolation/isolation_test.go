package isolation

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// brokertest kills real processes. These tests cover the stored format, and a journal that fails.

// scripted is a journal that starts with some records, and may never answer.
type scripted struct {
	driver.Driver
	records chan []byte
	frozen  bool
}

func (s *scripted) Append(ctx context.Context, _ driver.Subscription, record []byte) error {
	if s.frozen {
		<-ctx.Done()
		return ctx.Err()
	}
	s.records <- record
	return nil
}

func (s *scripted) Tail(ctx context.Context, _ driver.Subscription, visit func([]byte)) error {
	for {
		select {
		case record := <-s.records:
			visit(record)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func redelivery(id string) *intake.Delivery {
	return &intake.Delivery{Delivery: driver.Delivery{Message: deadletter.Envelope{ID: id, Payload: []byte("x")}, Redelivered: true}}
}

// testdata/journal_v1.jsonl is a journal in format version 1. It must never change, nor must fingerprints.
func TestVersion1(t *testing.T) {
	stored, err := os.ReadFile("testdata/journal_v1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	store := &scripted{records: make(chan []byte, 100)}
	for line := range strings.Lines(string(stored)) {
		store.records <- []byte(line)
	}
	warden := New(store, driver.Subscription{}, slog.New(slog.DiscardHandler))
	defer warden.Close()

	at := time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)
	waiting := intake.Progress{Attempts: 2, FirstFailedAt: at, LastFailedAt: at, RetryAt: at.Add(time.Second), Error: deadletter.Error{Message: "down", Class: "transient"}}
	for id, want := range map[string]evidence{
		"killer": {runs: 4, soloRuns: 3}, "acquitted": {}, "suspect": {runs: 2, soloRuns: 1, progress: waiting},
	} {
		got, _ := warden.journal.start(t.Context(), redelivery(id).Message.Fingerprint(), started)
		if got != want {
			t.Errorf("against %s there is %+v, want %+v", id, got, want)
		}
	}
	if _, err := warden.Admit(t.Context(), redelivery("killer")); !errors.Is(err, intake.ErrKillsProcess) {
		t.Errorf("got %v, want ErrKillsProcess", err)
	}
}

func TestFrozenJournalDelaysOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		warden, began := New(&scripted{frozen: true}, driver.Subscription{}, slog.New(slog.DiscardHandler)), time.Now()
		for i := range 100 {
			returned, err := warden.Admit(t.Context(), redelivery(strconv.Itoa(i)))
			if err != nil {
				t.Fatal(err)
			}
			returned()
		}
		warden.Close()
		if took := time.Since(began); took != patience+closeTime {
			t.Errorf("it took %v", took)
		}
	})
}
