// Package all links every adapter, so that brokers.Open takes any supported URL.
package all

import (
	_ "github.com/tailrace-go/tailrace/brokers/kafka"    // kafka://
	_ "github.com/tailrace-go/tailrace/brokers/memory"   // memory:
	_ "github.com/tailrace-go/tailrace/brokers/nats"     // nats://
	_ "github.com/tailrace-go/tailrace/brokers/postgres" // postgres:// and postgresql://
	_ "github.com/tailrace-go/tailrace/brokers/rabbitmq" // amqp:// and amqps://
	_ "github.com/tailrace-go/tailrace/brokers/redis"    // redis:// and rediss://
	_ "github.com/tailrace-go/tailrace/brokers/sqlite"   // sqlite:PATH
)
