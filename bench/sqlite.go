package main

import (
	"context"
	"os"
	"path/filepath"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
)

func onSQLite(measure func(broker *brokers.Broker, topic string) float64) float64 {
	dir := get(os.MkdirTemp("", "tailrace-bench"))
	defer os.RemoveAll(dir)
	broker := get(sqlite.Open(context.Background(), filepath.Join(dir, "bench.db")))
	defer broker.Close()
	must(broker.Declare(context.Background(), brokers.Subscription{Topic: "bench"}))
	return measure(broker, "bench")
}

func sqliteContests() []contest { return usualContests(30_000, venue(onSQLite).tailrace()) }
