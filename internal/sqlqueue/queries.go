package sqlqueue

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// body is a message as it is stored: the payload, and JSON for the rest.
type body struct {
	envelope []byte
	payload  []byte
}

func encodeBody(message deadletter.Envelope) (body, error) {
	payload := message.Payload
	message.Payload = nil
	envelope, err := message.MarshalJSON()
	return body{envelope, payload}, err
}

func (b body) decode() deadletter.Envelope {
	var message deadletter.Envelope
	if message.UnmarshalJSON(b.envelope) != nil {
		// A row that someone damaged must not block its queue, or lose what is left of it.
		message = deadletter.Envelope{Headers: deadletter.Headers{{Name: "damaged-envelope", Value: string(b.envelope)}}}
	}
	message.Payload = b.payload
	return message
}

type row struct {
	id         int64
	deliveries int
	body
}

type queueKind string

const (
	noQueue      queueKind = ""
	workQueue    queueKind = "work"
	parkingQueue queueKind = "parking"
)

func (s *session) kindOf(queue string) (kind queueKind, err error) {
	err = s.row(`SELECT kind FROM tailrace_queues WHERE name = $1`, queue).into(&kind)
	return kind, err
}

// ensureQueue creates a queue. One that a route both parks in and consumes is a parking queue.
func (s *session) ensureQueue(name string, kind queueKind) (actual queueKind, err error) {
	if actual, err = s.kindOf(name); err != nil || actual == kind || actual == parkingQueue {
		return actual, err
	}
	const upsert = `INSERT INTO tailrace_queues (name, kind) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET kind = excluded.kind`
	return kind, s.exec(upsert, name, string(kind))
}

func (s *session) declare(sub driver.Subscription) error {
	if _, err := s.ensureQueue(sub.Queue, workQueue); err != nil {
		return err
	}
	if _, err := s.ensureQueue(sub.DeadLetterQueue, parkingQueue); err != nil {
		return err
	}
	return s.exec(`INSERT INTO tailrace_bindings (topic, queue) VALUES ($1, $2) ON CONFLICT DO NOTHING`, sub.Topic, sub.Queue)
}

// target is a queue that a message goes to. Letters are due at 0, which keeps
// them in the order of their ids.
type target struct {
	queue string
	dueAt int64
}

func (s *session) targets(to driver.Destination) (targets []target, err error) {
	add := func(queue string, kind queueKind) {
		switch {
		case kind == noQueue:
		case to.Delay > 0: // The clock and the delay both round down.
			targets = append(targets, target{queue, s.now + to.Delay.Milliseconds() + 2})
		case kind == parkingQueue:
			targets = append(targets, target{queue, 0})
		default:
			targets = append(targets, target{queue, s.now})
		}
	}
	var kind queueKind
	switch to.Kind {
	case driver.ToParking:
		kind, err = s.ensureQueue(to.Subscription.DeadLetterQueue, parkingQueue)
		add(to.Subscription.DeadLetterQueue, kind)
	case driver.ToQueue:
		kind, err = s.kindOf(to.Subscription.Queue)
		add(to.Subscription.Queue, kind)
	case driver.ToTopic:
		const query = `SELECT q.name, q.kind FROM tailrace_bindings b JOIN tailrace_queues q ON q.name = b.queue WHERE b.topic = $1`
		err = s.each(query, []any{to.Subscription.Topic}, func(rows *sql.Rows) error {
			var queue string
			err := rows.Scan(&queue, &kind)
			add(queue, kind)
			return err
		})
	}
	return targets, err
}

func (s *session) insert(to target, b body) error {
	var id int64
	if err := s.row(`INSERT INTO tailrace_messages (queue, due_at) VALUES ($1, $2) RETURNING id`, to.queue, to.dueAt).into(&id); err != nil {
		return err
	}
	s.filled[to.queue] = true
	var payload any // A nil slice would be stored as an empty one.
	if b.payload != nil {
		payload = b.payload
	}
	return s.exec(`INSERT INTO tailrace_bodies (id, envelope, payload) VALUES ($1, $2, $3)`, id, string(b.envelope), payload)
}

