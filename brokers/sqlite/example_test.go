package sqlite_test

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"path/filepath"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func ExampleInTx() {
	ctx, orders := context.Background(), brokers.Subscription{Topic: "orders"}
	dir, err := os.MkdirTemp("", "shop")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sql.Open("sqlite", filepath.Join(dir, "shop.db")+"?_pragma=busy_timeout(10000)&_txlock=immediate")
	check(err)
	defer db.Close()
	broker, err := sqlite.New(ctx, db)
	check(err)
	defer broker.Close()
	check(broker.Declare(ctx, orders))

	for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
		tx, err := db.BeginTx(ctx, nil)
		check(err)
		check(sqlite.InTx(broker, tx).Publish("orders", message.NewMessage("order-1", nil)))
		check(end(tx))
		stats, err := broker.Stats(ctx, orders)
		check(err)
		fmt.Println("ready:", stats.Ready)
	}
	// Output:
	// ready: 0
	// ready: 1
}
