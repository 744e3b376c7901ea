package router_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// traffic is a simulation on the fake clock, with the default retry policy and guard.
type traffic struct {
	route    router.Route
	every    time.Duration
	duration time.Duration
	// fails says whether a message fails, some time after the start.
	fails func(id string, at time.Duration) bool
	// backlog is there from the start.
	backlog []string
}

type outcome struct {
	rig.Record
	began     time.Time
	published map[string]time.Time
}

func (s traffic) run(t *testing.T) (o outcome) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		broker := newBroker(t)
		o.began, o.published, s.route.Topic = time.Now(), map[string]time.Time{}, "orders"
		service := rig.Start(t, broker, s.route, func(msg *message.Message) error {
			if time.Sleep(20 * time.Millisecond); s.fails(msg.UUID, time.Since(o.began)) {
				return errDown
			}
			return nil
		})
		rig.Publish(t, broker, "orders", s.backlog...)
		for i := 0; time.Since(o.began) < s.duration; i++ {
			time.Sleep(s.every)
			id := fmt.Sprint("m-", i)
			o.published[id] = time.Now()
			rig.Publish(t, broker, "orders", id)
		}
		rig.Must(t, memory.WaitIdle(t.Context(), broker))
		o.Record = service.Stop()
	})
	rig.Equal(t, "handled and parked", len(o.Handled)+len(o.Parked), len(o.published)+len(s.backlog))
	return o
}

func (o outcome) callsBetween(from, to time.Duration) (n int) {
	for _, call := range o.Calls {
		if at := call.At.Sub(o.began); at >= from && at < to {
			n++
		}
	}
	return n
}

func (o outcome) trips() int { return strings.Count(o.Log, "slowing to probes") }

const outageBegins, outageEnds = time.Minute, time.Minute + time.Hour

func duringOutage(_ string, at time.Duration) bool { return at >= outageBegins && at < outageEnds }

func TestOneHourOutage(t *testing.T) {
	for _, every := range []time.Duration{200 * time.Millisecond, 2 * time.Second, 10 * time.Second} {
		o := traffic{every: every, duration: outageEnds + time.Minute, fails: duringOutage}.run(t)
		probes, first := o.callsBetween(5*time.Minute, outageEnds), o.callsBetween(outageEnds, outageEnds+8*time.Second)
		t.Logf("one message every %v: %d of %d parked, %d probes, %d calls in the 8 s after it", every, len(o.Parked), len(o.published), probes, first)
		if 100*len(o.Parked) >= len(o.published) || o.trips() != 1 {
			t.Errorf("%d of %d were parked, in %d trips", len(o.Parked), len(o.published), o.trips())
		}
		if probes > int(time.Hour/(5*time.Second)) || first > 40 {
			t.Errorf("%d probes, then %d calls at once", probes, first)
		}
		if last := o.Calls[len(o.Calls)-1].At.Sub(o.began); last > outageEnds+5*time.Minute {
			t.Errorf("the backlog took until %v", last)
		}
	}
}

func TestOneHourOutageWithKeys(t *testing.T) {
	for _, keys := range []int{20, 100_000} {
		route := router.Route{Key: func(msg *message.Message) string {
			n, _ := strconv.Atoi(strings.TrimPrefix(msg.UUID, "m-"))
			return strconv.Itoa(n % keys)
		}}
		o := traffic{route: route, every: 500 * time.Millisecond, duration: outageEnds + time.Minute, fails: duringOutage}.run(t)
		first := o.callsBetween(outageEnds, outageEnds+8*time.Second)
		t.Logf("%d keys: %d of %d parked, %d calls in the 8 s after it", keys, len(o.Parked), len(o.published), first)
		if 100*len(o.Parked) >= len(o.published) || first > 40 {
			t.Errorf("%d of %d were parked, and %d calls came at once", len(o.Parked), len(o.published), first)
		}
	}
}

