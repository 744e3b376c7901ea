package kafka_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"

	"github.com/tailrace-go/tailrace/brokers/kafka"
)

func ExampleOpen() {
	broker, err := kafka.Open(context.Background(), kafka.Config{
		Seeds:       []string{"kafka-1.example.com:9093", "kafka-2.example.com:9093"},
		TLS:         &tls.Config{MinVersion: tls.VersionTLS13},
		Partitioner: kafka.PartitionerSarama, // as watermill-kafka's publishers hash keys
	})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

// A URL gives a Config, to which a program can add before Open.
func ExampleParseURL() {
	config, err := kafka.ParseURL("kafka://app:secret@kafka-1.example.com,kafka-2.example.com:9093?tls=true&partitioner=sarama")
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(config.Seeds, config.SASL.Name(), config.Partitioner)
	// Output: [kafka-1.example.com:9092 kafka-2.example.com:9093] PLAIN sarama
}
