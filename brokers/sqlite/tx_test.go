package sqlite_test

import (
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/sqlqueue/sqlqueuetest"
)

func count(t *testing.T, path, rows string) (n int) {
	t.Helper()
	rig.Must(t, openSQL(t, path).QueryRowContext(t.Context(), `SELECT count(*) FROM `+rows).Scan(&n))
	return n
}

func TestARefusedBodyLeavesNoMessage(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	broker := open(t, path)
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	execute(t, path, `CREATE TRIGGER refuse BEFORE INSERT ON tailrace_bodies BEGIN SELECT RAISE(ABORT, 'no room'); END`)
	tx, err := openSQL(t, path).BeginTx(t.Context(), nil)
	rig.Must(t, err)
	rig.ErrorHas(t, sqlite.InTx(broker, tx).Publish("orders", message.NewMessage("m", nil)), "no room")
	rig.Must(t, tx.Commit())
	rig.Equal(t, "messages", count(t, path, "tailrace_messages"), 0)
}

func TestGoroutinesShareATransaction(t *testing.T) {
	t.Parallel()
	const goroutines, each = 4, 25
	path := tempPath(t)
	broker := open(t, path)
	rig.Must(t, broker.Declare(t.Context(), sqlqueuetest.Orders))
	execute(t, path, `CREATE TABLE sales (id TEXT)`)
	tx, err := openSQL(t, path).BeginTx(t.Context(), nil)
	rig.Must(t, err)
	var running sync.WaitGroup
	for range goroutines {
		running.Go(func() {
			for _, id := range rig.IDs("m", each) {
				_, err := tx.ExecContext(t.Context(), `INSERT INTO sales VALUES ($1)`, id)
				rig.Equal(t, "the sale's error", err, nil)
				rig.Equal(t, "the publish's error", sqlite.InTx(broker, tx).Publish("orders", message.NewMessage(id, nil)), nil)
			}
		})
	}
	running.Wait()
	rig.Must(t, tx.Commit())
	rig.Equal(t, "whole messages", count(t, path, "tailrace_messages JOIN tailrace_bodies USING (id)"), goroutines*each)
}
