package middleware

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// RetryPolicy bounds retries. The zero value makes 5 attempts, with waits of
// about 1 s, 5 s, 25 s and 125 s.
type RetryPolicy struct {
	// MaxAttempts counts the first attempt too, so 1 means no retries. The default
	// is 5, or one more than there are Waits. The limit is 1000.
	MaxAttempts int
	// Initial is the first wait. The default is 1 s.
	Initial time.Duration
	// Multiplier grows each wait from the last. The default is 5.
	Multiplier float64
	// Max caps a wait, jitter included. The default is 10 min, and the limit 7 days.
	Max time.Duration
	// Waits lists the waits in place of Initial, Multiplier and Max. The last one repeats.
	Waits []time.Duration
	// Jitter spreads each wait by this fraction either way. The default is 0.25.
	Jitter float64
	// NoJitter turns jitter off.
	NoJitter bool
}

const (
	attemptLimit = 1000
	longestWait  = 7 * 24 * time.Hour
)

// Validate names the first field that is invalid.
func (p RetryPolicy) Validate() error {
	invalid := func(field string, value any, bound string) error {
		return fmt.Errorf("Retry.%s is %v; it must be %s", field, value, bound)
	}
	filled := p.withDefaults()
	switch {
	case filled.MaxAttempts < 1 || filled.MaxAttempts > attemptLimit:
		return invalid("MaxAttempts", filled.MaxAttempts, "from 1 to 1000")
	case len(p.Waits) > 0 && (p.Initial != 0 || p.Multiplier != 0 || p.Max != 0):
		return errors.New("Retry.Waits cannot be combined with Initial, Multiplier or Max")
	case p.Max < 0 || p.Max > longestWait:
		return invalid("Max", p.Max, "positive and at most 7 days")
	case p.Initial < 0 || filled.Initial > filled.Max:
		return invalid("Initial", p.Initial, fmt.Sprintf("positive and at most Retry.Max (%v)", filled.Max))
	case !(filled.Multiplier >= 1) || math.IsInf(p.Multiplier, 0):
		return invalid("Multiplier", p.Multiplier, "at least 1, and finite")
	case !(p.Jitter >= 0 && p.Jitter < 1):
		return invalid("Jitter", p.Jitter, "at least 0 and below 1")
	case p.NoJitter && p.Jitter != 0:
		return errors.New("Retry.Jitter cannot be combined with NoJitter")
	}
	for i, wait := range p.Waits {
		if wait <= 0 || wait > longestWait {
			return invalid(fmt.Sprintf("Waits[%d]", i), wait, "positive and at most 7 days")
		}
	}
	return nil
}

func (p RetryPolicy) withDefaults() RetryPolicy {
	if len(p.Waits) > 0 {
		p.MaxAttempts, p.Max = cmp.Or(p.MaxAttempts, len(p.Waits)+1), longestWait
	}
	p.MaxAttempts = cmp.Or(p.MaxAttempts, 5)
	p.Max = cmp.Or(p.Max, 10*time.Minute)
	p.Initial = cmp.Or(p.Initial, min(time.Second, p.Max))
	p.Multiplier = cmp.Or(p.Multiplier, 5)
	if !p.NoJitter {
		p.Jitter = cmp.Or(p.Jitter, 0.25)
	}
	return p
}

// Ranges returns the jitter window of each wait of a valid policy, in order, up
// to where they stop changing. Give it to a Subscription's RetryWaits.
func (p RetryPolicy) Ranges() []driver.WaitRange {
	p = p.withDefaults()
	ranges := make([]driver.WaitRange, p.MaxAttempts-1)
	for i := range ranges {
		ranges[i] = p.rangeAfter(i + 1)
	}
	return slices.Compact(ranges)
}

// rangeAfter returns the jitter window of the wait after a failed attempt.
func (p RetryPolicy) rangeAfter(attempt int) driver.WaitRange {
	limit := float64(p.Max)
	middle := min(float64(p.Initial)*math.Pow(p.Multiplier, float64(attempt-1)), limit)
	if len(p.Waits) > 0 {
		middle = float64(p.Waits[min(attempt, len(p.Waits))-1])
	}
	return driver.WaitRange{
		Shortest: time.Duration(middle * (1 - p.Jitter)),
		Longest:  time.Duration(min(middle*(1+p.Jitter), limit)),
	}
}

// waitAfter draws the wait after a failed attempt, from the delays that round offers.
func (p RetryPolicy) waitAfter(attempt int, round func(time.Duration) time.Duration) time.Duration {
	window := p.rangeAfter(attempt)
	wait := round(window.Shortest + rand.N(window.Longest-window.Shortest+1)) //nolint:gosec // Jitter is no secret.
	if wait > window.Longest {
		// Wrapping round stays inside the window, and evens out the shares of its two ends.
		return round(window.Shortest)
	}
	return wait
}
