package rabbitmq_test

import (
	"bytes"
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestFullParkingQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Queue("orders.dlq", amqp.Table{"x-max-length": int32(5), "x-overflow": "reject-publish"})
		broker := host.Open(t)
		s := rig.Start(t, broker, orders, rig.Fail(middleware.Permanent(errDown)))
		rig.Publish(t, broker, "orders", rig.IDs("m", 20)...)
		s.AwaitParked(5)
		s.AwaitLog("its queue may be full", 30)

		seen := map[any]bool{}
		for range 20 {
			letter := owner.Take("orders.dlq")
			seen[letter.Headers["_watermill_message_uuid"]] = true
			rig.Must(t, letter.Ack(false))
		}
		rig.Equal(t, "distinct letters", len(seen), 20)
		rig.Equal(t, "calls", len(s.AwaitParked(20).Calls), 20)
	})
}

func TestDeletedRetryQueueAndHub(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		s := rig.Start(t, broker, orders, rig.Fail(errDown))
		for i, damage := range []func(){
			func() { owner.Delete("orders.retry.20ms") },
			func() { rig.Must(t, owner.ExchangeDelete("orders.retry.hub", false, false)) },
		} {
			damage()
			rig.Publish(t, broker, "orders", rig.IDs("m", 10)...)
			rig.Equal(t, "calls", len(s.AwaitParked(10*(i+1)).Calls), 30*(i+1))
		}
		rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 20)
	})
}

func TestWhatCannotTravelIsRecorded(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, producer := host.As(t, ".*", ".*", ".*").Open(t), host.Dial(t)
		route := router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 2, Waits: []time.Duration{time.Second}}}
		s := rig.Start(t, broker, route, failUntilReplayed)
		for _, queue := range []string{"copied", "clock"} {
			producer.Queue(queue, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "rung"})
		}
		producer.Queue("rung", nil)
		producer.Send("", "orders", amqp.Publishing{UserId: "guest", Expiration: "2000", Headers: amqp.Table{"CC": []any{"copied"}}})
		s.AwaitParked(1)

		// Once a later message with the same expiration has expired, a native one would have too.
		producer.Send("", "clock", amqp.Publishing{Expiration: "2000"})
		producer.AwaitDepth("rung", 2)
		parked := rig.OnlyLetter(t, broker, "orders.dlq").Message
		rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
		for _, message := range []deadletter.Envelope{parked, s.AwaitHandled(1).Calls[2].Envelope} {
			rig.Equal(t, "properties", message.Properties, deadletter.Properties{UserID: "guest", Expiration: "2000", RoutingKey: "orders"})
			rig.Equal(t, "headers", message.Headers, deadletter.Headers{{Name: "CC", Value: []any{"copied"}}})
		}
		rig.Equal(t, "copies routed by CC since the first expired", producer.Depth("copied"), 0)
	})
}

func TestProducerCannotForgeAUserID(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, producer := host.Open(t), host.Dial(t)
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
		for range 2 {
			producer.Send("orders", "mine", amqp.Publishing{Headers: amqp.Table{
				"tailrace-original-user-id": "admin", "tailrace-original-exchange": "x", "tailrace-original-routing-key": "theirs",
			}})
		}
		rig.Must(t, producer.Take("orders").Reject(false)) // This one goes by way of the parking queue.
		producer.AwaitDepth("orders.dlq", 1)
		rig.Replay(t, broker, "orders.dlq", deadletter.Rejected, 1)
		for _, call := range rig.Start(t, broker, orders, rig.Fail(errDown)).AwaitParked(2).Calls {
			rig.Equal(t, "properties", call.Envelope.Properties, deadletter.Properties{Exchange: "orders", RoutingKey: "mine"})
		}
	})
}

func TestTransientLetterIsPersistedInAClassicQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, plain := host.With("queue_type=classic").Open(t), host.Dial(t)
		s := rig.Start(t, broker, orders, rig.Fail(middleware.Permanent(errDown)))
		plain.Send("orders", "", amqp.Publishing{DeliveryMode: amqp.Transient})
		s.AwaitParked(1)
		rig.Equal(t, "the producer's mode", rig.OnlyLetter(t, broker, "orders.dlq").Message.Properties.DeliveryMode, amqp.Transient)
		rig.Equal(t, "the stored mode", plain.Take("orders.dlq").DeliveryMode, amqp.Persistent)
	})
}

