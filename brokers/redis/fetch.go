package redis

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	sweepEvery = time.Second
	// sweepGap makes retries that fall due together share a round trip.
	sweepGap = 10 * time.Millisecond
	// foreignIdle is when an entry is taken from a consumer that is not Tailrace's, and so has no lease.
	foreignIdle = 25 * time.Second
)

// fetcher fills a stream's buffer, by reading the topic and by sweeping up everything else.
// A blocked read also listens to the subscription's bell, which calls for a sweep.
type fetcher struct {
	*stream
	draining bool
	batch    batchSize

	sweepAt time.Time
	// retryIsNext is set if sweepAt is when a retry falls due.
	retryIsNext bool
	// topicIsNext keeps a long inbox from starving the topic.
	topicIsNext bool
	// rings are the bell's entries that the next sweep acknowledges.
	rings []any
	// sawReturns and sawEmptied are the stream's counts at the start of the latest fetch.
	sawReturns, sawEmptied int
}

// run returns why it stopped.
func (f *fetcher) run() error {
	for {
		count, returned, err := f.awaitRoom()
		switch {
		case err != nil:
		case returned || !f.topicIsNext && !time.Now().Before(f.sweepAt):
			err = f.sweep(count)
		default:
			err = f.read(count)
		}
		if err != nil {
			return err
		}
	}
}

func (f *fetcher) awaitRoom() (count int, returned bool, err error) {
	for {
		f.mu.Lock()
		if f.wantsMore() {
			defer f.mu.Unlock()
			returned = f.returns != f.sawReturns
			f.sawReturns, f.sawEmptied = f.returns, f.emptied
			return min(f.room(), int(f.batch)), returned, nil
		}
		f.mu.Unlock()
		select {
		case <-f.roomy:
		case <-f.life.Done():
			return 0, false, context.Cause(f.life)
		}
	}
}

func (f *fetcher) sweep(count int) error {
	answer, err := f.ask(f.call(sweepScript, append([]any{count, foreignIdle.Milliseconds(), f.draining}, f.rings...)...))
	if err != nil {
		return err
	}
	reply, _ := answer.([]any)
	if len(reply) != 5 {
		return fmt.Errorf("a sweep returned %d values", len(reply))
	}
	moreToReclaim := reply[3] == int64(1)
	micros, _ := reply[4].(int64)
	wait := time.Duration(micros) * time.Microsecond
	f.rings, f.topicIsNext, f.retryIsNext = nil, !moreToReclaim, wait > 0 && wait < sweepEvery
	switch {
	case f.retryIsNext:
		wait = max(wait, sweepGap)
	case wait != 0:
		wait = sweepEvery
	}
	f.sweepAt = time.Now().Add(wait)

	deliveries, refs := f.decode(nil, nil, reply[0], fromTopic, true)
	deliveries, refs = f.decode(deliveries, refs, reply[1], fromInbox, true)
	return f.admit(f.decode(deliveries, refs, reply[2], fromInbox, false))
}

func (f *fetcher) read(count int) error {
	f.topicIsNext = false
	args := []any{"XREADGROUP", "GROUP", f.sub.Group, f.presence.lease, "COUNT", count}
	if wait := time.Until(f.sweepAt); wait > 0 {
		args = append(args, "BLOCK", wait.Milliseconds()+1)
		if f.retryIsNext {
			// An idle Redis looks at its timeouts only ten times a second, or after a command.
			defer time.AfterFunc(wait+3*time.Millisecond, func() { f.driver.do(f.life, "PING") }).Stop()
		}
	}
	reply, err := f.ask(command(append(args, "STREAMS", f.topic, f.bell, f.presence.lease, ">", ">", ">")...))
	if err != nil {
		return err
	}
	for _, ring := range readEntries(streamOf(reply, f.bell)) {
		f.rings, f.sweepAt = append(f.rings, ring.id), time.Time{}
	}
	return f.admit(f.decode(nil, nil, streamOf(reply, f.topic), fromTopic, false))
}

func (f *fetcher) decode(deliveries []driver.Delivery, refs []ref, reply any, from source, redelivered bool) ([]driver.Delivery, []ref) {
	entries := readEntries(reply)
	f.batch.observe(entries)
	deliveries, refs = slices.Grow(deliveries, len(entries)), slices.Grow(refs, len(entries))
	for _, e := range entries {
		message := e.envelope()
		deliveries = append(deliveries, driver.Delivery{Message: message, Redelivered: redelivered, Unreadable: unreadable(&message), Lapsed: f.life})
		refs = append(refs, ref{from, e.id})
	}
	return deliveries, refs
}

// admit buffers what the window still has room for, as it may have changed during the fetch.
func (f *fetcher) admit(deliveries []driver.Delivery, refs []ref) error {
	f.mu.Lock()
	fits := max(0, min(len(deliveries), f.room()))
	if f.emptied != f.sawEmptied {
		fits = 0
	}
	for i := range fits {
		f.lastTag++
		deliveries[i].Tag, f.held[f.lastTag] = f.lastTag, refs[i]
	}
	if len(f.buffer) == 0 {
		f.buffer = deliveries[:fits]
	} else {
		f.buffer = append(f.buffer, deliveries[:fits]...)
	}
	f.mu.Unlock()
	wake.Up(f.arrived)
	return f.giveBack(f.life, refs[fits:])
}
