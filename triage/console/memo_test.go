package console

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestAMemoIsBoundedAndDropsWhatNobodyWaitsFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		work := newBackground()
		defer work.stop()
		var m memo[int]
		m.init(work, time.Hour, time.Hour)
		m.most, m.neglect = 2, time.Minute
		for i := 1; i <= 3; i++ {
			m.put(fmt.Sprint(i), i)
			time.Sleep(time.Second)
		}
		rig.Equal(t, "kept", []int{m.peek("1"), m.peek("2"), m.peek("3")}, []int{0, 2, 3})

		gone, leave := context.WithCancel(t.Context())
		leave()
		began, ended := time.Now(), make(chan time.Duration, 1)
		for range 3 {
			m.get(gone, "slow", func(ctx context.Context) (int, error) {
				<-ctx.Done()
				ended <- time.Since(began)
				return 0, ctx.Err()
			})
			time.Sleep(30 * time.Second)
		}
		rig.Equal(t, "pursued for", <-ended, 2*time.Minute)
	})
}
