package redis_test

import (
	"errors"
	"testing"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// takeAll returns how many letters it removed.
func takeAll(t *testing.T, broker *brokers.Broker, beforePage func()) (taken int, err error) {
	t.Helper()
	err = broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func(page []deadletter.Envelope) (all []int, _ error) {
		beforePage()
		for i := range page {
			all = append(all, i)
		}
		taken += len(page)
		return all, nil
	})
	return taken, err
}

func TestASlowTakeKeepsItsHoldAndHidesNothing(t *testing.T) {
	e := newEnv(t)
	rig.Park(t, e.broker, "orders", make([]deadletter.Envelope, 100)...)
	other, pages := rig.Open(t, e.URL), 0
	taken, err := takeAll(t, e.broker, func() {
		if pages++; pages > 1 {
			return
		}
		rig.Equal(t, "letters that a look sees", len(rig.Letters(t, other, "orders.dlq")), 100)
		stolen, err := takeAll(t, other, func() {}) // It waits for longer than a lease.
		rig.ErrorHas(t, err, "another operator")
		rig.Equal(t, "stolen, and incomplete", [2]bool{stolen > 0, errors.Is(err, driver.ErrIncomplete)}, [2]bool{false, true})
	})
	rig.Must(t, err)
	rig.Equal(t, "taken", taken, 100)
}

func TestATakeThatIsCutOffLetsGoAndSaysSo(t *testing.T) {
	e := newEnv(t)
	rig.Park(t, e.broker, "orders", make([]deadletter.Envelope, 2000)...)
	proxy, cutOff := e.proxied()
	pages := 0
	err := cutOff.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func([]deadletter.Envelope) ([]int, error) {
		if pages++; pages == 1 {
			proxy.Cut()
			taken, err := takeAll(t, e.broker, func() {})
			rig.Must(t, err)
			rig.Equal(t, "taken by the next operator", taken, 2000)
		}
		return nil, nil
	})
	if !errors.Is(err, driver.ErrIncomplete) {
		t.Errorf("got %v, want ErrIncomplete", err)
	}
}

// The page that was read ahead is another operator's by then, so a replay of it would be the second.
func TestATakeThatLostItsHoldVisitsNoMore(t *testing.T) {
	e := newEnv(t)
	rig.Park(t, e.broker, "orders", make([]deadletter.Envelope, 100)...)
	pages := 0
	_, err := takeAll(t, e.broker, func() {
		if pages++; pages == 1 {
			e.do("DEL", e.do("GET", e.Key("tailrace:v1:hold:orders.dlq")).Val())
		}
	})
	rig.Equal(t, "pages", pages, 1)
	rig.Equal(t, "incomplete", errors.Is(err, driver.ErrIncomplete), true)
}

func TestPagesOfLargeLettersAreSmall(t *testing.T) {
	e := newEnv(t)
	letters := make([]deadletter.Envelope, 40)
	for i := range letters {
		letters[i].Payload = make([]byte, 512<<10)
	}
	rig.Park(t, e.broker, "orders", letters...)
	seen := 0
	rig.Must(t, e.broker.Driver().Scan(t.Context(), "orders.dlq", driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		if seen += len(page); len(page) > 16 {
			t.Errorf("a page has %d letters", len(page))
		}
		return []int{0}, nil
	}))
	rig.Equal(t, "seen", seen, 40)
	e.awaitStats(brokers.Stats{Parked: 40})
}

func TestATopicIsNotScanned(t *testing.T) {
	e := newEnv(t)
	rig.Must(t, e.broker.Declare(t.Context(), brokers.Subscription{Topic: "payments", Group: "billing"}))
	for _, name := range []string{"payments", "payments.billing"} {
		rig.ErrorHas(t, e.broker.Driver().Scan(t.Context(), name, driver.Take, nil), "work queue")
	}
}
