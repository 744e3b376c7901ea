// Package middleware decides what a handler's failure means: it classifies the
// error, retries what can heal, and parks what cannot.
//
// Handlers use its marks, such as [Permanent], under any router. The middleware
// itself is for stock Watermill routers, where [Stack] puts it in the right
// order; package router does that for its own routes.
package middleware

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Config configures Stack. Only Publisher is required.
type Config struct {
	// Publisher parks messages that came from a stock subscriber. One from a
	// Tailrace broker goes to its own subscription's parking queue.
	Publisher message.Publisher
	// DeadLetterTopic is where Publisher parks them. The default is <queue>.dlq.
	DeadLetterTopic string
	// Queue names the queue that a stock subscriber reads for a topic, which is where
	// replays go. Without it the topic's name is a guess, and a replay needs a target.
	Queue func(topic string) string
	// Outputs, if set, publishes handlers' outputs inside the retry boundary.
	// Set it to the handlers' publisher if they have outputs.
	Outputs message.Publisher

	Retry RetryPolicy
	// Rules classify errors, after marks and before the built-in rules.
	Rules []Rule
	// Timeout bounds each attempt. The default is 5 min.
	Timeout time.Duration
	// BusinessID names a message in the service's own terms, such as an order
	// number, for spans, log lines and its letter. It must not modify the message.
	BusinessID func(*message.Message) string

	OnRetry Hook
	OnPark  Hook
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Stack returns [Poison], [Retry], [Outputs], [Timeout] and [Recover] as one
// middleware, outermost first. Add it to the router before any other.
func Stack(config Config) (message.HandlerMiddleware, error) {
	if config.Timeout < 0 {
		return nil, fmt.Errorf("Timeout is %v; it must not be negative", config.Timeout)
	}
	poison, err := Poison(PoisonConfig{
		Publisher: config.Publisher, DeadLetterTopic: config.DeadLetterTopic, Queue: config.Queue, OnPark: config.OnPark, Logger: config.Logger,
	})
	if err != nil {
		return nil, err
	}
	retry, err := Retry(RetryConfig{
		Policy: config.Retry, Rules: config.Rules, Queue: config.Queue, BusinessID: config.BusinessID,
		OnRetry: config.OnRetry, Logger: config.Logger,
	})
	if err != nil {
		return nil, err
	}
	return func(h message.HandlerFunc) message.HandlerFunc {
		h = timeAttempt(cmp.Or(config.Timeout, 5*time.Minute), h)
		if config.Outputs != nil {
			h = Outputs(config.Outputs)(h)
		}
		return poison(retry(h))
	}, nil
}
