package main

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
)

// rival enters the contests that are alike on every broker, or those that it has a function for.
type rival struct {
	name      string
	drains    func(workload) float64
	publishes func(publishLoad) float64
	letters   func() letterRates
}

// venue takes a measure on a fresh subscription.
type venue func(measure) float64

// tailrace enters Tailrace in everything.
func (fresh venue) tailrace() rival {
	return rival{
		"Tailrace", fresh.drains((*trial).runTailrace),
		func(p publishLoad) float64 {
			return fresh(func(broker *brokers.Broker, topic string) float64 { return p.rateOf(broker, topic) })
		},
		fresh.letters(tailraceLetterRates),
	}
}

func (fresh venue) drains(run func(*trial, *brokers.Broker, string) float64) func(workload) float64 {
	return func(w workload) float64 {
		return fresh(func(broker *brokers.Broker, topic string) float64 {
			t := newTrial(w)
			fill(broker, topic, t.messages)
			return run(t, broker, topic)
		})
	}
}

func (fresh venue) publishes(open func() message.Publisher) func(publishLoad) float64 {
	return func(p publishLoad) float64 {
		return fresh(func(_ *brokers.Broker, topic string) float64 {
			publisher := open()
			defer publisher.Close()
			return p.rateOf(publisher, topic)
		})
	}
}

func (fresh venue) letters(work func(*brokers.Broker, string) letterRates) func() letterRates {
	return func() (rates letterRates) {
		fresh(func(broker *brokers.Broker, topic string) float64 {
			rates = work(broker, topic)
			return 0
		})
		return rates
	}
}

// usualContests bounds backlogs by what the broker can be filled with in a moment. Tailrace is the first rival.
func usualContests(deepest int, rivals ...rival) (contests []contest) {
	add := func(name, unit string, enter func(rival) []entrant) {
		c := contest{name: name, unit: unit}
		for _, r := range rivals {
			c.entrants = append(c.entrants, enter(r)...)
		}
		contests = append(contests, c)
	}
	for _, w := range workloads {
		add(w.name, "messages/s", func(r rival) []entrant { return enterIf(r.name, r.drains, w.atMost(deepest)) })
	}
	for _, p := range publishers {
		add(p.name, "messages/s", func(r rival) []entrant { return enterIf(r.name, r.publishes, p) })
	}
	list, replay := contest{name: "list", unit: "letters/s"}, contest{name: "replay", unit: "letters/s"}
	for _, r := range rivals {
		if r.letters == nil {
			continue
		}
		enter := figures(r.letters)
		list.entrants = append(list.entrants, enter(r.name, func(r letterRates) float64 { return r.list }))
		replay.entrants = append(replay.entrants, enter(r.name, func(r letterRates) float64 { return r.replay }))
		if r.name == "bare" {
			replay.entrants = append(replay.entrants, enter(bareAfterScan, letterRates.replayAfterList))
		}
	}
	return append(contests, list, replay)
}

func enterIf[Job any](name string, do func(Job) float64, job Job) []entrant {
	if do == nil {
		return nil
	}
	return []entrant{{name, func() float64 { return do(job) }}}
}
