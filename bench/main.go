// Command bench times Tailrace beside its peers, and prints the rows of a Markdown table.
// `make bench` starts the brokers for it. docs/performance.md has the method.
package main

import (
	"flag"
	"io"
	"log"
	"os"
	"regexp"
	"runtime/pprof"
)

var (
	rabbitURL   = flag.String("rabbitmq", "", "the `URL` of a RabbitMQ that is used for nothing else")
	secondURL   = flag.String("second-vhost", "", "the `URL` of another virtual host on it, to move letters to")
	rabbit3URL  = flag.String("rabbitmq3", "", "the `URL` of a RabbitMQ 3.10, for -untuned")
	kafkaURL    = flag.String("kafka", "", "the `URL` of a Kafka that is used for nothing else")
	natsURL     = flag.String("nats", "", "the `URL` of a NATS that is used for nothing else")
	redisURL    = flag.String("redis", "", "the `URL` of a Redis that is used for nothing else")
	postgresURL = flag.String("postgres", "", "the `URL` of a PostgreSQL that is used for nothing else")
	local       = flag.Bool("local", false, "time SQLite and the middleware, which need no server")
	command     = flag.String("command", "", "the `path` of the built tailrace command")

	runs        = flag.Int("runs", 3, "runs of each entrant, of which the median counts")
	only        = flag.String("only", "", "run only what matches this `regexp` of contest/entrant")
	payloadSize = flag.Int("payload", 1024, "payload size in `bytes`")
	workers     = flag.Int("workers", 64, "handlers at once")
	classic     = flag.Bool("classic", false, "use classic queues instead of quorum queues")
	untuned     = flag.Bool("untuned", false, "time RabbitMQ under other sizes and settings instead")
	memory      = flag.Bool("memory", false, "measure memory instead of speed")
	profile     = flag.String("cpuprofile", "", "write a CPU profile to this `file`")
	page        = flag.String("record", "", "measure nothing, and put the rows on standard input into this Markdown `file` and its chart")
)

var selected *regexp.Regexp

// system is a broker, with its contests and a fresh subscription for those that are alike on all.
type system struct {
	name     string
	given    bool
	contests func() []contest
	fresh    venue
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	selected = get(regexp.Compile(*only))
	if *page != "" {
		must(record(string(get(io.ReadAll(os.Stdin))), *page))
		return
	}
	if *profile != "" {
		must(pprof.StartCPUProfile(get(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	if *untuned {
		runUntuned()
		return
	}

	defer deleteKafkaBacklogs()
	ran := false
	for _, s := range []system{
		{"RabbitMQ", *rabbitURL != "", rabbitContests, onRabbit},
		{"Kafka", *kafkaURL != "", kafkaContests, onRoomyKafka},
		{"Redis", *redisURL != "", redisContests, onRedis},
		{"NATS", *natsURL != "", natsContests, onNATS},
		{"PostgreSQL", *postgresURL != "", postgresContests, onPostgres},
		{"SQLite", *local, sqliteContests, onSQLite},
		{"Middleware", *local && !*memory, middlewareContests, nil},
	} {
		switch ran = ran || s.given; {
		case !s.given:
		case *memory:
			runAll(s.name, memoryContests(s.name, s.fresh))
		default:
			runAll(s.name, s.contests())
		}
	}
	if !ran {
		log.Print("bench: give a broker's URL, or -local; `make bench` does")
	}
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
