package redis_test

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

func (e *env) stockPublisher() message.Publisher {
	publisher, err := redisstream.NewPublisher(redisstream.PublisherConfig{Client: e.Client}, watermill.NopLogger{})
	rig.Must(e.t, err)
	return publisher
}

func (e *env) stockSubscriber(group string) message.Subscriber {
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{
		Client: e.Dial(), ConsumerGroup: group, DisableIndefiniteInitialBlock: true,
	}, watermill.NopLogger{})
	rig.Must(e.t, err)
	e.t.Cleanup(func() { rig.Must(e.t, subscriber.Close()) })
	return subscriber
}

var sample = deadletter.Envelope{
	ID: "m", Key: []byte("k"),
	Headers: deadletter.Headers{
		{Name: "tenant", Value: "a"}, {Name: "count", Value: int32(7)}, {Name: "null", Value: nil}, {Name: "tenant", Value: "b"},
	},
	Properties: deadletter.Properties{ContentType: "text/plain"},
}

func TestWatermillReadsWhatTailraceWrites(t *testing.T) {
	e := newEnv(t)
	e.publish("simple")
	rig.Must(t, e.broker.Send(t.Context(), "orders", sample, deadletter.Envelope{}))
	messages, err := e.stockSubscriber("theirs").Subscribe(t.Context(), e.Key("orders"))
	rig.Must(t, err)
	for _, want := range []*message.Message{
		{UUID: "simple", Payload: []byte("simple")},
		{UUID: "m", Metadata: message.Metadata{"tenant": "b", "count": "7", "null": "", "tailrace-key": "k"}},
		{},
	} {
		got := rig.Receive(t, "a message", messages)
		if got.Ack(); !got.Equals(want) {
			t.Errorf("got %q %v %q, want %q", got.UUID, got.Metadata, got.Payload, want.UUID)
		}
	}
}

func TestTailraceReadsOtherProducers(t *testing.T) {
	e := newEnv(t)
	topic := e.Key("orders")
	e.do("XADD", topic, "1-1", "sku", "a", "qty", 2, "sku", "b")
	e.do("XADD", topic, "1-2", "payload", "{}", "metadata", `{"json":true}`, "payload", "again")
	e.do("XADD", topic, "1-3", "_watermill_message_uuid", "damaged", "metadata", "\xdf\xff\xff\xff\xff", "tailrace-types", "[{")
	e.do("XADD", topic, "1-4", "_watermill_message_uuid", "numbers", "metadata", "\x81\xa1a\x01")
	msg := message.NewMessage("stock", []byte("x"))
	msg.Metadata.Set("tenant", "a")
	brokers.SetKey(msg, "k")
	rig.Must(t, e.stockPublisher().Publish(topic, msg))

	type headers = deadletter.Headers
	want := map[string]deadletter.Envelope{
		"1-1": {
			Headers:    headers{{Name: "sku", Value: "a"}, {Name: "qty", Value: "2"}, {Name: "sku", Value: "b"}},
			Properties: deadletter.Properties{MessageID: "1-1"},
		},
		"1-2": {
			Payload: []byte("{}"), Headers: headers{{Name: "metadata", Value: `{"json":true}`}, {Name: "payload", Value: "again"}},
			Properties: deadletter.Properties{MessageID: "1-2"},
		},
		"damaged": {ID: "damaged", Headers: headers{{Name: "metadata", Value: "\xdf\xff\xff\xff\xff"}}},
		"numbers": {ID: "numbers", Headers: headers{{Name: "metadata", Value: "\x81\xa1a\x01"}}},
		"stock":   {ID: "stock", Key: []byte("k"), Payload: []byte("x"), Headers: headers{{Name: "tenant", Value: "a"}}},
	}
	for _, call := range rig.Start(t, e.broker, orders, rig.Fail(errDown)).AwaitParked(len(want)).Calls {
		rig.Equal(t, "delivered", call.Envelope, want[call.ID])
	}
	for _, letter := range rig.Letters(t, e.broker, "orders.dlq") {
		rig.Equal(t, "parked", letter.Message, want[letter.MessageID])
	}
}

