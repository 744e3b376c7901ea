package main

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// bareQueue is pgx by hand, with no features: one table, no headers, no wake-ups, and
// claims that time out. Retrying or parking a message updates its row.
type bareQueue struct{ pool *pgxpool.Pool }

func newBareQueue(pool *pgxpool.Pool) bareQueue {
	get(pool.Exec(context.Background(), `
		CREATE TABLE jobs (id bigserial PRIMARY KEY, due timestamptz NOT NULL DEFAULT now(), name text NOT NULL, payload bytea);
		CREATE INDEX ON jobs (due)`))
	return bareQueue{pool}
}

func (q bareQueue) fill(n int) {
	ctx := context.Background()
	if n == 1 {
		get(q.pool.Exec(ctx, `INSERT INTO jobs (name, payload) VALUES ('0', $1)`, noise(0, *payloadSize)))
		return
	}
	get(q.pool.CopyFrom(ctx, pgx.Identifier{"jobs"}, []string{"name", "payload"}, pgx.CopyFromSlice(n, func(i int) ([]any, error) {
		return []any{strconv.Itoa(i), noise(i, *payloadSize)}, nil
	})))
}

type bareJob struct {
	id      int64
	name    string
	payload []byte
	failed  bool
}

func readBareJob(row pgx.CollectableRow) (job bareJob, err error) {
	err = row.Scan(&job.id, &job.name, &job.payload)
	return job, err
}

// runBarePostgres settles what is finished and fills its window again, in one round trip and one commit.
func (t *trial) runBarePostgres(pool *pgxpool.Pool) float64 {
	newBareQueue(pool).fill(t.messages)
	warmUp(pool, 1)
	claimed, finished := make(chan bareJob, prefetch()), make(chan bareJob, prefetch())
	var running sync.WaitGroup
	defer running.Wait()
	for range *workers {
		running.Go(func() {
			for job := range claimed {
				job.failed = t.handle(job.name) != nil
				finished <- job
			}
		})
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	running.Go(func() {
		defer close(claimed)
		for held := 0; ctx.Err() == nil; {
			var done, failed []int64
			for len(finished) > 0 || held == prefetch() {
				if job := <-finished; job.failed {
					failed = append(failed, job.id)
				} else {
					done = append(done, job.id)
				}
				held--
			}
			jobs := t.bareRound(pool, done, failed, prefetch()-held)
			for _, job := range jobs {
				claimed <- job
			}
			if held += len(jobs); len(jobs) == 0 {
				time.Sleep(time.Millisecond)
			}
		}
	})
	return t.rate()
}

func (t *trial) bareRound(pool *pgxpool.Pool, done, failed []int64, room int) (jobs []bareJob) {
	var batch pgx.Batch
	if len(done) > 0 {
		batch.Queue(`DELETE FROM jobs WHERE id = ANY ($1)`, done)
	}
	if t.poison {
		batch.Queue(`UPDATE jobs SET due = 'infinity' WHERE id = ANY ($1)`, failed)
	} else if len(failed) > 0 {
		batch.Queue(`UPDATE jobs SET due = now() + $2 WHERE id = ANY ($1)`, failed, retryWait)
	}
	batch.Queue(`UPDATE jobs SET due = now() + interval '5 min'
		WHERE id = ANY (ARRAY(SELECT id FROM jobs WHERE due <= now() ORDER BY due LIMIT $1 FOR UPDATE SKIP LOCKED))
		RETURNING id, name, payload`, room).Query(func(rows pgx.Rows) (err error) {
		jobs, err = pgx.CollectRows(rows, readBareJob)
		return err
	})
	must(pool.SendBatch(context.Background(), &batch).Close())
	if t.poison {
		for range failed {
			t.count()
		}
	}
	return jobs
}

// scan receives every row, and reads none.
func (q bareQueue) scan() (seen int) {
	rows := get(q.pool.Query(context.Background(), `SELECT id, name, payload FROM jobs ORDER BY id`))
	for rows.Next() {
		seen++
	}
	must(rows.Err())
	return seen
}

// copy reads rows by the page, stores each again as it is, and removes the original.
func (q bareQueue) copy() (copied int) {
	ctx := context.Background()
	var last int64
	must(q.pool.QueryRow(ctx, `SELECT max(id) FROM jobs`).Scan(&last))
	for after := int64(0); after < last; {
		const page = `SELECT id, name, payload FROM jobs WHERE id > $1 AND id <= $2 ORDER BY id LIMIT 1000`
		jobs := get(pgx.CollectRows(get(q.pool.Query(ctx, page, after, last)), readBareJob))
		get(q.pool.CopyFrom(ctx, pgx.Identifier{"jobs"}, []string{"name", "payload"}, pgx.CopyFromSlice(len(jobs), func(i int) ([]any, error) {
			return []any{jobs[i].name, jobs[i].payload}, nil
		})))
		after, copied = jobs[len(jobs)-1].id, copied+len(jobs)
		get(q.pool.Exec(ctx, `DELETE FROM jobs WHERE id BETWEEN $1 AND $2`, jobs[0].id, after))
	}
	return copied
}
