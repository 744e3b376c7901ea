package demo

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
)

type order struct {
	Number   string `json:"number"`
	Customer struct {
		ID    int    `json:"id"`
		Email string `json:"email"`
	} `json:"customer"`
	Country string  `json:"country"`
	Cents   int     `json:"cents"`
	Coupon  *coupon `json:"coupon,omitempty"`
	// Live orders sometimes find the gateway busy, so that there are retries to see.
	Live bool `json:"live,omitempty"`
}

type coupon struct {
	Code      string `json:"code"`
	Discounts []int  `json:"discounts"`
}

// firstStranger is the first customer that billing has not heard of.
const firstStranger = 9000

func orderNumber(msg *message.Message) string { return msg.Metadata.Get("order") }

// customers make up orders.
type customers struct {
	*rand.Rand
	orders int
}

func (c *customers) order() (o order) {
	countries := []string{"DE", "FR", "SE", "PL", "US", "CA"}
	c.orders++
	o.Number, o.Country, o.Cents = fmt.Sprint("order-", 48000+c.orders), countries[c.IntN(len(countries))], 499+c.IntN(20000)
	o.Customer.ID = 100 + c.IntN(900)
	o.Customer.Email = fmt.Sprintf("customer%d@example.com", o.Customer.ID)
	return o
}

func (c *customers) traceparent() string {
	return fmt.Sprintf("00-%016x%016x-%016x-01", c.Uint64(), c.Uint64(), c.Uint64())
}

func (c *customers) message(o order) deadletter.Envelope {
	payload, _ := json.Marshal(o) // It has only strings and numbers.
	return deadletter.Envelope{
		ID: fmt.Sprintf("%016x", c.Uint64()), Payload: payload,
		Headers: deadletter.Headers{
			{Name: "order", Value: o.Number}, {Name: "region", Value: []string{"eu", "us"}[c.IntN(2)]}, {Name: "traceparent", Value: c.traceparent()},
		},
		Properties: deadletter.Properties{ContentType: "application/json"},
	}
}
