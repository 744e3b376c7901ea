package chaos

import (
	"cmp"
	"database/sql"
	"encoding/json"
	"flag"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/internal/child"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

var (
	messages = flag.Int("messages", 3000, "messages for each broker")
	faults   = flag.Int("faults", 0, "faults for each broker (default one of each kind)")
	seed     = flag.Uint64("seed", 1, "decides the order, the moments and the victims of the faults")
)

func TestMain(m *testing.M) {
	child.Serve(serve)
	goleak.VerifyTestMain(rig.Heavy{M: m})
}

func (tr *trial) mustLoseNothing() {
	tr.t.Helper()
	result := tr.run(*messages, cmp.Or(*faults, len(tr.faults)))
	if result.confirmed != *messages || len(result.lost)+len(result.healthyParked) > 0 {
		tr.t.Errorf("lost %.500s; healthy but parked %.500s", strings.Join(result.lost, " "), strings.Join(result.healthyParked, " "))
		tr.t.Log(strings.Join(tr.diary, "\n"))
		log, err := os.ReadFile(tr.spec.Log)
		rig.Must(tr.t, err)
		kept := filepath.Join(tr.t.ArtifactDir(), "services.log")
		rig.Must(tr.t, os.WriteFile(kept, log, 0o600))
		tr.t.Log("run with -artifacts to keep", kept)
	}
}

func TestSQLite(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "tailrace.db")
	db, err := sql.Open("sqlite", path+"?_pragma=busy_timeout(60000)&_pragma=foreign_keys(1)&_txlock=immediate")
	rig.Must(t, err)
	defer db.Close()
	locked := func(work func(*sql.Tx)) {
		tx, err := db.BeginTx(t.Context(), nil)
		rig.Must(t, err)
		work(tx)
		rig.Must(t, tx.Commit())
	}

	// The broker lives in the services, so killing them all kills it, and its lock is the connection that can stall.
	stall := fault{"hold write lock", func(*trial) { locked(func(*sql.Tx) { time.Sleep(3 * time.Second) }) }}
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		locked(func(tx *sql.Tx) {
			var ids string
			const letters = `FROM tailrace_messages m JOIN tailrace_bodies USING (id) WHERE m.queue = $1`
			rig.Must(t, tx.QueryRowContext(t.Context(), `SELECT coalesce(group_concat(envelope ->> 'id', ' '), '') `+letters, parkingQueue).Scan(&ids))
			for id := range strings.FieldsSeq(ids) {
				tr.ledger.write(func() { tr.ledger.parked[id]++ })
			}
			_, err := tx.ExecContext(t.Context(), `DELETE FROM tailrace_messages WHERE queue = $1; DELETE FROM tailrace_queues WHERE name = $1`, parkingQueue)
			rig.Must(t, err)
		})
	}}
	newTrial(t, "sqlite:"+path, "sqlite:"+path, killService, stall, deleteParking).mustLoseNothing()
}

func TestRabbitMQ(t *testing.T) {
	rabbittest.Require(t)
	t.Parallel()
	for name, c := range map[string]struct {
		nodes   []string
		options string
	}{
		"4.2":         {nodes: []string{"rabbitmq"}},
		"3.10":        {nodes: []string{"rabbitmq3"}},
		"4.2-classic": {nodes: []string{"rabbitmq"}, options: "&queue_type=classic"},
		"4.2-cluster": {nodes: []string{"rabbitmq-node1", "rabbitmq-node2", "rabbitmq-node3"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testRabbitMQ(t, c.nodes, "heartbeat=2"+c.options)
		})
	}
}

func testRabbitMQ(t *testing.T, names []string, options string) {
	t.Helper()
	nodes := rig.StartNodes(t, names...)
	var hosts []*rabbittest.Host
	for _, name := range names {
		hosts = append(hosts, rabbittest.HostOn(t, nodes, name))
	}
	if len(names) == 1 && !strings.Contains(options, "classic") {
		killAfterCreatingQueues(t, nodes, hosts[0])
	}
	proxy, harmed := hosts[0].Proxy(t, hosts[1:]...)
	_, safe := hosts[0].Proxy(t, hosts[1:]...)

	// It takes turns between the leaders of the work queue, of a retry queue and of the parking queue.
	kills := 0
	killBroker := fault{"kill broker", func(tr *trial) {
		rig.Poll(t, "retries to be waiting", func() bool {
			stats, err := tr.stats()
			return err == nil && stats.Waiting > 0
		})
		victim := names[0]
		if len(names) > 1 {
			victim = leaderOf(t, hosts[0], []string{topic, topic + ".retry.800ms", parkingQueue}[kills%3], len(names))
		}
		kills++
		nodes.Run("kill", victim)
		nodes.Run("start", victim)
	}}
	deleteParking := fault{"delete parking queue", func(tr *trial) {
		tr.whileFrozenAndCollected(func() {
			if uncounted := safe.Dial(t).Delete(parkingQueue); uncounted > 0 {
				t.Errorf("%d letters were deleted with their queue before the ledger saw them", uncounted)
			}
		})
	}}
	faults := []fault{
		killService, killBroker, deleteParking,
		{"cut connections", func(*trial) { proxy.Cut() }},
		{"stall connections", func(*trial) { proxy.Stall() }},
	}
	if len(names) > 1 {
		faults = append(faults, killBroker)
	}
	tr := newTrial(t, harmed.With(options).URL, safe.With(options).URL, faults...)
	tr.quiet = 4 * time.Minute // RabbitMQ sends a due retry again only 3 minutes after its first try went unconfirmed.
	tr.mustLoseNothing()
}

// leaderOf waits for a queue's leader, and checks that the queue spans the cluster.
func leaderOf(t *testing.T, host *rabbittest.Host, queue string, members int) (node string) {
	t.Helper()
	rig.Poll(t, "a leader of "+queue, func() bool {
		var queues []struct {
			Name    string   `json:"name"`
			Leader  string   `json:"leader"`
			Members []string `json:"members"`
		}
		rig.Must(t, json.Unmarshal(host.API(t, http.MethodGet, "queues/"+host.Name+"?columns=name,leader,members", nil), &queues))
		for _, q := range queues {
			if q.Name == queue && len(q.Members) == members {
				node, _, _ = strings.Cut(q.Leader, "@")
			}
		}
		return strings.HasPrefix(node, "rabbitmq-node")
	})
	return node
}

func TestTheLedgerCatchesAnAdapterThatAcknowledgesBeforeItsConfirm(t *testing.T) {
	t.Parallel()
	url := "sqlite:" + filepath.Join(t.TempDir(), "tailrace.db")
	tr := newTrial(t, url, url, killService)
	tr.spec.Reckless, tr.quiet = true, 15*time.Second // past the leases of the killed
	result := tr.run(1500, 3)
	if len(result.lost) == 0 {
		t.Error("the audit found no loss")
	}
	for _, id := range result.lost {
		if strings.HasPrefix(id, "healthy") {
			t.Errorf("%s needed no copy, so it cannot have been lost this way", id)
		}
	}
}
