package cli

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

//go:embed alerts.yml
var alertRules string

func (a *app) watchCommand() *cobra.Command {
	var address string
	var rules bool
	interval := ageFlag(15 * time.Second)
	command := &cobra.Command{
		Use:   "watch [QUEUE...]",
		Short: "Serve Prometheus metrics on parking queues",
		Long: `Serve each parking queue's depth, and the age of its oldest letter, at /metrics.
Without a QUEUE it watches all, new ones too. A scrape never touches the broker. Depths are
read at every --interval, and letters only when the oldest one may have changed.`,
		Example: `  tailrace watch --listen :9793
  tailrace watch --rules > tailrace-alerts.yml`,
		Args:              positional(true),
		ValidArgsFunction: a.completeQueue(),
		RunE: func(command *cobra.Command, args []string) error {
			const shortest = 100 * time.Millisecond
			switch {
			case rules:
				_, err := a.out.WriteString(alertRules)
				return err
			case time.Duration(interval) < shortest:
				return usagef("--interval must be at least %v", shortest)
			}
			return a.watch(command.Context(), args, address, time.Duration(interval))
		},
	}
	command.Flags().StringVar(&address, "listen", "127.0.0.1:9793", "the `ADDRESS` to serve on")
	command.Flags().Var(&interval, "interval", "the time between readings")
	command.Flags().BoolVar(&rules, "rules", false, "print the alert rules for Prometheus, and exit")
	return command
}

func (a *app) watch(ctx context.Context, queues []string, address string, interval time.Duration) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	w := &watch{app: a, watcher: triage.NewWatcher(a.broker), named: queues}
	if _, err := a.namedOrAll(ctx, queues); err != nil {
		return errors.Join(err, listener.Close())
	}
	registry, routes := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(w)
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	serving, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() { fail(server.Serve(listener)) }()

	a.announce()
	w.read(serving)
	if err := a.printLink("http://"+listener.Addr().String()+"/metrics", "serving"); err != nil {
		return err
	}
	for intake.Sleep(serving, interval) {
		w.read(serving)
	}
	if ctx.Err() != nil { // That is how it is meant to end.
		return nil
	}
	return context.Cause(serving)
}

// watch is a Prometheus collector that serves the last round of readings.
type watch struct {
	*app
	watcher *triage.Watcher
	named   []string
	last    atomic.Pointer[round]
	// complaints has the failures of the last round, which are not printed again.
	complaints map[string]bool
}

type round struct {
	at       time.Time
	readings []triage.Reading
	healthy  bool
}

func (w *watch) read(ctx context.Context) {
	const patience = 10 * time.Minute // for a scan of millions of letters
	reading, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r, complaints := &round{}, map[string]bool{}
	queues, err := w.namedOrAll(reading, w.named)
	if err != nil {
		complaints[err.Error()] = true
	}
	seen := map[string]bool{}
	for _, queue := range queues {
		found, err := w.watcher.Read(reading, queue)
		if err != nil {
			complaints[queue+": "+err.Error()] = true
		}
		// Prometheus refuses a label that is not UTF-8, and a series that comes twice.
		if found.Queue = strings.ToValidUTF8(queue, "\uFFFD"); (err == nil || found.Depth > 0) && !seen[found.Queue] {
			r.readings, seen[found.Queue] = append(r.readings, found), true
		}
	}
	for complaint := range complaints {
		if !w.complaints[complaint] && ctx.Err() == nil {
			fmt.Fprintln(w.status, "tailrace:", safetext.Line(safetext.WithoutPasswords(complaint)))
		}
	}
	r.at, r.healthy, w.complaints = time.Now(), len(complaints) == 0, complaints
	w.last.Store(r)
}

var (
	perQueue     = []string{"queue"}
	depthGauge   = prometheus.NewDesc("tailrace_parked_letters", "Letters in a parking queue.", perQueue, nil)
	ageGauge     = prometheus.NewDesc("tailrace_oldest_letter_age_seconds", "How long the oldest letter has been parked; 0 for an empty queue, absent if unknown.", perQueue, nil)
	undatedGauge = prometheus.NewDesc("tailrace_undated_letters", "Letters that do not say when they were parked, at the last scan.", perQueue, nil)
	upGauge      = prometheus.NewDesc("tailrace_watch_up", "1 if the last round of readings had no failure.", nil, nil)
	readAtGauge  = prometheus.NewDesc("tailrace_watch_last_reading_timestamp_seconds", "When the last round of readings ended.", nil, nil)
)

// Describe leaves the collector unchecked, as its series come and go with the queues.
func (*watch) Describe(chan<- *prometheus.Desc) {}

func (w *watch) Collect(metrics chan<- prometheus.Metric) {
	r := w.last.Load()
	if r == nil {
		return
	}
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	up := 0.0
	if r.healthy {
		up = 1
	}
	gauge(upGauge, up)
	gauge(readAtGauge, float64(r.at.Unix()))
	for _, reading := range r.readings {
		gauge(depthGauge, float64(reading.Depth), reading.Queue)
		gauge(undatedGauge, float64(reading.Undated), reading.Queue)
		if reading.Depth == 0 {
			gauge(ageGauge, 0, reading.Queue)
		} else if !reading.Oldest.IsZero() {
			gauge(ageGauge, max(0, time.Since(reading.Oldest).Seconds()), reading.Queue)
		}
	}
}
