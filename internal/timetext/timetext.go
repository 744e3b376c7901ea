// Package timetext reads the times that operators type.
package timetext

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// ParseTime reads a moment: an age such as 2h or 7d, a date, or RFC 3339. Without a zone it is UTC.
func ParseTime(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	if age, err := ParseAge(text); err == nil {
		return now.Add(-age), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.Parse(layout, strings.Replace(strings.ToUpper(text), " ", "T", 1)); err == nil && !t.IsZero() {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is not a time: use an age such as 2h or 7d, a date such as 2026-01-31, or RFC 3339", text)
}

// ParseAge is time.ParseDuration with days, as in 7d or 1d12h, and nothing negative.
func ParseAge(text string) (time.Duration, error) {
	const day, mostDays = 24 * time.Hour, 36500
	invalid := fmt.Errorf("%q is not a length of time: use one such as 90s, 2h or 7d", text)
	days, rest, hasDays := strings.Cut(strings.NewReplacer("D", "d", "H", "h").Replace(strings.TrimSpace(text)), "d") // M would mean months.
	if !hasDays {
		days, rest = "0", days
	} else if rest == "" {
		rest = "0"
	}
	n, err := strconv.ParseFloat(days, 64)
	if err != nil || math.IsNaN(n) || n < 0 || n > mostDays {
		return 0, invalid
	}
	age, err := time.ParseDuration(rest)
	if err != nil || age < 0 || age > mostDays*day {
		return 0, invalid
	}
	return time.Duration(n*float64(day)) + age, nil
}
