// Package connect bounds how long an adapter waits for a broker to let it in.
package connect

import (
	"context"
	"fmt"
	"time"
)

// Timeout is for one host, so that a silent one leaves time for the next. It outlasts
// the 10 s that RabbitMQ allows a handshake, and the 3 s that it sleeps before it refuses a password.
const Timeout = 15 * time.Second

// Within returns a context that ends after the timeout, with a cause that says so.
func Within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
}
