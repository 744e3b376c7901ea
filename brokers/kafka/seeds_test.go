package kafka

import (
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestASilentSeedIsLeftOutUntilItAnswers(t *testing.T) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	rig.Must(t, err)
	t.Cleanup(cluster.Close)
	listener := rig.Listen(t)
	live, silent := cluster.ListenAddrs()[0], listener.Addr().String()

	broker, err := Open(t.Context(), Config{Seeds: []string{silent, live}})
	rig.Must(t, err)
	defer broker.Close()
	seeds := &broker.Driver().(*kafka).seeds
	rig.Equal(t, "seeds", seeds.current(), []string{live})

	rig.Must(t, listener.Close())
	rig.NewProxyAt(t, silent, live)
	rig.Poll(t, "the seed to return", func() bool { return slices.Contains(seeds.current(), silent) })
}