const (
	selectRows = `SELECT m.id, m.deliveries, b.envelope, b.payload, b.payload IS NULL
		FROM tailrace_messages m JOIN tailrace_bodies b ON b.id = m.id `
	selectDue    = selectRows + `WHERE m.queue = $1 AND m.due_at <= $2 AND m.owner = 0 ORDER BY m.due_at, m.id LIMIT $3`
	selectParked = selectRows + `WHERE m.queue = $1 AND m.due_at = 0 AND m.id > $2 AND m.id <= $3 AND (m.owner = 0 OR $4)
		ORDER BY m.id LIMIT $5`
	// maxPageBytes ends a page of large messages early.
	maxPageBytes = 16 << 20
)

func (s *session) page(query string, args ...any) (page []row, err error) {
	size := 0
	err = s.each(query, args, func(rows *sql.Rows) error {
		var r row
		var null bool
		if err := rows.Scan(&r.id, &r.deliveries, &r.envelope, &r.payload, &null); err != nil {
			return err
		}
		if r.payload == nil && !null {
			r.payload = []byte{}
		}
		page = append(page, r)
		if size += len(r.payload) + len(r.envelope); size > maxPageBytes {
			return errEnough
		}
		return nil
	})
	return page, err
}

// onIDs runs a statement whose %s stands for the ids, and whose $2 is the owner.
func (s *session) onIDs(statement string, ids []int64, owner int64) error {
	if len(ids) == 0 {
		return nil
	}
	list, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	return s.exec(fmt.Sprintf(statement, s.dialect.IDs), string(list), owner)
}

func (s *session) lend(page []row, owner int64) error {
	ids := make([]int64, len(page))
	for i := range page {
		ids[i] = page[i].id
	}
	return s.onIDs(`UPDATE tailrace_messages SET owner = $2, deliveries = deliveries + 1 WHERE id IN (%s)`, ids, owner)
}

func (s *session) remove(ids []int64, owner int64) error {
	return s.onIDs(`DELETE FROM tailrace_messages WHERE id IN (%s) AND owner = $2`, ids, owner)
}

func (s *session) giveBack(ids []int64, owner int64) error {
	return s.onIDs(`UPDATE tailrace_messages SET owner = 0 WHERE id IN (%s) AND owner = $2`, ids, owner)
}

// untilDue returns how long it is until the queue has a message to claim.
func (s *session) untilDue(queue string) (wait time.Duration, found bool, err error) {
	var dueAt sql.NullInt64
	const query = `SELECT due_at FROM tailrace_messages WHERE queue = $1 AND owner = 0 ORDER BY due_at LIMIT 1`
	if err := s.row(query, queue).into(&dueAt); err != nil || !dueAt.Valid {
		return 0, false, err
	}
	err = s.readClock()
	return time.Duration(dueAt.Int64-s.now) * time.Millisecond, true, err
}

func (s *session) stats(sub driver.Subscription) (stats driver.Stats, err error) {
	if err := s.readClock(); err != nil {
		return stats, err
	}
	err = s.row(`SELECT
		(SELECT count(*) FROM tailrace_messages WHERE queue = $1 AND due_at <= $2 AND owner = 0),
		(SELECT count(*) FROM tailrace_messages WHERE queue = $1 AND due_at > $2),
		(SELECT count(*) FROM tailrace_messages WHERE queue = $3)`,
		sub.Queue, s.now, sub.DeadLetterQueue).into(&stats.Ready, &stats.Waiting, &stats.Parked)
	return stats, err
}

func (s *session) newLease() (owner int64, err error) {
	err = s.row(`INSERT INTO tailrace_leases (expires_at) VALUES ($1) RETURNING id`, s.now+leaseTime.Milliseconds()).into(&owner)
	return owner, err
}

func (s *session) renewLease(owner int64) (held bool, err error) {
	const query = `UPDATE tailrace_leases SET expires_at = $2 WHERE id = $1 RETURNING true`
	err = s.row(query, owner, s.now+leaseTime.Milliseconds()).into(&held)
	return held, err
}

func (s *session) endLease(owner int64) error {
	if err := s.exec(`DELETE FROM tailrace_leases WHERE id = $1`, owner); err != nil {
		return err
	}
	return s.exec(`UPDATE tailrace_messages SET owner = 0 WHERE owner <> 0 AND owner = $1`, owner)
}

// reclaim takes back what dead consumers held.
func (s *session) reclaim() error {
	if err := s.exec(`DELETE FROM tailrace_leases WHERE expires_at < $1`, s.now); err != nil {
		return err
	}
	return s.exec(`UPDATE tailrace_messages SET owner = 0 WHERE owner <> 0 AND owner NOT IN (SELECT id FROM tailrace_leases)`)
}
