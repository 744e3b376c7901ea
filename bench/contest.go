package main

import (
	"fmt"
	"log"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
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

// measure takes a figure on a subscription that is declared and empty.
type measure = func(broker *brokers.Broker, topic string) float64

// figures serves several contests from one measurement that gives a figure for
// each. Whichever contest comes first does the runs.
func figures[T any](run func() T) func(name string, pick func(T) float64) entrant {
	var results []T
	return func(name string, pick func(T) float64) entrant {
		taken := 0
		return entrant{name, func() float64 {
			if taken++; taken > len(results) {
				results = append(results, run())
			}
			return pick(results[taken-1])
		}}
	}
}

func runAll(system string, contests []contest) {
	for _, c := range contests {
		c.name = system + " " + c.name
		c.entrants = slices.DeleteFunc(c.entrants, func(e entrant) bool { return !selected.MatchString(c.name + "/" + e.name) })
		if len(c.entrants) > 0 {
			fmt.Println(c.row(c.run()))
		}
	}
}

// run interleaves the entrants, so that a drift in the machine's speed hits them alike,
// and has each go first in turn, since a server that is still warming up favours the last.
func (c contest) run() (medians []float64) {
	samples, took := make([][]float64, len(c.entrants)), make([]time.Duration, len(c.entrants))
	for run := range *runs {
		for turn := range c.entrants {
			i := (run + turn) % len(c.entrants)
			runtime.GC()
			began := time.Now()
			samples[i] = append(samples[i], c.entrants[i].measure())
			took[i] += time.Since(began)
		}
	}
	for i, e := range c.entrants {
		log.Printf("%s/%s: %.6g in %.0f s", c.name, e.name, samples[i], took[i].Seconds())
		medians = append(medians, percentile(samples[i], 0.5))
	}
	return medians
}

func (c contest) row(medians []float64) string {
	var peers []string
	for i, e := range c.entrants[1:] {
		peers = append(peers, fmt.Sprintf("%s %s (%s×)", e.name, figure(medians[i+1]), figure(medians[0]/medians[i+1])))
	}
	return fmt.Sprintf("| %s | %s | %s | %s |", c.name, c.unit, figure(medians[0]), strings.Join(peers, "; "))
}

// figure keeps three significant digits, and at most two decimals.
func figure(value float64) string {
	rounded := get(strconv.ParseFloat(fmt.Sprintf("%.3g", value), 64))
	switch {
	case rounded < 10:
		return fmt.Sprintf("%.2f", rounded)
	case rounded < 100:
		return fmt.Sprintf("%.1f", rounded)
	}
	digits := fmt.Sprintf("%.0f", rounded)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

func percentile(samples []float64, fraction float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return sorted[int(fraction*float64(len(sorted)))]
}