func TestOutageWithoutTheGuardParksNearlyAll(t *testing.T) {
	o := traffic{route: router.Route{Guard: router.OutageGuard{Disabled: true}}, every: 10 * time.Second, duration: outageEnds, fails: duringOutage}.run(t)
	if 100*len(o.Parked) < 90*len(o.published) {
		t.Errorf("%d of %d were parked", len(o.Parked), len(o.published))
	}
}

func TestWhatDoesNotTripTheGuard(t *testing.T) {
	isBad := func(id string, _ time.Duration) bool { return strings.HasPrefix(id, "bad") }
	for name, s := range map[string]traffic{
		"a burst of 25 s": {every: 20 * time.Millisecond, duration: time.Minute, fails: func(_ string, at time.Duration) bool {
			return at > 5*time.Second && at < 30*time.Second
		}},
		"nine bad messages alone":   {backlog: rig.IDs("bad", 9), fails: isBad},
		"many bad among a few good": {backlog: rig.IDs("bad", 2000), every: 20 * time.Second, duration: 5 * time.Minute, fails: isBad},
		"permanent failures, and no other": {
			route: router.Route{Rules: []middleware.Rule{middleware.PermanentIf(errDown)}},
			every: 100 * time.Millisecond, duration: 2 * time.Minute, fails: func(string, time.Duration) bool { return true },
		},
		"a burst, silence, and one that is still bad": {
			route:   router.Route{Concurrency: 1, Retry: middleware.RetryPolicy{Waits: []time.Duration{time.Minute}, NoJitter: true}},
			backlog: append([]string{"bad"}, rig.IDs("m", 100)...),
			fails:   func(id string, at time.Duration) bool { return id == "bad" || at < 10*time.Second },
		},
	} {
		rig.Equal(t, name, s.run(t).trips(), 0)
	}
}

// Many bad messages and little else look like an outage. They must still end, and not hold up the good ones.
func TestFalseTripStillEndsAndBlocksNobody(t *testing.T) {
	o := traffic{backlog: rig.IDs("bad", 300), every: 2 * time.Minute, duration: 20 * time.Minute, fails: func(id string, _ time.Duration) bool {
		return strings.HasPrefix(id, "bad")
	}}.run(t)
	rig.Equal(t, "tripped", o.trips() > 0, true)
	rig.Equal(t, "calls", len(o.Calls), 300*5+len(o.published))
	for _, call := range o.Calls {
		if at, good := o.published[call.ID]; good && call.At.Sub(at) > 6*time.Second {
			t.Errorf("%s waited %v", call.ID, call.At.Sub(at))
		}
	}
}

func TestRelapseDuringRecovery(t *testing.T) {
	o := traffic{every: time.Second, duration: 20 * time.Minute, fails: func(_ string, at time.Duration) bool {
		return at < 10*time.Minute || at > 10*time.Minute+7*time.Second && at < 20*time.Minute
	}}.run(t)
	rig.Equal(t, "trips", o.trips(), 2)
	rig.Equal(t, "under 1% are parked", 100*len(o.Parked) < len(o.published), true)
	if calls := o.callsBetween(10*time.Minute, 11*time.Minute); calls > 50 {
		t.Errorf("%d calls in the minute of the relapse", calls)
	}
}

func TestRateLimit(t *testing.T) {
	for _, perSecond := range []float64{0.1, 7, 500} {
		n := int(perSecond * 60)
		o := traffic{route: router.Route{RateLimit: perSecond}, backlog: rig.IDs("m", n), fails: func(string, time.Duration) bool { return false }}.run(t)
		last := slices.MaxFunc(o.Calls, func(a, b rig.Call) int { return a.At.Compare(b.At) }).At.Sub(o.began).Seconds()
		if want := float64(n-1) / perSecond; last < want-0.1 || last > want+0.1 {
			t.Errorf("at %v a second, %d messages took %.2f s", perSecond, n, last)
		}
	}
}
