package flow

import (
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// GuardState is what the outage guard is doing.
type GuardState string

// The guard's states.
const (
	Watching   GuardState = "watching"
	Probing    GuardState = "probing"
	Recovering GuardState = "recovering"
)

// GuardConfig has no defaults.
type GuardConfig struct {
	Disabled bool
	// The guard trips when Messages different ones have failed, with no success for After.
	After    time.Duration
	Messages int
	// ProbeInterval is the pace while it is tripped.
	ProbeInterval time.Duration
}

const (
	// lateWitnesses must still be failing once After has passed, or it was only a burst.
	lateWitnesses = 3
	// relapse is how many first attempts may fail in a row during recovery.
	relapse = 5

	// Recovery starts at rampStart messages a second, and doubles rampSteps times.
	rampStart = 2.0
	rampSteps = 13
	rampStep  = 3 * time.Second
)

// guard decides whether a dependency is down. It keeps no clock and no lock of its own.
type guard struct {
	GuardConfig
	state GuardState

	// The streak is the transient failures since the last success.
	streakSince   time.Time
	failing, late map[string]bool
	firstAttempts int
	// step is how far recovery has got, and stepSince when it got there.
	step      int
	stepSince time.Time
}

// observe takes an attempt's result. The class of a success is empty.
func (g *guard) observe(now time.Time, message func() string, attempt int, class deadletter.Class) {
	switch {
	case g.Disabled || class == deadletter.ClassPermanent: // It says nothing about the dependency.
	case class == "":
		g.succeeded(now)
	case g.state != Probing:
		g.failed(now, message(), attempt)
	}
}

func (g *guard) succeeded(now time.Time) {
	g.streakSince, g.failing, g.late, g.firstAttempts = time.Time{}, nil, nil, 0
	switch {
	case g.state == Probing:
		g.state, g.step, g.stepSince = Recovering, 0, now
	case g.state == Recovering && now.Sub(g.stepSince) >= rampStep: // Only a success moves it on.
		if g.step, g.stepSince = g.step+1, now; g.step >= rampSteps {
			g.state = Watching
		}
	}
}

func (g *guard) failed(now time.Time, message string, attempt int) {
	if g.failing == nil {
		g.streakSince, g.failing, g.late = now, map[string]bool{}, map[string]bool{}
	}
	if len(g.failing) < g.Messages {
		g.failing[message] = true
	}
	witnesses := min(lateWitnesses, g.Messages)
	if now.Sub(g.streakSince) >= g.After && len(g.late) < witnesses {
		g.late[message] = true
	}
	// Retries do not count towards a relapse: they include every message that is simply bad.
	if attempt == 1 {
		g.firstAttempts++
	}
	if len(g.failing) >= g.Messages && len(g.late) >= witnesses || g.state == Recovering && g.firstAttempts >= relapse {
		g.state = Probing
	}
}

// rampRate is the pace of recovery, in messages a second.
func (g *guard) rampRate() float64 { return rampStart * float64(int(1)<<g.step) }
