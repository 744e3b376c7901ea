package timetext_test

import (
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/timetext"
)

func TestParseTime(t *testing.T) {
	now := time.Date(2026, 3, 10, 12, 0, 0, 0, time.UTC)
	for text, want := range map[string]string{
		"2h": "2026-03-10T10:00:00Z", "7d": "2026-03-03T12:00:00Z", "1d12h": "2026-03-09T00:00:00Z", " 1.5D ": "2026-03-09T00:00:00Z",
		"2026-01-31": "2026-01-31T00:00:00Z", "2026-01-31 08:30": "2026-01-31T08:30:00Z", "2026-01-31T08:30:00.5+02:00": "2026-01-31T06:30:00Z",
	} {
		got, err := timetext.ParseTime(text, now)
		rig.Must(t, err)
		rig.Equal(t, text, got.UTC().Format(time.RFC3339), want)
	}
	for _, text := range []string{"", "7", "3M", "-2h", "nand", "1e9d", "01/02/2026", "0001-01-01"} {
		_, err := timetext.ParseTime(text, now)
		rig.ErrorHas(t, err, "is not a time")
	}
}