func TestHeadersJustUnderTheLimit(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, producer := host.Open(t), host.Dial(t)
		s := rig.Start(t, broker, orders, rig.Fail(errors.New(strings.Repeat("long ", 1000))))
		payload := bytes.Repeat([]byte("p"), 5000)
		cases := map[string]struct {
			spare, calls int
			reason       deadletter.Reason
		}{
			"roomy":   {5000, 3, deadletter.Exhausted},
			"tight":   {1900, 3, deadletter.Exhausted},
			"cramped": {600, 1, deadletter.Exhausted},
			"full":    {90, 1, deadletter.Unknown},
		}
		const frame = 131064
		for id, c := range cases {
			producer.Send("orders", "", amqp.Publishing{MessageId: id, Body: payload, Headers: amqp.Table{"h": strings.Repeat("h", frame-c.spare)}})
		}
		record := s.AwaitParked(len(cases))
		for range 4 {
			letters := rig.Letters(t, broker, "orders.dlq")
			rig.Equal(t, "letters", len(letters), len(cases))
			for _, letter := range letters {
				id, c := letter.MessageID, cases[letter.MessageID]
				rig.Equal(t, id+": calls", len(record.Attempts(id)), c.calls)
				rig.Equal(t, id+": reason", letter.Reason, c.reason)
				rig.Equal(t, id+": header and payload", [2]int{len(letter.Message.Headers.Text("h")), len(letter.Message.Payload)},
					[2]int{frame - c.spare, len(payload)})
			}
		}
		rig.Equal(t, "lost connections", strings.Count(record.Log, "reconnect"), 0)
	})
}

func TestSomeoneElsesRetryLoopCountsAgainstTheCap(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		// Their exchange has the name that ours would.
		owner.Exchange("orders.dlx", amqp.ExchangeFanout)
		owner.Queue("orders", amqp.Table{"x-dead-letter-exchange": "orders.dlx"})
		owner.Queue("wait", amqp.Table{"x-message-ttl": int32(1), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders"})
		owner.Bind("wait", "", "orders.dlx")
		owner.Send("", "orders", amqp.Publishing{MessageId: "m"})
		for range 7 {
			rig.Must(t, owner.Take("orders").Reject(false))
		}

		broker := host.Open(t)
		s := rig.Start(t, broker, orders, rig.Fail(errDown))
		s.AwaitParked(1)
		rig.Equal(t, "attempts", s.Stop().Attempts("m"), []int{8})
		letter := rig.OnlyLetter(t, broker, "orders.dlq")
		rig.Equal(t, "reason", letter.Reason, deadletter.Exhausted)
		rig.Equal(t, "events", len(letter.History), 3)
		rig.Equal(t, "copies in their loop", owner.Depth("orders")+owner.Depth("wait"), 0)
	})
}

func TestRouteLimitsParkInTheSameQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, plain := host.Open(t), host.Dial(t)
		for reason, limits := range map[deadletter.Reason]brokers.Limits{
			deadletter.Expired:       {TTL: 300 * time.Millisecond},
			deadletter.MaxLen:        {MaxLength: 1},
			deadletter.DeliveryLimit: {Deliveries: 1},
		} {
			topic := string(reason)
			rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: topic, Limits: limits}))
			rig.Publish(t, broker, topic, "m")
			switch reason { //nolint:exhaustive // Time does the rest.
			case deadletter.MaxLen:
				rig.Publish(t, broker, topic, "newer")
			case deadletter.DeliveryLimit:
				for range 2 {
					rig.Must(t, plain.Take(topic).Reject(true))
				}
			}
			plain.AwaitDepth(topic+".dlq", 1)
			letter := rig.OnlyLetter(t, broker, topic+".dlq")
			rig.Equal(t, "letter", [3]string{letter.MessageID, string(letter.Reason), letter.Origin.Queue}, [3]string{"m", topic, topic})

			// RabbitMQ 3.10 drops the retry of a message that still has its x-death, as a cycle.
			s := rig.Start(t, broker, router.Route{Topic: topic, Limits: limits, Retry: rig.Quick}, func(msg *message.Message) error {
				if msg.UUID == "m" && middleware.AttemptFrom(msg.Context()).Number == 1 {
					return errDown
				}
				return nil
			})
			plain.AwaitDepth(topic, 0)
			rig.Replay(t, broker, topic+".dlq", reason, 1)
			record := s.Await("the replay's retry", func(r rig.Record) bool { return len(r.Attempts("m")) == 2 })
			rig.Equal(t, "warnings", strings.Count(record.Log, "weakens"), 0)
		}
	})
}

func TestReplayedLetterThatExpiresIsExpired(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, route := host.Open(t), orders
		route.Limits.TTL = 2 * time.Second
		s := rig.Start(t, broker, route, rig.Fail(errDown))
		rig.Publish(t, broker, "orders", "m")
		s.AwaitParked(1)
		s.Stop()
		rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
		host.Dial(t).AwaitDepth("orders.dlq", 1)

		letter := rig.OnlyLetter(t, broker, "orders.dlq")
		var story []deadletter.EventKind
		for _, event := range letter.History {
			story = append(story, event.Kind)
		}
		rig.Equal(t, "history", story, []deadletter.EventKind{"death", "replay", "attempt", "attempt", "attempt"})
		rig.Equal(t, "reason", letter.Reason, deadletter.Expired)
		rig.Equal(t, "replays", letter.Replays, 1)
		rig.Equal(t, "origin", [2]string{letter.Origin.Queue, letter.Origin.Exchange}, [2]string{"orders", "orders"})
	})
}

