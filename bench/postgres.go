package main

import (
	"context"
	"crypto/rand"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/postgres"
)

const postgresTopic = "bench"

// inSchema gives an entrant a fresh schema. All commit durably, as the server does by default.
func inSchema[T any](work func(*pgxpool.Pool) T) T {
	ctx, schema := context.Background(), "bench_"+strings.ToLower(rand.Text()[:8])
	config := get(pgxpool.ParseConfig(*postgresURL))
	config.MaxConns, config.ConnConfig.RuntimeParams["search_path"] = int32(2**workers+8), schema //nolint:gosec // It is small.
	pool := get(pgxpool.NewWithConfig(ctx, config))
	defer pool.Close()
	get(pool.Exec(ctx, `CREATE SCHEMA `+schema))
	defer func() { get(pool.Exec(ctx, `DROP SCHEMA `+schema+` CASCADE`)) }()
	return work(pool)
}

func onPostgres(m measure) float64 {
	return inSchema(func(pool *pgxpool.Pool) float64 {
		broker := get(postgres.New(context.Background(), pool))
		defer broker.Close()
		must(broker.Declare(context.Background(), brokers.Subscription{Topic: postgresTopic}))
		return m(broker, postgresTopic)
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

func postgresPeer(name string, drain func(workload, *pgxpool.Pool) float64, prepare func(*pgxpool.Pool) (publish func(n int))) rival {
	return rival{
		name:   name,
		drains: func(w workload) float64 { return inSchema(func(pool *pgxpool.Pool) float64 { return drain(w, pool) }) },
		publishes: func(p publishLoad) float64 {
			return inSchema(func(pool *pgxpool.Pool) float64 {
				publish := prepare(pool)
				warmUp(pool, p.callers)
				return p.rate(publish)
			})
		},
	}
}

func postgresContests() []contest {
	bare := postgresPeer("bare",
		func(w workload, pool *pgxpool.Pool) float64 { return newTrial(w).runBarePostgres(pool) },
		func(pool *pgxpool.Pool) func(int) { return newBareQueue(pool).fill })
	bare.letters = func() letterRates {
		return inSchema(func(pool *pgxpool.Pool) letterRates {
			q, n := newBareQueue(pool), scaled(letters)
			q.fill(n)
			warmUp(pool, 1)
			return timeLetters(n, q.scan, q.copy)
		})
	}
	return usualContests(15_000, venue(onPostgres).tailrace(), bare,
		postgresPeer("watermill-sql", runWatermillSQL, func(pool *pgxpool.Pool) func(int) {
			publisher := newWatermillSQL(pool, 1)
			return func(n int) { fill(publisher, postgresTopic, n) }
		}),
		postgresPeer("River",
			func(w workload, pool *pgxpool.Pool) float64 { return newTrial(w.atMost(5000)).runRiver(pool) },
			func(pool *pgxpool.Pool) func(int) { return newRiverQueue(pool).fill }))
}
