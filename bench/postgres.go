package main

import (
	"context"
	"crypto/rand"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/postgres"
)

const (
	postgresTopic = "bench"
	// postgresShare divides the backlogs, which a database takes longer to fill.
	postgresShare = 4
)

// onPostgres enters a contestant with a fresh schema. All commit durably, as the server does by default.
func onPostgres(name string, measure func(*pgxpool.Pool) float64) entrant {
	return entrant{name, func() float64 {
		ctx, schema := context.Background(), "bench_"+strings.ToLower(rand.Text()[:8])
		config := get(pgxpool.ParseConfig(*postgresURL))
		config.MaxConns, config.ConnConfig.RuntimeParams["search_path"] = int32(2**workers+8), schema //nolint:gosec // It is small.
		pool := get(pgxpool.NewWithConfig(ctx, config))
		defer pool.Close()
		get(pool.Exec(ctx, `CREATE SCHEMA `+schema))
		defer func() { get(pool.Exec(ctx, `DROP SCHEMA `+schema+` CASCADE`)) }()
		return measure(pool)
	}}
}

func tailraceOnPostgres(measure func(broker *brokers.Broker, topic string) float64) entrant {
	return onPostgres("Tailrace", func(pool *pgxpool.Pool) float64 {
		broker := get(postgres.New(context.Background(), pool))
		defer broker.Close()
		must(broker.Declare(context.Background(), brokers.Subscription{Topic: postgresTopic}))
		return measure(broker, postgresTopic)
	})
}

// warmUp opens a peer's connections before its clock starts, and gives the planner its tables' statistics.
func warmUp(pool *pgxpool.Pool, connections int) {
	ctx := context.Background()
	const analyze = `SELECT 'ANALYZE ' || string_agg(quote_ident(tablename), ', ') FROM pg_tables WHERE schemaname = current_schema()`
	var statement string
	must(pool.QueryRow(ctx, analyze).Scan(&statement))
	get(pool.Exec(ctx, statement))
	for range connections {
		defer get(pool.Acquire(ctx)).Release()
	}
}

func postgresContests() (contests []contest) {
	for _, w := range workloads {
		n := w.messages / postgresShare
		contests = append(contests, contest{"PostgreSQL " + w.name, "messages/s", []entrant{
			tailraceOnPostgres(func(broker *brokers.Broker, topic string) float64 {
				t := newTrial(w, n)
				fill(broker, topic, t.messages)
				return t.runTailrace(broker, topic)
			}),
			onPostgres("bare", func(pool *pgxpool.Pool) float64 { return newTrial(w, n).runBarePostgres(pool) }),
			onPostgres("watermill-sql", func(pool *pgxpool.Pool) float64 { return runWatermillSQL(pool, w, n) }),
			onPostgres("River", func(pool *pgxpool.Pool) float64 { return newTrial(w, n/3).runRiver(pool) }),
		}})
	}
	for _, p := range publishers {
		peer := func(name string, prepare func(*pgxpool.Pool) (publish func(n int))) entrant {
			return onPostgres(name, func(pool *pgxpool.Pool) float64 {
				publish := prepare(pool)
				warmUp(pool, p.callers)
				return p.rate(publish)
			})
		}
		contests = append(contests, contest{"PostgreSQL " + p.name, "messages/s", []entrant{
			tailraceOnPostgres(func(broker *brokers.Broker, topic string) float64 {
				return p.rate(func(n int) { fill(broker, topic, n) })
			}),
			peer("bare", func(pool *pgxpool.Pool) func(int) { return newBareQueue(pool).fill }),
			peer("watermill-sql", func(pool *pgxpool.Pool) func(int) {
				publisher := newWatermillSQL(pool, 1)
				return func(n int) { fill(publisher, postgresTopic, n) }
			}),
			peer("River", func(pool *pgxpool.Pool) func(int) { return newRiverQueue(pool).fill }),
		}})
	}
	bare := func(work func(bareQueue) int) entrant {
		return onPostgres("bare", func(pool *pgxpool.Pool) float64 {
			q, n := newBareQueue(pool), scaled(letters)
			q.fill(n)
			warmUp(pool, 1)
			return perSecond(n, func() int { return work(q) })
		})
	}
	return append(contests,
		contest{"PostgreSQL list", "letters/s", []entrant{tailraceOnPostgres(listRate), bare(bareQueue.scan)}},
		contest{"PostgreSQL replay", "letters/s", []entrant{tailraceOnPostgres(replayRate), bare(bareQueue.copy)}})
}
