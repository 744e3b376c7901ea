package rabbitmq

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// ledger settles deliveries as RabbitMQ does.
type ledger struct {
	fates  map[uint64]string
	frames int
	fault  error
}

func (l *ledger) settle(tag uint64, multiple bool, fate string) error {
	l.frames++
	if l.fates[tag] != "" {
		l.fault = fmt.Errorf("tag %d was settled twice, which closes the channel", tag)
	}
	for earlier := uint64(1); multiple && earlier < tag; earlier++ {
		if l.fates[earlier] == "" {
			l.fates[earlier] = fate
		}
	}
	l.fates[tag] = fate
	return nil
}

func (l *ledger) Ack(tag uint64, multiple bool) error     { return l.settle(tag, multiple, "acked") }
func (l *ledger) Nack(tag uint64, multiple, _ bool) error { return l.settle(tag, multiple, "released") }

func TestAckerSettlesExactlyWhatItWasTold(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		broker, want := &ledger{fates: map[uint64]string{}}, map[uint64]string{}
		a := &acker{channel: broker, window: rapid.IntRange(1, 64).Draw(t, "window")}
		for _, tag := range rapid.SliceOfDistinct(rapid.Uint64Range(1, 60), rapid.ID).Draw(t, "tags") {
			if rapid.IntRange(0, 5).Draw(t, "fate") == 0 {
				a.Release(tag)
				want[tag] = "released"
			} else {
				a.Ack(tag)
				want[tag] = "acked"
			}
			if rapid.Bool().Draw(t, "flush") {
				a.flush(false)
			}
		}
		a.flush(true)
		if broker.fault != nil || fmt.Sprint(broker.fates) != fmt.Sprint(want) {
			t.Fatalf("settled %v, want %v (%v)", broker.fates, want, broker.fault)
		}
	})
}

func TestAckerBatchesButDoesNotWaitForASlowDelivery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker := &ledger{fates: map[uint64]string{}}
		a := newAcker(broker)
		defer a.finish()
		a.setWindow(512)
		ackThenCheck := func(first, last uint64, wait time.Duration, settled, frames int) {
			t.Helper()
			for tag := first; tag <= last; tag++ {
				a.Ack(tag)
			}
			time.Sleep(wait)
			synctest.Wait()
			if len(broker.fates) != settled || broker.frames != frames {
				t.Errorf("%d settled in %d frames, want %d in %d", len(broker.fates), broker.frames, settled, frames)
			}
		}
		ackThenCheck(1, 50, ackDelay, 50, 1)
		ackThenCheck(52, 61, 2*stragglerDelay, 60, 11)
	})
}
