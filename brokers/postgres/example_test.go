package postgres_test

import (
	"context"
	"fmt"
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

func ExampleOpen() {
	broker, err := postgres.Open(context.Background(), "postgres://app:secret@db.example.com/shop?sslmode=verify-full")
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

// A URL is checked before anything connects, and its password is never repeated.
func Example_mistakeInURL() {
	_, err := postgres.Open(context.Background(), "postgres://app:secret@127.0.0.1/shop?sslmode=sometimes")
	fmt.Println(err)
	// Output: the PostgreSQL URL is not usable: failed to configure TLS (sslmode is invalid)
}
