package postgres

import "github.com/tailrace-go/tailrace/internal/sqlqueue"

const (
	// statementBytes bounds the memory that client and server need for a large batch.
	statementBytes = 1 << 20

	dueAt  = `CASE WHEN kind = 'parking' AND delay = 0 THEN 0 ELSE {now} + delay END`
	notify = `pg_notify('` + channel + `', name)`
)

func insert(targets, name string, bodies []sqlqueue.Body, stored func(sqlqueue.Row) error) (statements []sqlqueue.Statement) {
	for len(bodies) > 0 {
		count, size := 0, 0
		for ; count < len(bodies) && (count == 0 || size+bodies[count].Size() <= statementBytes); count++ {
			size += bodies[count].Size()
		}
		var statement sqlqueue.Statement
		if count == 1 {
			statement = insertOne(targets, name, bodies[0])
		} else {
			statement = insertMany(targets, name, bodies[:count], size)
		}
		statement.Read = stored
		statements, bodies = append(statements, statement), bodies[count:]
	}
	return statements
}

// insertOne has a plan that is quicker to start.
func insertOne(targets, name string, body sqlqueue.Body) sqlqueue.Statement {
	return sqlqueue.Statement{
		SQL: `WITH messages AS (
				INSERT INTO tailrace_messages (queue, due_at, size)
				SELECT name, ` + dueAt + `, $3::integer FROM (` + targets + `) targets, (SELECT $2::bigint AS delay) sent RETURNING id, queue AS name),
			bodies AS (INSERT INTO tailrace_bodies (id, envelope, payload) SELECT id, $4::bytea, $5::bytea FROM messages)
			SELECT name FROM messages WHERE ` + notify + ` IS NOT NULL`,
		Args: []any{name, body.Delay, body.Size(), body.Envelope, body.Payload},
	}
}

// insertMany sends the bodies end to end. In arrays, client and server would each copy them several times.
func insertMany(targets, name string, bodies []sqlqueue.Body, size int) sqlqueue.Statement {
	joined := make([]byte, 0, size)
	var delays, starts, envelopes, payloads []int64
	for _, b := range bodies {
		payload := int64(len(b.Payload))
		if b.Payload == nil {
			payload = -1
		}
		delays, starts = append(delays, b.Delay), append(starts, int64(len(joined)+1))
		envelopes, payloads = append(envelopes, int64(len(b.Envelope))), append(payloads, payload)
		joined = append(append(joined, b.Envelope...), b.Payload...)
	}
	return sqlqueue.Statement{
		SQL: `WITH targets AS (` + targets + `),
			copies AS (
				SELECT nextval('tailrace_messages_id_seq') AS id, * FROM targets, (
					SELECT unnest($2::bigint[]) AS delay, unnest($3::integer[]) AS start,
						unnest($4::integer[]) AS envelope, unnest($5::integer[]) AS payload) sent),
			messages AS (
				INSERT INTO tailrace_messages (id, queue, due_at, size) SELECT id, name, ` + dueAt + `, envelope + greatest(payload, 0) FROM copies),
			bodies AS (
				INSERT INTO tailrace_bodies (id, envelope, payload)
				SELECT id, substr($6::bytea, start, envelope), CASE WHEN payload >= 0 THEN substr($6::bytea, start + envelope, payload) END FROM copies)
			SELECT name FROM targets, ` + notify,
		Args: []any{name, delays, starts, envelopes, payloads, joined},
	}
}
