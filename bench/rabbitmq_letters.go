package main

import (
	"context"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"
)

// commandLetters is what the command's contests work on.
const commandLetters = 100_000

// commandRates are those of letters that are read, moved to another virtual host, read there, and replayed.
// A third look in one queue would also put every letter back as a copy.
type commandRates struct{ triage, export, move, replay float64 }

func commandContests() (contests []contest) {
	if *command == "" || *secondURL == "" {
		return nil
	}
	onParked := func(work func(from, to *arena, n int) commandRates) func() commandRates {
		return func() commandRates {
			from := newArena(0)
			defer from.close()
			to := newArenaOn(*secondURL, from.queue)
			defer to.close()
			return work(from, to, storeLetters(from.broker, from.queue, commandLetters))
		}
	}
	tailrace, bare := figures(onParked(runCommands)), figures(onParked(func(from, to *arena, n int) (r commandRates) {
		r.triage = perSecond(n, func() int { return bareScan(from, n) })
		r.move = perSecond(n, func() int { return bareCopy(from, to, n) })
		r.export, r.replay = r.triage, r.move
		return r
	}))
	add := func(name string, pick func(commandRates) float64, more ...entrant) {
		entrants := append([]entrant{tailrace("Tailrace", pick), bare("bare", pick)}, more...)
		contests = append(contests, contest{"`tailrace " + name + "`", "letters/s", entrants})
	}
	twoPasses := func(r commandRates) float64 { return letterRates{r.export, r.move}.replayAfterList() }
	add("triage", func(r commandRates) float64 { return r.triage })
	add("export", func(r commandRates) float64 { return r.export })
	add("move", func(r commandRates) float64 { return r.move }, bare(bareAfterScan, twoPasses))
	add("replay", func(r commandRates) float64 { return r.replay }, bare(bareAfterScan, twoPasses))
	return contests
}

func runCommands(from, to *arena, n int) (r commandRates) {
	dir := get(os.MkdirTemp("", "tailrace-bench"))
	defer os.RemoveAll(dir)
	// rate runs the command, and then checks that the letters are in the queue where they belong.
	rate := func(on, checked *arena, queue string, args ...string) float64 {
		rate := perSecond(n, func() int {
			run := exec.CommandContext(context.Background(), *command, append(args, "--broker", on.url)...)
			if output, err := run.CombinedOutput(); err != nil {
				log.Panicf("tailrace %s: %v\n%s", args[0], err, output)
			}
			return n
		})
		checked.awaitDepth(queue, n)
		return rate
	}
	r.triage = rate(from, from, from.dlq, "triage", from.dlq)
	r.move = rate(from, to, to.dlq, "move", from.dlq, "--to-broker", to.url, "--yes")
	r.export = rate(to, to, to.dlq, "export", to.dlq, "--output", filepath.Join(dir, "letters.jsonl"))
	r.replay = rate(to, to, to.queue, "replay", to.dlq, "--reason", "permanent", "--yes", "--no-canary", "--max-backlog", strconv.Itoa(n))
	return r
}

// bareScan receives every letter, reads none, and waits until they are back.
func bareScan(a *arena, n int) (seen int) {
	in := get(a.conn.Channel())
	for seen < n { // A consumer's prefetch has 16 bits.
		page := min(n-seen, math.MaxUint16)
		must(in.Qos(page, 0, false))
		deliveries := get(in.Consume(a.dlq, "", false, false, false, false, nil))
		for range page {
			<-deliveries
		}
		seen += page
	}
	must(in.Close())
	a.awaitDepth(a.dlq, n)
	return seen
}

// bareCopy republishes every letter as it is, with pipelined confirms.
func bareCopy(from, to *arena, n int) (copied int) {
	const window = 2000
	out, closeOut := to.confirming()
	defer closeOut()
	in := get(from.conn.Channel())
	defer in.Close()
	must(in.Qos(window, 0, false))
	deliveries, confirms := get(in.Consume(from.dlq, "", false, false, false, false, nil)), make(chan *amqp.DeferredConfirmation, window)
	go func() {
		defer close(confirms)
		for range n {
			delivery := <-deliveries
			confirms <- get(out.PublishWithDeferredConfirm("", to.dlq, true, false, copyOf(&delivery)))
		}
	}()
	for confirm := range confirms {
		awaitConfirm(confirm)
		if copied++; copied%(window/8) == 0 || copied == n {
			must(in.Ack(confirm.DeliveryTag, true))
		}
	}
	return copied
}
