// Command bench times Tailrace beside its peers, and prints a Markdown table.
// `make bench` starts the brokers for it. docs/performance.md has the method.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
)

var (
	brokerURL   = flag.String("url", "", "the `URL` of a RabbitMQ that is used for nothing else")
	kafkaURL    = flag.String("kafka", "", "the `URL` of a Kafka that is used for nothing else")
	natsURL     = flag.String("nats", "", "the `URL` of a NATS that is used for nothing else")
	redisURL    = flag.String("redis", "", "the `URL` of a Redis that is used for nothing else")
	postgresURL = flag.String("postgres", "", "the `URL` of a PostgreSQL that is used for nothing else")
	runs        = flag.Int("runs", 3, "runs of each entrant, of which the median counts")
	only        = flag.String("only", "", "run only what matches this `regexp` of contest/entrant")
	payloadSize = flag.Int("payload", 1024, "payload size in `bytes`")
	workers     = flag.Int("workers", 64, "handlers at once")
	classic     = flag.Bool("classic", false, "use classic queues instead of quorum queues")
	memory      = flag.Bool("memory", false, "measure memory instead of speed")
	profile     = flag.String("cpuprofile", "", "write a CPU profile to this `file`")
)

// contest is one job that several entrants do. Tailrace is the first of them.
type contest struct {
	name, unit string
	entrants   []entrant
}

type entrant struct {
	name    string
	measure func() float64
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	selected, err := regexp.Compile(*only)
	must(err)
	defer deleteKafkaBacklogs()
	if *profile != "" {
		must(pprof.StartCPUProfile(get(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}

	fmt.Printf("%d cores, %d-byte payloads, %d handlers, median of %d\n\n", runtime.NumCPU(), *payloadSize, *workers, *runs)
	fmt.Println("| Workload | Unit | Tailrace | Peers, and Tailrace ÷ peer |\n|---|---|---|---|")
	contests := slices.Concat(consumeContests(), timingContests(), publishContests(), triageContests(),
		kafkaContests(), postgresContests(), sqliteContests(), middlewareContests())
	if *memory {
		contests = memoryContests()
	}
	for _, c := range contests {
		c.entrants = slices.DeleteFunc(c.entrants, func(e entrant) bool { return !selected.MatchString(c.name + "/" + e.name) })
		if len(c.entrants) > 0 {
			c.report(c.run())
		}
	}
}

// run interleaves the entrants, so that a drift in the machine's speed hits them alike.
func (c contest) run() (medians []float64) {
	samples := make([][]float64, len(c.entrants))
	for range *runs {
		for i, e := range c.entrants {
			runtime.GC()
			samples[i] = append(samples[i], e.measure())
		}
	}
	for i, e := range c.entrants {
		log.Printf("%s/%s: %.5g", c.name, e.name, samples[i])
		medians = append(medians, percentile(samples[i], 0.5))
	}
	return medians
}

func (c contest) report(medians []float64) {
	var peers []string
	for i, e := range c.entrants[1:] {
		peers = append(peers, fmt.Sprintf("%s %s (%.2f×)", e.name, figure(medians[i+1]), medians[0]/medians[i+1]))
	}
	fmt.Printf("| %s | %s | %s | %s |\n", c.name, c.unit, figure(medians[0]), strings.Join(peers, "; "))
}

func figure(value float64) string {
	if value < 100 {
		return fmt.Sprintf("%.2g", value)
	}
	return fmt.Sprintf("%.0f", value)
}

func percentile(samples []float64, fraction float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return sorted[int(fraction*float64(len(sorted)))]
}

func must(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}
