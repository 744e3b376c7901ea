package sqlqueue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	scanPageRows = 1000
	// removalGrace is how long an interrupted scan, or one whose database fails, still tries to remove a page.
	removalGrace = time.Minute
	// heldPoll is how often a scan asks again for letters that another has.
	heldPoll = 100 * time.Millisecond
)

// Scan implements [driver.Driver].
func (d *Driver) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	if parking, err := d.isParking(ctx, queue); err != nil {
		return err
	} else if !parking {
		return driver.NotParkingError(queue)
	}
	s := &scan{Driver: d, queue: queue, visit: visit}
	if mode == driver.Take {
		s.holder = &stream{queue: queue}
		if err := d.start(ctx, s.holder); err != nil {
			return err
		}
		// By then every removal is committed, or the scan has failed. A lease that is left runs out.
		defer s.holder.Close()
	}
	if err := s.visitAll(ctx, s.eachPage); err != nil {
		return err
	}
	return s.takeSkipped(ctx)
}

type scan struct {
	*Driver
	queue string
	visit driver.Visitor
	// holder has the lease of a scan that takes, and skipped the pages of letters that others had.
	holder  *stream
	skipped [][]int64
}

// page is letters that were read, with their ids.
type page struct {
	ids     []int64
	letters []deadletter.Envelope
}

// pager passes pages of ids to handle.
type pager func(ctx context.Context, handle func(ids []int64) error) error

// visitAll reads and decodes each page while the one before is being visited.
func (s *scan) visitAll(ctx context.Context, pages pager) error {
	reading, stop := context.WithCancel(ctx)
	ahead := make(chan page)
	var readErr error
	go func() {
		defer close(ahead)
		readErr = pages(reading, func(ids []int64) error {
			p, err := s.read(reading, ids)
			if err == nil && len(p.ids) > 0 {
				ahead <- p
			}
			return err
		})
	}()
	defer func() { // A visitor may also panic.
		stop()
		for range ahead { // This waits for the reader.
		}
	}()
	for p := range ahead {
		if err := s.show(ctx, p); err != nil {
			return err
		}
	}
	return readErr
}

// eachPage goes by id. Whatever was committed at its start is found, in whichever order that happened.
func (s *scan) eachPage(ctx context.Context, handle func([]int64) error) error {
	const letters = ` FROM tailrace_messages WHERE queue = $1 AND due_at = 0`
	last, err := call(ctx, s.clerk, reads, func(db *session, last *int64) error {
		db.each(`SELECT id`+letters+` ORDER BY id DESC LIMIT 1`, []any{s.queue}, into(last))
		return nil
	})
	for after := int64(0); err == nil && after < last; {
		var pages [][]int64
		pages, err = call(ctx, s.clerk, reads, func(db *session, pages *[][]int64) error {
			db.each(`SELECT id, size`+letters+` AND id > $2 AND id <= $3 ORDER BY id LIMIT $4`,
				[]any{s.queue, after, last, scanPageRows}, paginate(pages))
			return nil
		})
		if len(pages) == 0 {
			break
		}
		for _, ids := range pages {
			after = ids[len(ids)-1]
			if err := handle(ids); err != nil {
				return err
			}
		}
	}
	return err
}

// paginate reads rows of id and size.
func paginate(pages *[][]int64) func(Row) error {
	var id int64
	var size int
	filled := PageBytes
	return func(r Row) error {
		if filled >= PageBytes {
			*pages, filled = append(*pages, nil), 0
		}
		err := r.Scan(&id, &size)
		page := &(*pages)[len(*pages)-1]
		*page, filled = append(*page, id), filled+size
		return err
	}
}

