package main

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const publishTime = time.Second

type publishLoad struct {
	name           string
	callers, batch int
}

var publishers = []publishLoad{{"publish: one caller", 1, 1}, {"publish: 64 callers", 64, 1}, {"publish: batches of 500", 1, 500}}

// rate has each caller publish batches, waiting for each batch's confirms.
func (p publishLoad) rate(publish func(n int)) float64 {
	publish(1) // It may have to connect first.
	var published atomic.Int64
	var callers sync.WaitGroup
	began := time.Now()
	for range p.callers {
		callers.Go(func() {
			for time.Since(began) < publishTime {
				publish(p.batch)
				published.Add(int64(p.batch))
			}
		})
	}
	callers.Wait()
	return float64(published.Load()) / time.Since(began).Seconds()
}

func (p publishLoad) rateOf(publisher message.Publisher, topic string) float64 {
	return p.rate(func(n int) { fill(publisher, topic, n) })
}
