package triage

import (
	"context"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// Bounds say what a healthy parking queue may hold. Nil means no bound.
type Bounds struct {
	MaxDepth *int
	MaxAge   *time.Duration
}

// Checked is a parking queue's standing against its Bounds.
type Checked struct {
	Queue string `json:"queue"`
	Depth int    `json:"depth"`
	// Problems is empty if the queue is known to be within them.
	Problems []string `json:"problems"`
}

// Check reads letters only for MaxAge, and only until one is too old. A failure to
// read, and a letter of unknown age, are problems: neither shows that all is well.
func Check(ctx context.Context, broker *brokers.Broker, queue string, bounds Bounds) Checked {
	result := Checked{Queue: queue, Problems: []string{}}
	problem := func(format string, args ...any) {
		result.Problems = append(result.Problems, fmt.Sprintf(format, args...))
	}
	var err error
	if result.Depth, err = Depth(ctx, broker, queue); err == nil && bounds.MaxDepth != nil && result.Depth > *bounds.MaxDepth {
		problem("its depth is %d, over %d", result.Depth, *bounds.MaxDepth)
	}
	if err == nil && bounds.MaxAge != nil && result.Depth > 0 {
		err = browse(ctx, broker, queue, Filter{}, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
			switch age := time.Since(letter.LastFailedAt); {
			case letter.LastFailedAt.IsZero():
				problem("letter %s does not say when it was parked", letter.ID)
			case age > *bounds.MaxAge:
				problem("letter %s is %v old, over %v", letter.ID, age.Round(time.Second), *bounds.MaxAge)
			default:
				return nil
			}
			return errEnough
		})
	}
	if err != nil {
		problem("%s", safetext.WithoutPasswords(err.Error()))
	}
	return result
}