func (s *scan) read(ctx context.Context, ids []int64) (page, error) {
	type result struct {
		rows []stored
		held []int64
	}
	access := reads
	if s.holder != nil {
		access = writes
	}
	got, err := call(ctx, s.clerk, access, func(db *session, got *result) error {
		got.rows = make([]stored, 0, len(ids))
		if s.holder == nil {
			db.each(`SELECT id, 0, envelope, payload, payload IS NULL FROM tailrace_bodies WHERE id {in $1} ORDER BY id`, []any{ids}, readInto(&got.rows))
			return nil
		}
		args := []any{ids, s.holder.lease}
		// It names the owners that are gone, since one that it does not know may also be new.
		db.exec(`UPDATE tailrace_messages SET owner = $2 WHERE id {in $1} AND EXISTS (SELECT 1 FROM tailrace_leases WHERE id = $2)
			AND (owner = 0 OR owner IN (SELECT owner FROM tailrace_messages WHERE id {in $1} AND `+Free("$3")+`))`, ids, s.holder.lease, s.queue)
		db.each(`SELECT m.id, 0, b.envelope, b.payload, b.payload IS NULL FROM tailrace_messages m JOIN tailrace_bodies b ON b.id = m.id
			WHERE m.id {in $1} AND m.owner = $2 ORDER BY m.id`, args, readInto(&got.rows))
		db.each(`SELECT id FROM tailrace_messages WHERE id {in $1} AND owner <> $2`, args, collect(&got.held))
		return nil
	})
	if len(got.held) > 0 {
		s.skipped = append(s.skipped, got.held)
	}
	p := page{make([]int64, len(got.rows)), make([]deadletter.Envelope, len(got.rows))}
	for i := range got.rows {
		p.ids[i], p.letters[i] = got.rows[i].id, got.rows[i].decode()
	}
	return p, err
}

func (s *scan) show(ctx context.Context, p page) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if s.holder == nil {
		_, err := s.visit(p.letters)
		return err
	}
	if cause := s.holder.cause(); cause != nil {
		return fmt.Errorf("lost hold of %q during the scan: %w", s.queue, cause)
	}
	remove, visitErr := s.visit(p.letters)
	if err := s.settle(ctx, p.ids, remove); err != nil {
		return errors.Join(visitErr, fmt.Errorf("%d letters that were dealt with may still be in %q: %w", len(remove), s.queue, err))
	}
	return visitErr
}

// settle commits a page's removals. A letter that stayed would be replayed twice,
// so it waits for as long as the caller does, and then some, and outlasts a lost connection.
func (s *scan) settle(caller context.Context, ids []int64, remove []int) error {
	isRemoved := make([]bool, len(ids))
	for _, i := range remove {
		isRemoved[i] = true
	}
	var removed, kept []int64
	for i, id := range ids {
		if isRemoved[i] {
			removed = append(removed, id)
		} else {
			kept = append(kept, id)
		}
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(caller))
	defer cancel()
	giveUpLater := func() { time.AfterFunc(removalGrace, cancel) }
	defer context.AfterFunc(caller, giveUpLater)()
	var first error
	for {
		err := do(ctx, s.clerk, writes, func(db *session) {
			db.remove(removed)
			db.giveBack(s.queue, kept, s.holder.lease)
		})
		if err == nil {
			return nil
		}
		if first == nil {
			first = err
			giveUpLater()
		}
		if len(removed) == 0 || errors.Is(err, driver.ErrClosed) || !intake.Sleep(ctx, failurePause) {
			return first
		}
	}
}

// takeSkipped goes back for the letters that others had, until a dead holder's lease would have run out.
func (s *scan) takeSkipped(ctx context.Context) error {
	deadline := time.Now().Add(leaseTime + 2*renewInterval)
	for len(s.skipped) > 0 {
		overdue := time.Now().After(deadline)
		if !intake.Sleep(ctx, heldPoll) {
			return ctx.Err()
		}
		pages := s.skipped
		s.skipped = nil
		err := s.visitAll(ctx, func(_ context.Context, handle func([]int64) error) error {
			for _, ids := range pages {
				if err := handle(ids); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
		if held := len(slices.Concat(s.skipped...)); held > 0 && overdue {
			return fmt.Errorf("%w: another operator or a route holds %d of those in %q; try again later", driver.ErrIncomplete, held, s.queue)
		}
	}
	return nil
}
