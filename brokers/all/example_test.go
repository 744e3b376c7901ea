package all_test

import (
	"context"
	"fmt"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
)

func Example() {
	_, err := brokers.Open(context.Background(), "sqs://orders")
	fmt.Println(err)
	// Output: unknown broker URL scheme "sqs" (known: amqp, amqps, kafka, memory, nats, postgres, postgresql, redis, rediss, sqlite)
}