func TestARouteTakesOverAGroup(t *testing.T) {
	e := newEnv(t)
	topic := e.Key("payments")
	e.do("XGROUP", "CREATE", topic, "billing", 0, "MKSTREAM")
	rig.Publish(t, e.stockPublisher(), topic, "done", "abandoned", "running", "new")
	read := e.Client.XReadGroup(t.Context(), &goredis.XReadGroupArgs{Group: "billing", Consumer: "old", Streams: []string{topic, ">"}, Count: 3}).Val()
	e.do("XACK", topic, "billing", read[0].Messages[0].ID)
	e.do("XCLAIM", topic, "billing", "old", 0, read[0].Messages[1].ID, "IDLE", 26_000)

	s := rig.Start(t, e.broker, router.Route{Topic: "payments", Group: "billing"}, rig.Succeed)
	s.AwaitHandled(2)
	rig.Equal(t, "handled", s.Stop().HandledIDs(), []string{"abandoned", "new"})
	e.awaitLength("payments", 2) // The other consumer still has the first of them.
}

func TestWatermillsPoisonTopicIsRead(t *testing.T) {
	e := newEnv(t)
	poison, err := stock.PoisonQueue(e.stockPublisher(), e.Key("orders_poison"))
	rig.Must(t, err)
	stop := rig.RunStock(t, poison, e.stockSubscriber("theirs"), e.Key("orders"), rig.Fail(errDown))
	e.publish("m")
	e.awaitLength("orders_poison", 1)
	stop()
	letter := rig.OnlyLetter(t, e.broker, "orders_poison")
	rig.Equal(t, "letter", [2]string{letter.MessageID, letter.Error.Message}, [2]string{"m", errDown.Error()})
	queues, err := e.broker.Driver().(driver.Inspector).Queues(t.Context())
	rig.Must(t, err)
	rig.Equal(t, "listed", slices.Contains(queues, driver.Queue{Name: "orders_poison", Parking: true, Depth: 1}), true)
}

// The sample is commands, whose second word is a key. Each character stands for one byte.
func TestVersion1IsStillRead(t *testing.T) {
	space := redistest.Require(t)
	t.Parallel()
	text, err := os.ReadFile("testdata/v1.json")
	rig.Must(t, err)
	var commands [][]string
	rig.Must(t, json.Unmarshal(text, &commands))
	for _, words := range commands {
		var args []any
		for _, word := range words {
			var raw []byte
			for _, char := range word {
				raw = append(raw, byte(char&0xff))
			}
			args = append(args, string(raw))
		}
		args[1] = space.Key(words[1])
		space.Do(t, args...)
	}
	broker := rig.Open(t, space.URL)
	paused, err := broker.Driver().(driver.Pauser).Paused(t.Context(), "orders")
	rig.Must(t, err)
	rig.Equal(t, "paused", paused, true)
	rig.Equal(t, "letter", rig.OnlyLetter(t, broker, "orders.errors.eu").Message, sample)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", DeadLetterQueue: "orders.errors.eu"}))
	rig.Equal(t, "the subscription's record", space.Do(t, "HGET", space.Key("tailrace:v1:subscriptions"), "orders").Val(), any(commands[0][3]))
	_, held := hold(t, broker, 3)
	for _, delivery := range held {
		rig.Equal(t, "delivered", delivery.Message, sample)
	}
}

func TestAnAdoptedStreamIsTrimmedOnlyOnRequest(t *testing.T) {
	e := newEnv(t)
	broker := rig.Open(t, e.URL)
	rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "own"}))
	for topic, left := range map[string]int64{"own": 0, "history": 1} {
		e.do("XADD", e.Key(topic), "1000-0", "payload", "old")
		s := rig.Start(t, broker, router.Route{Topic: topic}, rig.Succeed)
		s.AwaitHandled(1)
		rig.Equal(t, "warnings about "+topic, int64(strings.Count(s.Stop().Log, "does not trim")), left)
		rig.Equal(t, "entries of "+topic, e.do("XLEN", e.Key(topic)).Val(), any(left)) // Stopping trims once more.
	}
	rig.Start(t, e.broker, router.Route{Topic: "history"}, rig.Succeed)
	e.awaitLength("history", 0)
}

func TestAGroupThatWatchesAParkingQueueLeavesItsLetters(t *testing.T) {
	e := newEnv(t)
	rig.Park(t, e.broker, "orders", deadletter.Envelope{ID: "m"})
	lettersAfter := func(group string) int {
		s := rig.Start(t, e.broker, router.Route{Topic: "orders.dlq", Group: group}, rig.Succeed)
		s.AwaitHandled(1)
		s.Stop()
		return len(rig.Letters(t, e.broker, "orders.dlq"))
	}
	rig.Equal(t, "letters after a group has seen them", lettersAfter("alerts"), 1)
	rig.Equal(t, "letters after the queue's own route", lettersAfter(""), 0)
}