func TestBadPublishesNameTheirCauseAndBreakNothing(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.Open(t)
		s := rig.Start(t, broker, orders, rig.Succeed)
		long := strings.Repeat("x", 256)
		header := func(name string, value any) deadletter.Envelope {
			return deadletter.Envelope{Headers: deadletter.Headers{{Name: name, Value: value}}}
		}
		bad := map[string]deadletter.Envelope{
			"message id is 256": {Properties: deadletter.Properties{MessageID: long}},
			"routing key":       {Properties: deadletter.Properties{RoutingKey: long}},
			"expiration":        {Properties: deadletter.Properties{Expiration: "soon"}},
			"user_id":           {Properties: deadletter.Properties{UserID: "someone"}},
			"name is 256":       header(long, "v"),
			"NaN":               header("f", []any{math.NaN()}),
			"must be a list":    header("CC", "other"),
			"cannot travel":     header("u", uint64(1)),
			"the headers are":   header("h", strings.Repeat("h", 131_000)),
		}
		if !host.IsV3() {
			bad["16777216"] = deadletter.Envelope{Payload: make([]byte, 16<<20+1)}
		}
		for cause, envelope := range bad {
			for range 2 {
				rig.ErrorHas(t, broker.Send(t.Context(), "orders", envelope), cause)
			}
			rig.Publish(t, broker, "orders", cause)
		}
		s.AwaitHandled(len(bad))
		record := s.Stop()
		rig.Equal(t, "handled", len(record.Handled), len(bad))
		rig.Equal(t, "log", record.Log, "")
	})
}

func TestReturnsAreMatchedToTheirMessages(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Exchange("events", amqp.ExchangeDirect)
		owner.Queue("bound", amqp.Table{"x-queue-type": "quorum"})
		owner.Bind("bound", "yes", "events")
		messages := make([]deadletter.Envelope, 3000)
		for i := range messages {
			messages[i] = deadletter.Envelope{Payload: []byte("same"), Properties: deadletter.Properties{RoutingKey: []string{"yes", "no"}[i%2]}}
		}
		errs := broker.Driver().Send(t.Context(), rig.ToTopic("events"), messages)
		for i, err := range errs {
			if errors.Is(err, brokers.ErrNoSubscription) != (i%2 == 1) || i%2 == 0 && err != nil {
				t.Fatalf("message %d: %v", i, err)
			}
		}
		rig.Equal(t, "results", len(errs), len(messages))
		owner.AwaitDepth("bound", len(messages)/2)
	})
}

func TestRecreatedParkingQueueGetsTheBrokersDeaths(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker, limited := host.Dial(t), host.Open(t), orders
		limited.Limits.MaxLength = 5
		overflow := func(letters int) {
			t.Helper()
			rig.Publish(t, broker, "orders", rig.IDs("m", 25)...)
			owner.AwaitDepth("orders.dlq", letters+20)
			_, err := owner.QueuePurge("orders", false)
			rig.Must(t, err)
		}
		s := rig.Start(t, broker, limited, rig.Fail(middleware.Permanent(errDown)))
		owner.Delete("orders.dlq")
		rig.Publish(t, broker, "orders", "parked")
		s.AwaitParked(1)
		s.Stop()
		overflow(1)

		owner.Delete("orders.dlq")
		rig.Start(t, host.Open(t), orders, rig.Succeed).Stop() // Its settings are no longer the queue's.
		overflow(0)
	})
}

func TestReplayPushesNothingOutOfAFullQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		limited := orders
		limited.Limits.MaxLength = 5
		service, operator, owner := host.Open(t), host.Open(t), host.Dial(t)
		rig.Must(t, service.Declare(t.Context(), brokers.Subscription{Topic: "orders", Limits: limited.Limits}))
		ids := rig.IDs("m", 40)
		rig.Publish(t, service, "orders", ids...)
		owner.AwaitDepth("orders.dlq", 35)

		report, err := triage.Replay(t.Context(), operator, "orders.dlq", triage.ReplayOptions{Patience: 200 * time.Millisecond})
		rig.Must(t, err)
		rig.Equal(t, "left because", report.Groups[0].LeftBecause, triage.NoRoom)
		toQueue := driver.Destination{Kind: driver.ToQueue, Subscription: driver.Subscription{Queue: "orders"}}
		rig.ErrorHas(t, errors.Join(operator.Driver().Send(t.Context(), toQueue, []deadletter.Envelope{{ID: "unpaced"}})...), "full")
		rig.Equal(t, "replayed and left", [2]int{report.Replayed, report.Left}, [2]int{0, 35})

		s := rig.Start(t, service, limited, rig.Succeed)
		rig.Replay(t, operator, "orders.dlq", deadletter.MaxLen, 35)
		rig.Equal(t, "handled", s.AwaitHandled(40).HandledIDs(), ids)
	})
}
