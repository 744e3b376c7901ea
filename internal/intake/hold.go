package intake

import (
	"context"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// AwaitHold tries for the sole right to take a parking queue's letters. Its patience must outlast the hold of a dead scan.
func AwaitHold(ctx context.Context, queue string, patience time.Duration, try func() (got bool, err error)) error {
	const poll = 100 * time.Millisecond
	for giveUp, last := time.Now().Add(patience), false; !last; {
		last = time.Now().After(giveUp) // Only a try that began this late proves the holder alive.
		if got, err := try(); got || err != nil {
			return err
		}
		if !Sleep(ctx, poll) {
			return ctx.Err()
		}
	}
	return fmt.Errorf("%w: another operator is taking letters from %q; try again when that has ended", driver.ErrIncomplete, queue)
}
