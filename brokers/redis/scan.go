package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// holdPatience outlasts the lease of a scan whose machine has died.
const holdPatience = leaseTime + 2*time.Second

// letGoScript ends a hold and its lease.
const letGoScript script = evenIfFull + `if redis.call('GET', KEYS[1]) == KEYS[2] then redis.call('DEL', KEYS[1]) end
return redis.call('DEL', KEYS[2])`

// Scan reads by id, which changes nothing. A scan that takes holds the whole queue against other such scans.
func (r *redis) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	found, err := r.describe(ctx, queue)
	switch {
	case err != nil:
		return err
	case !found.holdsLetters():
		return driver.NotParkingError(queue)
	case found.lastID == "":
		return nil
	}
	stillHeld := func(context.Context) error { return nil }
	if mode == driver.Take {
		p, err := r.appear(ctx, inboxGroup)
		if err != nil {
			return err
		}
		defer r.letGo(queue, p)
		if err := r.hold(ctx, queue, p); err != nil {
			return err
		}
		stillHeld = p.check
	}

	reading, stop := context.WithCancel(ctx)
	defer stop()
	key, pages := r.keys.stream(queue), make(chan page)
	var readErr error
	go func() {
		defer close(pages)
		readErr = r.readPages(reading, key, found.lastID, pages)
	}()
	for p := range pages {
		if err := cmp.Or(ctx.Err(), stillHeld(ctx)); err != nil {
			return incomplete(ctx, err)
		}
		remove, err := visit(p.messages)
		if mode == driver.Take && len(remove) > 0 {
			err = errors.Join(err, r.remove(ctx, key, p.ids, remove))
		}
		if err != nil {
			return err
		}
	}
	return incomplete(ctx, cmp.Or(readErr, stillHeld(ctx))) // Otherwise its letters may have gone to another.
}

func incomplete(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil {
		return err
	}
	return fmt.Errorf("%w: %w", driver.ErrIncomplete, err)
}

type page struct {
	ids      []string
	messages []deadletter.Envelope
}

// readPages stays one page ahead of the visitor.
func (r *redis) readPages(ctx context.Context, key, lastID string, pages chan<- page) error {
	reader := r.dedicated(ctx)
	defer reader.end(nil)
	for start, batch := "-", batchSize(firstBatch); start != "("+lastID; {
		reply, err := reader.ask(command("XRANGE", key, start, lastID, "COUNT", int(batch)))
		entries := readEntries(reply)
		if err != nil || len(entries) == 0 {
			return err
		}
		batch.observe(entries)
		p := page{make([]string, len(entries)), make([]deadletter.Envelope, len(entries))}
		for i, e := range entries {
			p.ids[i], p.messages[i] = e.id, e.envelope()
		}
		start = "(" + p.ids[len(p.ids)-1]
		select {
		case pages <- p:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// remove outlives an interruption, since the letters' copies are stored by now.
func (r *redis) remove(ctx context.Context, key string, ids []string, indexes []int) error {
	args := append(make([]any, 0, 2+len(indexes)), "XDEL", key)
	for _, i := range indexes {
		args = append(args, ids[i])
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*replyTimeout)
	defer cancel()
	return r.do(ctx, args...).Err()
}

func (r *redis) hold(ctx context.Context, queue string, p *presence) error {
	return intake.AwaitHold(ctx, queue, holdPatience, func() (bool, error) {
		return r.one(ctx, holdScript.call([]string{r.keys.hold(queue)}, p.lease)).Bool()
	})
}

func (r *redis) letGo(queue string, p *presence) {
	ctx, cancel := context.WithTimeout(context.Background(), replyTimeout)
	defer cancel()
	if r.all(ctx, letGoScript.call([]string{r.keys.hold(queue), p.lease})) != nil {
		r.abandon(p.lease)
	}
	p.end(driver.ErrClosed)
}
