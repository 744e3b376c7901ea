package rabbitmq_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
)

func ExampleOpen() {
	broker, err := rabbitmq.Open(context.Background(), rabbitmq.Config{
		URL: "amqps://app:secret@rabbit.example.com/shop",
		TLS: &tls.Config{MinVersion: tls.VersionTLS13},
	})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

func ExampleOpenWatermill() {
	config := wamqp.NewDurableTopicConfig("amqp://app:secret@rabbit.example.com/shop", "events", "billing")
	broker, err := rabbitmq.OpenWatermill(context.Background(), config)
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

// watermill-amqp's own marshaler refuses both of these headers.
func ExampleMarshaler() {
	msg, err := rabbitmq.Marshaler{}.Unmarshal(amqp.Delivery{
		Headers: amqp.Table{"version": int32(2), "x-death": []any{amqp.Table{"reason": "expired"}}},
	})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(msg.Metadata)
	// Output: map[version:2]
}
