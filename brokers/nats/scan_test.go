package nats_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	adapter "github.com/tailrace-go/tailrace/brokers/nats"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func park(t *testing.T, broker *brokers.Broker, n int) {
	t.Helper()
	letters := make([]deadletter.Envelope, n)
	for i, id := range rig.IDs("m", n) {
		letters[i] = deadletter.Envelope{ID: id, Payload: []byte("x")}
	}
	rig.Park(t, broker, "orders", letters...)
}

// scan removes the letters that remove matches, after calling onPage, and counts what it saw.
func scan(ctx context.Context, broker *brokers.Broker, mode driver.ScanMode, onPage func(), remove func(i int) bool) (seen int, err error) {
	err = broker.Driver().Scan(ctx, "orders.dlq", mode, func(page []deadletter.Envelope) (indexes []int, _ error) {
		if seen == 0 && onPage != nil {
			onPage()
		}
		for i := range page {
			if seen++; remove != nil && remove(seen-1) {
				indexes = append(indexes, i)
			}
		}
		return indexes, nil
	})
	return seen, err
}

func all(int) bool { return true }

func TestASlowTakeKeepsItsHoldAndHidesNothing(t *testing.T) {
	url, broker, plain := setUp(t)
	const n = 3500
	park(t, broker, n)
	other := rig.Open(t, url)
	seen, err := scan(t.Context(), broker, driver.Take, func() {
		rig.Equal(t, "letters that another sees", len(rig.Letters(t, other, "orders.dlq")), n)
		// It waits for longer than a hold lasts without renewal.
		taken, err := scan(t.Context(), other, driver.Take, nil, all)
		if taken > 0 || !errors.Is(err, driver.ErrIncomplete) {
			t.Errorf("another took %d letters, with the error %v", taken, err)
		}
		// So the server does with a consumer that is idle for long.
		stream, err := plain.Stream(t.Context(), "orders~dlq")
		rig.Must(t, err)
		for name := range stream.ConsumerNames(t.Context()).Name() {
			rig.Must(t, stream.DeleteConsumer(t.Context(), name))
		}
	}, func(i int) bool { return i != 1500 })
	rig.Must(t, err)
	rig.Equal(t, "seen", seen, n)
	rig.Equal(t, "left", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "m-001500")
}

func TestAKilledTakeGivesItsLettersUp(t *testing.T) {
	url, broker, _ := setUp(t)
	park(t, broker, 10)
	doomed, kill := dial(t, url, adapter.Config{})
	if _, err := scan(t.Context(), doomed, driver.Take, kill, all); err == nil {
		t.Error("a take that removed nothing gave no error")
	}
	seen, err := scan(t.Context(), broker, driver.Take, nil, all)
	rig.Must(t, err)
	rig.Equal(t, "seen", seen, 10)
}

func TestAScanThatIsCutOffIsIncomplete(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	broker := rig.Open(t, server.URL)
	park(t, broker, 3500)
	if _, err := scan(t.Context(), broker, driver.Browse, server.Kill, nil); !errors.Is(err, driver.ErrIncomplete) {
		t.Errorf("got %v, want ErrIncomplete", err)
	}
}

func TestATakeLeavesTheLettersOfANewStream(t *testing.T) {
	_, broker, plain := setUp(t)
	park(t, broker, 10)
	_, err := scan(t.Context(), broker, driver.Take, func() {
		plain.DeleteQueue("orders.dlq")
		park(t, broker, 5)
	}, all)
	rig.ErrorHas(t, err, "replaced")
	rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 5)
}

func TestPagesOfLargeLettersAreSmall(t *testing.T) {
	_, broker, _ := setUp(t)
	rig.Park(t, broker, "orders", slices.Repeat([]deadletter.Envelope{{Payload: make([]byte, 1_000_000)}}, 30)...)
	seen := 0
	rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		if seen += len(page); len(page) > 10 {
			t.Errorf("a page has %d MB", len(page))
		}
		return nil, nil
	}))
	rig.Equal(t, "seen", seen, 30)
}

func TestLettersInSomeoneElsesStream(t *testing.T) {
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.InterestPolicy, jetstream.WorkQueuePolicy} {
		t.Run(retention.String(), func(t *testing.T) {
			_, broker, plain := setUp(t)
			stream := plain.Create(jetstream.StreamConfig{Name: "ALL", Subjects: []string{"orders.>"}, Retention: retention, AllowDirect: true})
			_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "theirs", AckWait: time.Hour})
			rig.Must(t, err)
			for range 4 {
				plain.Store("orders.dlq", nil, []byte("letter"))
				plain.Store("orders.created", nil, []byte("work"))
			}
			for range 3 {
				letters := rig.Letters(t, broker, "orders.dlq")
				rig.Equal(t, "letters", len(letters), 4)
				rig.Equal(t, "letter", letters[0].Message, deadletter.Envelope{Payload: []byte("letter")})
			}
			_, err = scan(t.Context(), broker, driver.Take, nil, func(i int) bool { return i > 0 })
			rig.Must(t, err)
			rig.Equal(t, "messages left", plain.Info("ALL").State.Msgs, 5)
			queue, err := broker.Driver().(driver.Inspector).Queue(t.Context(), "orders.dlq")
			rig.Must(t, err)
			rig.Equal(t, "queue", queue, driver.Queue{Name: "orders.dlq", Parking: true, Depth: 1})
		})
	}
}
