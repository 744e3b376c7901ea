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
	add := func(name, unit string, measure func(*brokers.Broker, string) float64) {
		contests = append(contests, contest{"SQLite " + name, unit, []entrant{{"Tailrace", func() float64 { return onSQLite(measure) }}}})
	}
	for _, w := range workloads {
		add(w.name, "messages/s", func(broker *brokers.Broker, topic string) float64 {
			t := newTrial(w, w.messages/2)
			fill(broker, topic, t.messages)
			return t.runTailrace(broker, topic)
		})
	}
	for _, p := range publishers {
		add(p.name, "messages/s", func(broker *brokers.Broker, topic string) float64 {
			return p.rate(func(n int) { fill(broker, topic, n) })
		})
	}
	add("list", "letters/s", listRate)
	add("replay", "letters/s", replayRate)
	return contests
}
