package postgres_test

import (
	"context"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/brokers/postgres"
)

func ExampleInTx() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost/shop")
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	broker, err := postgres.New(ctx, pool)
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()

	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders (id) VALUES ($1)`, "order-1"); err != nil {
			return err
		}
		return postgres.InTx(broker, tx).Publish("orders", message.NewMessageWithContext(ctx, "order-1", []byte(`{}`)))
	})
	if err != nil {
		log.Panic(err)
	}
}
