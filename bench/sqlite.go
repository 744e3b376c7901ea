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

func sqliteContests() (contests []contest) {
	add := func(name string, m measure) {
		contests = append(contests, contest{name, "messages/s", []entrant{{"Tailrace", func() float64 { return onSQLite(m) }}}})
	}
	for _, w := range workloads {
		add(w.name, w.tailraceDrains(w.messages/3))
	}
	for _, p := range publishers {
		add(p.name, p.tailrace)
	}
	return append(contests, letterContests(lettersOn(onSQLite, tailraceLetterRates), nil)...)
}
