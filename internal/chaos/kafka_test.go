package chaos

import (
	"syscall"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/internal/kafkatest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestKafka(t *testing.T) {
	rig.Brokers(t, "Kafka")
	t.Parallel()
	nodes := rig.StartNodes(t, "kafka")
	cluster := kafkatest.In(t, nodes.Dir)
	proxy := rig.NewProxyAt(t, cluster.Address(4), cluster.Address(3))

	killBroker := fault{"kill broker", func(*trial) {
		nodes.Run("kill", "kafka")
		nodes.Run("start", "kafka")
	}}
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		tr.whileFrozenAndCollected(func() {
			if admin := cluster.Dial(t); admin.Has(parkingQueue) {
				admin.Delete(parkingQueue)
			}
		})
	}}
	replaceService := fault{"replica leaves and joins", func(tr *trial) {
		leaving := tr.services[tr.random.IntN(replicas)]
		_ = leaving.Signal(syscall.SIGTERM) // It may have ended already.
		rig.Receive(t, "a service to stop", leaving.Done)
	}}
	newTrial(t, "kafka://"+proxy.Address+"?session_timeout=6s", cluster.URL,
		killService, killBroker, deleteParking, replaceService,
		fault{"cut connections", func(*trial) { proxy.Cut() }},
		fault{"stall connections", func(*trial) {
			proxy.Stall()
			time.Sleep(8 * time.Second) // past the session
			proxy.Cut()
		}},
	).mustLoseNothing()
}
