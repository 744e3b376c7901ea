//go:build unix

package console_test

import (
	"bytes"
	"fmt"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage/console"
)

func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	rig.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func liveBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkDeepQueue times pages on 100,000 letters in SQLite. Each filter is new to the snapshot, and is timed to its full result.
func BenchmarkDeepQueue(b *testing.B) {
	const queue = "queue?queue=orders.dlq&"
	broker := openSQLite(b)
	parkOrders(b, broker, 100_000)
	v := visit(b, broker, console.Config{})
	timed := func(name string, click func(b *testing.B, v *visitor, n int)) {
		b.Run(name, func(b *testing.B) {
			before, v := processorTime(b), &visitor{b, v.handler, v.header}
			for n := 0; b.Loop(); n++ {
				click(b, v, n)
			}
			b.ReportMetric(float64((processorTime(b)-before).Milliseconds())/float64(b.N), "cpu-ms/op")
		})
	}
	empty := liveBytes()
	timed("whole scan", func(b *testing.B, v *visitor, _ int) {
		v.post("refresh", "queue", "orders.dlq")
		began := time.Now()
		page := v.get(queue).says("order-")
		b.ReportMetric(float64(time.Since(began).Milliseconds()), "first-page-ms")
		for ; !strings.Contains(page.text(), "100,000 letters, read"); page = v.get(queue) {
			time.Sleep(500 * time.Millisecond) // as the page does
		}
		b.StopTimer()
		b.ReportMetric((liveBytes()-empty)/(1<<20), "MiB")
		b.StartTimer()
	})
	for _, click := range []struct{ name, query string }{
		{"page", "page=1%03d"}, {"reason", "reason=permanent&page=%d"}, {"since", "since=2026-03-01T10:00:00.%03dZ"},
		{"error", "error=order+7%d"}, {"trace", "trace=%032x"}, {"where header", "where=headers.region=='eu'+and+attempts>-%d"},
		{"where payload", "where=payload.cents>50%d"},
	} {
		timed(click.name, func(_ *testing.B, v *visitor, n int) {
			for working := true; working; {
				working = bytes.Contains(v.get(queue+fmt.Sprintf(click.query, n+1)).is(http.StatusOK).Body.Bytes(), []byte(`id="results" hx-get`))
			}
		})
	}
	timed("letter", func(_ *testing.B, v *visitor, n int) {
		v.get(fmt.Sprintf("letter?queue=orders.dlq&id=%016x", 99_000+n)).says("order-" + strconv.Itoa(99_000+n))
	})
}
