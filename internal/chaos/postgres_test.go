package chaos

import (
	"strings"
	"testing"
	"time"

	_ "github.com/tailrace-go/tailrace/brokers/postgres"
	"github.com/tailrace-go/tailrace/internal/postgrestest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestPostgreSQL(t *testing.T) {
	rig.Brokers(t, "PostgreSQL")
	t.Parallel()
	nodes := rig.StartNodes(t, "postgres")
	url := postgrestest.ServerIn(t, nodes.Dir)
	proxy, harmed := postgrestest.Proxy(t, url)

	killBroker := fault{"kill broker", func(*trial) {
		nodes.Run("kill", "postgres")
		nodes.Run("start", "postgres")
	}}
	// The services run on, so a letter may be on its way in. It stays, and is found once its queue is declared again.
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		db := postgrestest.DB(t, url)
		defer db.Close()
		var ids string
		rig.Must(t, db.QueryRowContext(t.Context(), `
			WITH queue AS (DELETE FROM tailrace_queues WHERE name = $1), letters AS (DELETE FROM tailrace_messages WHERE queue = $1 RETURNING id)
			SELECT coalesce(string_agg(convert_from(envelope, 'UTF8')::json ->> 'id', ' '), '') FROM letters JOIN tailrace_bodies USING (id)`,
			parkingQueue).Scan(&ids))
		for id := range strings.FieldsSeq(ids) {
			tr.ledger.write(func() { tr.ledger.parked[id]++ })
		}
	}}
	newTrial(t, harmed, url, killService, killBroker, deleteParking,
		fault{"cut connections", func(*trial) { proxy.Cut() }},
		fault{"stall connections", func(*trial) {
			proxy.Stall()
			time.Sleep(13 * time.Second) // past the leases
			proxy.Cut()
		}},
	).mustLoseNothing()
}
