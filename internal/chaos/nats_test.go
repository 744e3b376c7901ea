package chaos

import (
	"testing"

	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestNATS(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	proxy := rig.NewProxy(t, server.Address)

	killBroker := fault{"kill broker", func(*trial) {
		server.Kill()
		server.Revive()
	}}
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		tr.whileFrozenAndCollected(func() { natstest.Dial(t, server.URL).DeleteQueue(parkingQueue) })
	}}
	newTrial(t, "nats://"+proxy.Address, server.URL, killService, killBroker, deleteParking,
		fault{"cut connections", func(*trial) { proxy.Cut() }},
		fault{"stall connections", func(*trial) { proxy.Stall() }},
	).mustLoseNothing()
}
