package sqlqueue

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestWriteLockTakesTurnsAndRests(t *testing.T) {
	path := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		const rounds, each = 50, 10 * time.Millisecond
		var order strings.Builder
		var writers sync.WaitGroup
		began := time.Now()
		for _, name := range []string{"a", "b", "c"} {
			writers.Go(func() {
				for range rounds {
					_ = WriteLockOf(path).hold(func() error {
						order.WriteString(name)
						time.Sleep(each)
						return nil
					})
				}
			})
			synctest.Wait()
		}
		writers.Wait()
		if order.String() != strings.Repeat("abc", rounds) {
			t.Errorf("the writers went in the order %s", &order)
		}
		if free := 1 - (3*rounds*each).Seconds()/time.Since(began).Seconds(); free < 0.19 || free > 0.21 {
			t.Errorf("the lock was free for %.2f of the time, want a fifth", free)
		}
	})
}

func TestADriverLeavesALongLine(t *testing.T) {
	path := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		const each = 300 * time.Millisecond
		lock := WriteLockOf(path)
		var others sync.WaitGroup
		defer others.Wait()
		for range 100 {
			others.Go(func() {
				release, _ := lock.Take(t.Context())
				time.Sleep(each)
				release()
			})
		}
		synctest.Wait()
		began := time.Now()
		_ = lock.hold(func() error { return nil })
		if waited := time.Since(began); waited > longestQueueing+each+2*longestPause {
			t.Errorf("it waited for %v", waited)
		}
	})
}
