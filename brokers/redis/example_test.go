package redis_test

import (
	"context"
	"fmt"
	"log"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/redis"
)

func ExampleNew() {
	client := goredis.NewClient(&goredis.Options{Addr: "redis.example.com:6379"})
	defer client.Close()
	broker, err := redis.New(context.Background(), client, redis.Config{Prefix: "shop:"})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()
}

// A URL is checked before anything connects, and its password is never repeated.
func Example_mistakeInURL() {
	_, err := brokers.Open(context.Background(), "redis://app:secret@127.0.0.1?keep=-1s")
	fmt.Println(err)
	// Output: the Redis URL's option "keep" must be a positive duration, such as 1h
}
