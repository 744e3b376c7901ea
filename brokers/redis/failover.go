package redis

import (
	"context"
	"time"

	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	// failoverAddr is the address that go-redis gives a client whose dialer asks Sentinels.
	failoverAddr = "FailoverClient"
	followEvery  = time.Second
)

// followPrimary leaves a primary that the Sentinels have replaced. It goes on confirming writes until they
// demote it, about 10 s later, and then drops them. Routes follow, as the new one knows their leases as ended.
func (r *redis) followPrimary() {
	for intake.Sleep(r.shared.life, followEvery) {
		ctx, cancel := context.WithTimeout(r.shared.life, r.options.DialTimeout)
		probe, err := r.options.Dialer(ctx, r.options.Network, r.options.Addr)
		if cancel(); err == nil { // Without Sentinels, the primary is still the primary.
			r.shared.leaveUnlessAt(probe.RemoteAddr())
			_ = probe.Close()
		}
	}
}
