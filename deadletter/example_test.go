package deadletter_test

import (
	"fmt"
	"log"

	"github.com/tailrace-go/tailrace/deadletter"
)

func ExampleRead() {
	letter := deadletter.Read(deadletter.Envelope{
		ID: "order-1",
		Headers: deadletter.Headers{
			{Name: "tenant", Value: "eu"},
			{Name: "reason_poisoned", Value: "the bank is down"},
			{Name: "topic_poisoned", Value: "orders"},
		},
	}, "poison")
	fmt.Printf("%s: %s on %s, %q\n", letter.Dialect, letter.Reason, letter.Origin.Topic, letter.Error.Message)
	fmt.Println("the producer's headers:", letter.Message.Headers)
	// Output:
	// watermill: rejected on orders, "the bank is down"
	// the producer's headers: [{tenant eu}]
}

func ExampleRead_noEvidence() {
	letter := deadletter.Read(deadletter.Envelope{Payload: []byte("{}")}, "orders.dlq")
	fmt.Printf("%s; from %s, inferred: %t\n", letter.Reason, letter.Origin.Queue, letter.Origin.Inferred)
	// Output: unknown; from orders, inferred: true
}

func ExampleParseReason() {
	reason, err := deadletter.ParseReason("Exhausted")
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s: %s\n", reason, reason.Remedy())
	// Output: exhausted: replay once the dependency is back
}
