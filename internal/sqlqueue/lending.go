package sqlqueue

import (
	"context"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	leaseTime     = 10 * time.Second
	renewInterval = 2 * time.Second
	// lateRenewal is ample for a consumer that has long waited for a file's lock to get it.
	lateRenewal = 4 * longestPause
)

// Free is the condition that no lease holds a message of the queue that the given SQL names.
// It is true of what the statement sees, and not of a row that another has claimed since.
func Free(queue string) string {
	return `(owner = 0 OR owner NOT IN (SELECT id FROM tailrace_leases WHERE queue = ` + queue + `))`
}

// stored is a message that was read.
type stored struct {
	id         int64
	deliveries int
	Body
}

func (m *stored) decode() deadletter.Envelope {
	var message deadletter.Envelope
	if message.UnmarshalJSON(m.Envelope) != nil {
		// A row that someone damaged must not block its queue, or lose what is left of it.
		message = deadletter.Envelope{Headers: deadletter.Headers{{Name: "damaged-envelope", Value: string(m.Envelope)}}}
	}
	message.Payload = m.Payload
	return message
}

// readInto reads the rows of [Dialect.Claim].
func readInto(page *[]stored) func(Row) error {
	var m stored
	var null bool
	columns := []any{&m.id, &m.deliveries, &m.Envelope, &m.Payload, &null}
	return func(r Row) error {
		m = stored{}
		if err := r.Scan(columns...); err != nil {
			return err
		}
		if m.Payload == nil && !null {
			m.Payload = []byte{}
		}
		*page = append(*page, m)
		return nil
	}
}

// remove does not ask who has the messages now: they are done with, and ids are never reused.
func (s *session) remove(ids []int64) {
	if len(ids) > 0 {
		s.exec(`DELETE FROM tailrace_messages WHERE id {in $1}`, ids)
		s.removed += len(ids)
	}
}

func (s *session) giveBack(queue string, ids []int64, lease int64) {
	if len(ids) > 0 {
		s.exec(`UPDATE tailrace_messages SET owner = 0 WHERE id {in $1} AND owner = $2`, ids, lease)
		s.announce(queue)
	}
}

func (s *session) announce(queue string) {
	s.filled[queue] = true
	if s.dialect.Notify != "" {
		s.exec(s.dialect.Notify, queue)
	}
}

// awaitLateRenewals gives the holders of expired leases a moment in which the file is
// not locked. A newcomer cannot know whether they have died, or were kept from renewing.
func (d *Driver) awaitLateRenewals(ctx context.Context) error {
	if !d.dialect.isFile() {
		return nil
	}
	expired, err := call(ctx, d.lender, writes, func(db *session, expired *bool) error {
		db.each(`SELECT EXISTS (SELECT 1 FROM tailrace_leases WHERE expires_at < {now})`, nil, into(expired))
		return nil
	})
	if err != nil || !expired {
		return err
	}
	intake.Sleep(ctx, lateRenewal)
	return ctx.Err()
}

// reclaim ends the leases of dead consumers.
func (s *session) reclaim() error {
	if err := s.sync(); err != nil { // The grace must cover the time that this transaction has taken.
		return err
	}
	var queues []string
	s.each(`DELETE FROM tailrace_leases WHERE id IN (SELECT id FROM tailrace_leases WHERE expires_at < {now} - $1 {skip locked})
		RETURNING queue`, []any{s.grace().Milliseconds()}, collect(&queues))
	if err := s.sync(); err != nil {
		return err
	}
	for _, queue := range queues {
		s.announce(queue)
	}
	return nil
}

// renew extends the streams' leases, and says why each of the others cannot go on.
func (s *session) renew(streams []*stream) (lost map[int64]error) {
	lost = map[int64]error{}
	leases := make([]int64, len(streams))
	for i, stream := range streams {
		leases[i], lost[stream.lease] = stream.lease, errLeaseLapsed
	}
	s.each(`UPDATE tailrace_leases SET expires_at = {now} + $2 WHERE id {in $1}
		RETURNING id, queue, EXISTS (SELECT 1 FROM tailrace_queues WHERE name = tailrace_leases.queue)`,
		[]any{leases, leaseTime.Milliseconds()}, func(r Row) error {
			var lease int64
			var queue string
			var exists bool
			err := r.Scan(&lease, &queue, &exists)
			if delete(lost, lease); !exists {
				lost[lease] = notFound(queue, nil)
			}
			return err
		})
	return lost
}
