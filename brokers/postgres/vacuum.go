package postgres

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	vacuumAfterRows = 50_000
	// After a vacuum it rests for this many times as long, as one takes longer on a deep backlog.
	vacuumRest    = 20
	vacuumTimeout = 10 * time.Minute
)

// vacuum clears away removed messages. Every claim walks over their index
// entries, and autovacuum comes only once a minute.
type vacuum struct {
	server  *server
	life    context.Context //nolint:containedctx // It is the broker's lifetime.
	stop    context.CancelFunc
	running sync.WaitGroup
	busy    atomic.Bool
	dead    atomic.Int64
}

func newVacuum(server *server) *vacuum {
	v := &vacuum{server: server}
	v.life, v.stop = context.WithCancel(context.Background())
	return v
}

func (v *vacuum) removed(messages int) {
	if v.dead.Add(int64(messages)) < vacuumAfterRows || v.busy.Swap(true) {
		return
	}
	v.dead.Store(0)
	v.running.Go(func() {
		defer v.busy.Store(false)
		began := time.Now()
		v.run()
		intake.Sleep(v.life, vacuumRest*time.Since(began))
	})
}

// run may fail, or lack the right. Autovacuum then does the same, later.
func (v *vacuum) run() {
	ctx, cancel := context.WithTimeout(v.life, vacuumTimeout)
	defer cancel()
	if c, err := v.server.dial(ctx, nil); err == nil {
		defer hangUp(c)
		_, _ = c.Exec(ctx, `VACUUM (SKIP_LOCKED, PARALLEL 0) tailrace_messages`)
	}
}

func (v *vacuum) close() error {
	v.stop()
	v.running.Wait()
	return nil
}
