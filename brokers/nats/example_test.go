package nats_test

import (
	"context"
	"fmt"
	"log"

	natsgo "github.com/nats-io/nats.go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/nats"
)

func ExampleNew() {
	conn, err := natsgo.Connect("nats://nats.example.com", natsgo.MaxReconnects(-1))
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	broker, err := nats.New(context.Background(), conn, nats.Config{Replicas: 3})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

// A URL is checked before anything connects, and its password is never repeated.
func Example_mistakeInURL() {
	_, err := brokers.Open(context.Background(), "nats://app:secret@127.0.0.1?start=yesterday")
	fmt.Println(err)
	// Output: the NATS URL's option "start": it must be earliest or end
}
