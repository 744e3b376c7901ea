package console

import (
	"fmt"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage/console/internal/snapshots"
)

// chart is a histogram as stacked bars. Its lengths are percentages, so it fits any width without stretching its text.
type chart struct {
	Bars []bar
	// Lines are the values of the grid, and Ticks the times under it.
	Lines, Ticks []mark
	Step         time.Duration
	Undated      int
	// Summary is for those who cannot see it.
	Summary string
}

type bar struct {
	// Slot is the bar with its gaps, which takes the pointer.
	SlotX, SlotWidth, X, Width string
	Layers                     []layer
	Link, Title                string
}

type layer struct {
	Reason    deadletter.Reason
	Y, Height string
}

type mark struct{ At, Label string }

// newChart returns nil if no letter has a time.
func newChart(histogram snapshots.Histogram, asked selector) *chart {
	buckets := histogram.Buckets
	if len(buckets) == 0 {
		return nil
	}
	peak := buckets[0]
	for _, bucket := range buckets {
		if bucket.Count > peak.Count {
			peak = bucket
		}
	}
	top, n := roundUp(peak.Count), len(buckets)
	c := &chart{
		Step: peak.Before.Sub(peak.Since), Undated: histogram.Undated,
		Lines: []mark{{"0%", count(top)}, {"50%", count(top / 2)}, {"100%", "0"}},
	}
	c.Summary = fmt.Sprintf("Failures over time. The most were %s, in the %s from %s UTC.", count(peak.Count), span(c.Step), peak.Since.Format(time.DateTime))
	layout := tickLayout(c.Step, buckets[n-1].Before.Sub(buckets[0].Since), time.Since(buckets[0].Since))
	const tenths = 10
	every := tickSeconds(c.Step, n)
	for i, bucket := range buckets {
		if bucket.Since.Unix()%every == 0 && i > 0 && i < n-1 {
			c.Ticks = append(c.Ticks, mark{share(i, n), bucket.Since.Format(layout)})
		}
		if bucket.Count == 0 {
			continue
		}
		b := bar{
			SlotX: share(i, n), SlotWidth: share(1, n), X: share(i*tenths+1, n*tenths), Width: share(tenths-2, n*tenths),
			Link: asked.With("since", stamp(bucket.Since)).With("before", stamp(bucket.Before)).Link("queue"),
		}
		b.stack(bucket, top)
		c.Bars = append(c.Bars, b)
	}
	return c
}

func (b *bar) stack(bucket snapshots.Bucket, top int) {
	// One letter among thousands must still show.
	const full, thinnest = 10_000, 120
	title, height := []string{bucket.Since.Format(time.DateTime) + " UTC"}, 0
	for _, reason := range reasons {
		if n := bucket.ByReason[reason]; n > 0 {
			thickness := max(n*full/top, thinnest)
			height += thickness
			b.Layers = append(b.Layers, layer{reason, share(full-height, full), share(thickness, full)})
			title = append(title, count(n)+" "+string(reason))
		}
	}
	b.Title = strings.Join(title, "\n")
}

// roundUp returns a round number whose half is one too.
func roundUp(n int) int {
	for scale := 1; ; scale *= 10 {
		for _, step := range []int{2, 4, 6, 8, 10, 12, 16} {
			if step*scale >= n {
				return step * scale
			}
		}
	}
}

// tickSeconds puts a handful of ticks on round times.
func tickSeconds(step time.Duration, buckets int) int64 {
	const ticks, minute, hour = 7, 60, 3600
	width := int64(step / time.Second)
	least := width * int64((buckets+ticks-1)/ticks)
	for _, round := range []int64{5, 10, 15, 30, minute, 2 * minute, 5 * minute, 10 * minute, 15 * minute, 30 * minute, hour, 2 * hour, 3 * hour, 6 * hour, 12 * hour, 24 * hour, 48 * hour} {
		if round >= least && round%width == 0 {
			return round
		}
	}
	return least
}

func tickLayout(step, whole, age time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case whole > 300*day:
		return "Jan 2006"
	case step >= 12*time.Hour:
		return "Jan 2"
	case step < time.Minute:
		return time.TimeOnly
	case age > day:
		return "Jan 2 15:04"
	default:
		return "15:04"
	}
}
