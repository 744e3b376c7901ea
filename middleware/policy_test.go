package middleware_test

import (
	"math"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

func TestRanges(t *testing.T) {
	seconds := func(bounds ...float64) []driver.WaitRange {
		ranges := []driver.WaitRange{}
		for i := 0; i+1 < len(bounds); i += 2 {
			ranges = append(ranges, driver.WaitRange{Shortest: time.Duration(bounds[i] * 1e9), Longest: time.Duration(bounds[i+1] * 1e9)})
		}
		return ranges
	}
	for name, c := range map[string]struct {
		policy middleware.RetryPolicy
		want   []driver.WaitRange
	}{
		"default":    {middleware.RetryPolicy{}, seconds(.75, 1.25, 3.75, 6.25, 18.75, 31.25, 93.75, 156.25)},
		"no retries": {middleware.RetryPolicy{MaxAttempts: 1}, seconds()},
		"capped":     {middleware.RetryPolicy{MaxAttempts: 1000, Initial: time.Minute, Multiplier: 1e300}, seconds(45, 75, 450, 600)},
		"fractional": {middleware.RetryPolicy{MaxAttempts: 4, Multiplier: 1.5, NoJitter: true}, seconds(1, 1, 1.5, 1.5, 2.25, 2.25)},
		"listed":     {middleware.RetryPolicy{Waits: []time.Duration{time.Second, time.Hour}, Jitter: .5}, seconds(.5, 1.5, 1800, 5400)},
	} {
		rig.Must(t, c.policy.Validate())
		rig.Equal(t, name, c.policy.Ranges(), c.want)
	}
}

func TestInvalidPoliciesNameTheirField(t *testing.T) {
	for field, policies := range map[string][]middleware.RetryPolicy{
		"Retry.MaxAttempts": {{MaxAttempts: -1}, {MaxAttempts: math.MaxInt}},
		"Retry.Initial":     {{Initial: -1}, {Initial: time.Hour}},
		"Retry.Max is":      {{Max: -1}, {Max: 8 * 24 * time.Hour}},
		"Retry.Multiplier":  {{Multiplier: .5}, {Multiplier: math.NaN()}, {Multiplier: math.Inf(1)}},
		"Retry.Jitter":      {{Jitter: -.1}, {Jitter: 1}, {Jitter: math.NaN()}, {Jitter: .1, NoJitter: true}},
		"Retry.Waits":       {{Waits: []time.Duration{1, 0}}, {Waits: []time.Duration{1}, Multiplier: 2}},
	} {
		for _, policy := range policies {
			rig.ErrorHas(t, policy.Validate(), field)
		}
	}
}
