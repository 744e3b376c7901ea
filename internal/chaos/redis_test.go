package chaos

import (
	"testing"

	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestRedis(t *testing.T) {
	rig.Brokers(t, "Redis")
	t.Parallel()
	space, nodes := redistest.Private(t, "redis")
	proxy := rig.NewProxy(t, space.Address)

	killBroker := fault{"kill broker", func(*trial) {
		nodes.Run("kill", "redis")
		nodes.Run("start", "redis")
	}}
	// The services run on, so one step must both note the letters and delete them.
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		const script = `local ids = {}
			for i, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', '+')) do ids[i] = entry[2][2] end
			redis.call('DEL', KEYS[1])
			return ids`
		ids, err := space.Do(t, "EVAL", script, 1, space.Key(parkingQueue)).StringSlice()
		rig.Must(t, err)
		for _, id := range ids {
			tr.ledger.write(func() { tr.ledger.parked[id]++ })
		}
	}}
	newTrial(t, space.Via(proxy.Address), space.URL, killService, killBroker, deleteParking,
		fault{"cut connections", func(*trial) { proxy.Cut() }},
		fault{"stall connections", func(*trial) { proxy.Stall() }}, // They stay half open, so only timeouts and leases end them.
	).mustLoseNothing()
}
