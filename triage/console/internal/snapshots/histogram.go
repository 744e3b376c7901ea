package snapshots

import (
	"math"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Histogram counts letters by the time of their last failure.
type Histogram struct {
	// Buckets are consecutive and equally long: 24 to 72 of them, or none if no letter has a time.
	Buckets []Bucket
	// Undated counts the letters that do not say when they failed.
	Undated int
}

// Bucket is the letters that a filter with the same Since and Before would select.
type Bucket struct {
	Since, Before time.Time
	Count         int
	ByReason      map[deadletter.Reason]int
}

const (
	fewestBuckets, mostBuckets = 24, 72

	minuteSeconds, hourSeconds, daySeconds = 60, 3600, 86400
)

var bucketSeconds = []int64{
	1, 2, 5, 10, 15, 30, minuteSeconds, 2 * minuteSeconds, 5 * minuteSeconds, 10 * minuteSeconds, 15 * minuteSeconds, 30 * minuteSeconds,
	hourSeconds, 2 * hourSeconds, 3 * hourSeconds, 6 * hourSeconds, 12 * hourSeconds, daySeconds,
}

// histogram counts in seconds, as a forged time can be further off than a Duration reaches.
func histogram(entries []*entry) (h Histogram) {
	dated := func(e *entry) bool { return e.LastFailedAt.Unix() > 0 && e.LastFailedAt.Unix() < 1<<37 }
	first, last := int64(math.MaxInt64), int64(0)
	for _, e := range entries {
		if dated(e) {
			first, last = min(first, e.LastFailedAt.Unix()), max(last, e.LastFailedAt.Unix())
		} else {
			h.Undated++
		}
	}
	if h.Undated == len(entries) {
		return h
	}
	width := bucketSeconds[0]
	for i := 1; last/width-first/width >= mostBuckets; i++ {
		if width *= 2; i < len(bucketSeconds) {
			width = bucketSeconds[i]
		}
	}
	used := last/width - first/width + 1
	h.Buckets = make([]Bucket, max(used, fewestBuckets))
	start := first/width - (int64(len(h.Buckets))-used)/2
	for i := range h.Buckets {
		since := (start + int64(i)) * width
		h.Buckets[i] = Bucket{Since: time.Unix(since, 0).UTC(), Before: time.Unix(since+width, 0).UTC(), ByReason: map[deadletter.Reason]int{}}
	}
	for _, e := range entries {
		if dated(e) {
			bucket := &h.Buckets[e.LastFailedAt.Unix()/width-start]
			bucket.Count++
			bucket.ByReason[e.Reason]++
		}
	}
	return h
}
