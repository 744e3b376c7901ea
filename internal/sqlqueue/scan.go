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
	if mode == driver.Browse {
		return s.eachPage(ctx, s.browse)
	}
	s.holder = &stream{queue: queue}
	if err := d.start(ctx, s.holder); err != nil {
		return err
	}
	// By then every page is settled, or the scan has failed. A lease that is left runs out.
	defer s.holder.Close() //nolint:errcheck // See above.
	if err := s.eachPage(ctx, s.take); err != nil {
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

// eachPage goes by id. Whatever was committed at its start is found, in whichever order that happened.
func (s *scan) eachPage(ctx context.Context, handle func(context.Context, []int64) error) error {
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
			if err := handle(ctx, ids); err != nil {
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

func (s *scan) browse(ctx context.Context, ids []int64) error {
	page, err := call(ctx, s.clerk, reads, func(db *session, page *[]stored) error {
		db.each(`SELECT id, 0, envelope, payload, payload IS NULL FROM tailrace_bodies WHERE id {in $1} ORDER BY id`, []any{ids}, readInto(page))
		return nil
	})
	if err == nil {
		_, err = s.show(page)
	}
	return err
}

func (s *scan) show(page []stored) (remove []int, err error) {
	if len(page) == 0 {
		return nil, nil
	}
	messages := make([]deadletter.Envelope, len(page))
	for i := range page {
		messages[i] = page[i].decode()
	}
	return s.visit(messages)
}

func (s *scan) take(ctx context.Context, ids []int64) error {
	type result struct {
		page []stored
		held []int64
	}
	args := []any{ids, s.holder.lease}
	got, err := call(ctx, s.clerk, writes, func(db *session, got *result) error {
		db.exec(`UPDATE tailrace_messages SET owner = $2 WHERE id {in $1} AND owner = 0
			AND EXISTS (SELECT 1 FROM tailrace_leases WHERE id = $2 {keep})`, args...)
		db.each(`SELECT m.id, 0, b.envelope, b.payload, b.payload IS NULL FROM tailrace_messages m JOIN tailrace_bodies b ON b.id = m.id
			WHERE m.id {in $1} AND m.owner = $2 ORDER BY m.id`, args, readInto(&got.page))
		db.each(`SELECT id FROM tailrace_messages WHERE id {in $1} AND owner <> $2`, args, collect(&got.held))
		return nil
	})
	if err != nil {
		s.holder.end(err) // It may hold the page.
		return err
	}
	if len(got.held) > 0 {
		s.skipped = append(s.skipped, got.held)
	}
	remove, visitErr := s.show(got.page)
	if err := s.settle(ctx, got.page, remove); err != nil {
		s.holder.end(err)
		return errors.Join(visitErr, fmt.Errorf("%d letters that were dealt with may still be in %q: %w", len(remove), s.queue, err))
	}
	if cause := s.holder.cause(); visitErr == nil && cause != nil {
		return fmt.Errorf("lost hold of %q during the scan: %w", s.queue, cause)
	}
	return visitErr
}

// settle commits a page's removals. A letter that stayed would be replayed twice,
// so it waits for as long as the caller does, and then some, and outlasts a lost connection.
func (s *scan) settle(caller context.Context, page []stored, remove []int) error {
	if len(page) == 0 {
		return nil
	}
	isRemoved := make([]bool, len(page))
	for _, i := range remove {
		isRemoved[i] = true
	}
	var removed, kept []int64
	for i := range page {
		if isRemoved[i] {
			removed = append(removed, page[i].id)
		} else {
			kept = append(kept, page[i].id)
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
		for _, ids := range pages {
			if err := s.take(ctx, ids); err != nil {
				return err
			}
		}
		if held := len(slices.Concat(s.skipped...)); held > 0 && overdue {
			return fmt.Errorf("%w: another operator or a route holds %d of those in %q; try again later", driver.ErrIncomplete, held, s.queue)
		}
	}
	return nil
}
