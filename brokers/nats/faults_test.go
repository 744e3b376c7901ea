package nats_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers"
	adapter "github.com/tailrace-go/tailrace/brokers/nats"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/triage"
)

func TestAProducersControlHeadersDropNoCopy(t *testing.T) {
	_, broker, plain := setUp(t)
	plain.Create(jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders"}, AllowMsgTTL: true, AllowRollup: true})
	s := rig.Start(t, broker, orders, failUntilReplayed)
	sent := deadletter.Headers{
		{Name: "Nats-Expected-Last-Sequence", Value: "0"}, {Name: "Nats-Expected-Stream", Value: "ORDERS"},
		{Name: "Nats-Msg-Id", Value: "42"}, {Name: "Nats-Rollup", Value: "all"}, {Name: "Nats-TTL", Value: "1h"},
	}
	header := nats.Header{}
	for _, h := range sent {
		header.Set(h.Name, h.Text())
	}
	plain.Store("orders", header, []byte("x"))
	s.AwaitParked(1)
	rig.Equal(t, "the letter's headers", rig.OnlyLetter(t, broker, "orders.dlq").Message.Headers, sent)
	_, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{ToTopic: "orders"})
	rig.Must(t, err)
	s.AwaitParked(2)
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	record := s.AwaitHandled(1)
	rig.Equal(t, "attempts", record.Attempts(""), []int{1, 2, 3, 1, 2, 3, 1})
	for _, call := range record.Calls {
		rig.Equal(t, "headers", call.Envelope.Headers, sent)
	}
}

func TestOddHeadersSurviveRetryParkingAndReplay(t *testing.T) {
	_, broker, _ := setUp(t)
	route := orders
	route.IgnoreKeys = true
	s := rig.Start(t, broker, route, failUntilReplayed)
	sent := deadletter.Envelope{ID: " two\r\nlines", Key: []byte("\tk"), Payload: []byte{}, Headers: deadletter.Headers{
		{Name: "z", Value: "a\r\nNats-Rollup: all"}, {Name: "twice", Value: int8(1)}, {Name: "", Value: "no name"}, {Name: "twice", Value: "1"},
		{Name: "a b:c/é", Value: " padded "}, {Name: "Status", Value: "503"}, {Name: "Nats~X", Value: "Nats-Schedule: @every 1s"},
		{Name: "Nats-Schedule", Value: "@every 1s"}, {Name: "Nats-Trace-Only", Value: "true"}, {Name: "_watermill_message_uuid", Value: "other"},
	}}
	rig.Must(t, broker.Send(t.Context(), "orders", sent))
	s.AwaitParked(1)
	rig.Equal(t, "parked", rig.OnlyLetter(t, broker, "orders.dlq").Message, sent)
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	for _, call := range s.AwaitHandled(1).Calls {
		rig.Equal(t, "delivered", call.Envelope, sent)
	}
}

func TestMessagesNearTheLimitsAreParkedWhole(t *testing.T) {
	_, broker, plain := setUp(t)
	failure := errors.New(strings.Repeat("a <line>\n", 300))
	s := rig.Start(t, broker, orders, rig.Fail(failure))
	limit, sent := int(plain.Conn.MaxPayload()), map[int]bool{}
	for _, slack := range []int{0, 1, 100, 250, 400, 1000, 3000} {
		header := nats.Header{"Nats-Msg-Id": {fmt.Sprintf("%04d", slack)}}
		size := limit - slack - len("NATS/1.0\r\nNats-Msg-Id: 0000\r\n\r\n")
		plain.Store("orders", header, bytes.Repeat([]byte("x"), size))
		sent[size] = true
	}
	plain.Store("orders", nil, make([]byte, limit))
	plain.Store("orders", nats.Header{"big": {strings.Repeat("h", 65535-len("NATS/1.0\r\nbig: \r\n\r\n"))}}, []byte("x"))
	sent[limit], sent[1] = true, true
	s.AwaitParked(len(sent))
	parked := map[int]bool{}
	for _, letter := range rig.Letters(t, broker, "orders.dlq") {
		parked[len(letter.Message.Payload)] = true
	}
	rig.Equal(t, "payload sizes", parked, sent)

	err := broker.Publish("orders", message.NewMessage("m", make([]byte, limit)))
	rig.ErrorHas(t, err, "the limit is 1048576")
}

func TestALetterShedsItsDetailsToFitAnAdoptedLimit(t *testing.T) {
	_, broker, plain := setUp(t)
	plain.Create(jetstream.StreamConfig{Name: "DEAD", Subjects: []string{"orders.dlq"}, MaxMsgSize: 1000})
	sent := deadletter.Envelope{Payload: make([]byte, 700), Headers: deadletter.Headers{{Name: "n", Value: int8(1)}}}
	letter := deadletter.Letter{Message: sent, Reason: deadletter.Permanent, Error: deadletter.Error{Message: strings.Repeat("x", 500)}}
	unlimited, _ := letter.Encode(math.MaxInt) // as when the limit could not be looked up
	rig.Park(t, broker, "orders", unlimited)
	got := rig.OnlyLetter(t, broker, "orders.dlq")
	rig.Equal(t, "message", got.Message, sent)
	rig.Equal(t, "reason", got.Reason, deadletter.Permanent)
}

func TestFullParkingQueueHoldsTheMessages(t *testing.T) {
	_, broker, plain := setUp(t)
	config := jetstream.StreamConfig{Name: "DEAD", Subjects: []string{"orders.dlq"}, MaxMsgs: 2, Discard: jetstream.DiscardNew}
	plain.Create(config)
	s := rig.Start(t, broker, orders, rig.Fail(middleware.Permanent(errDown)))
	rig.Publish(t, broker, "orders", rig.IDs("m", 6)...)
	s.AwaitLog("maximum messages exceeded", 8)
	config.MaxMsgs = -1
	_, err := plain.UpdateStream(t.Context(), config)
	rig.Must(t, err)
	rig.Equal(t, "calls", len(s.AwaitParked(6).Calls), 6)
	rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 6)
}

func TestMoreWaitingRetriesThanMaxAckPending(t *testing.T) {
	_, broker, plain := setUp(t)
	stream := plain.Create(jetstream.StreamConfig{Name: "orders", Subjects: []string{"orders"}})
	_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "orders", MaxAckPending: 5, MaxRequestBatch: 3})
	rig.Must(t, err)
	s := rig.Start(t, broker, orders, func(msg *message.Message) error {
		if msg.UUID == "healthy" {
			return nil
		}
		return middleware.RetryAfter(errDown, time.Hour)
	})
	rig.Publish(t, broker, "orders", append(rig.IDs("m", 100), "healthy")...)
	s.AwaitHandled(1)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Waiting: 100})
}

func TestStorageIsFreedOnceEveryGroupIsDone(t *testing.T) {
	_, broker, plain := setUp(t)
	late := orders
	late.Group = "late"
	declare(t, broker, brokers.Subscription{Topic: "orders", Group: "late"})
	s := rig.Start(t, broker, orders, failUntilReplayed)
	rig.Publish(t, broker, "orders", rig.IDs("m", 50)...)
	s.AwaitParked(50)
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 50)
	s.AwaitHandled(50)
	s.Stop()
	rig.Equal(t, "kept for the late group", plain.Info("orders").State.Msgs, 50)
	rig.Start(t, broker, late, rig.Succeed).AwaitHandled(50)
	for _, name := range []string{"orders", "orders+retry", "orders~dlq"} {
		rig.Poll(t, name+" to be empty", func() bool { return plain.Info(name).State.Msgs == 0 })
		rig.Equal(t, name+": how long it keeps what is unfinished", plain.Info(name).Config.MaxAge, 0)
	}
}

func TestPublishFailsAsSoonAsTheLastConsumerIsDeleted(t *testing.T) {
	_, broker, plain := setUp(t)
	for range 20 {
		declare(t, broker, brokers.Subscription{Topic: "orders"})
		rig.Publish(t, broker, "orders", "before")
		plain.DeleteQueue("orders")
		if err := broker.Publish("orders", message.NewMessage("after", nil)); !errors.Is(err, brokers.ErrNoSubscription) {
			t.Fatalf("got %v, want ErrNoSubscription", err)
		}
	}
}

func TestAPlainSubscribersReplyIsNoConfirm(t *testing.T) {
	_, broker, plain := setUp(t)
	plain.Create(jetstream.StreamConfig{Name: "orders", Subjects: []string{"orders"}, MaxMsgs: 1, Discard: jetstream.DiscardNew})
	_, err := plain.Conn.Subscribe("orders", func(msg *nats.Msg) { _ = msg.Respond([]byte(`{"success":true}`)) })
	rig.Must(t, err)
	rig.Must(t, plain.Conn.Flush())
	rig.Publish(t, broker, "orders", "fits")
	for range 20 {
		rig.ErrorHas(t, broker.Publish("orders", message.NewMessage("m", nil)), "maximum messages")
	}
}

func TestDeletedStreamsComeBack(t *testing.T) {
	_, broker, plain := setUp(t)
	s := rig.Start(t, broker, orders, rig.Fail(errDown))
	for _, name := range []string{"orders", "orders+retry", "tailrace+journal"} {
		rig.Must(t, plain.DeleteStream(t.Context(), name))
		rig.Poll(t, "a publish after deleting "+name, func() bool { return broker.Publish("orders", message.NewMessage(name, nil)) == nil })
		s.Await("its letter", func(r rig.Record) bool {
			return slices.ContainsFunc(r.Parked, func(l deadletter.Letter) bool { return l.MessageID == name })
		})
	}
}

// hold returns a handler that waits for the end of the test.
func hold(t *testing.T) func(*message.Message) error {
	t.Helper()
	return func(*message.Message) error {
		<-t.Context().Done()
		return nil
	}
}

// dial returns a broker that dies, as a killed process does, with its connection.
func dial(t *testing.T, url string, config adapter.Config) (broker *brokers.Broker, kill func()) {
	t.Helper()
	conn := natstest.Dial(t, url).Conn
	broker, err := adapter.New(t.Context(), conn, config)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker, conn.Close
}

func TestALiveReplicaReclaimsFromADeadOne(t *testing.T) {
	url, broker, _ := setUp(t)
	doomed, kill := dial(t, url, adapter.Config{})
	victim := rig.Start(t, doomed, orders, hold(t))
	ids := rig.IDs("m", 5)
	rig.Publish(t, broker, "orders", ids...)
	victim.AwaitCalls(5)
	survivor := rig.Start(t, broker, orders, rig.Succeed)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
	rig.Equal(t, "calls while the other is alive", len(survivor.Record().Calls), 0)
	kill()
	rig.Equal(t, "handled", survivor.AwaitHandled(5).HandledIDs(), ids)
}

func TestARestartTakesBackInOrderWithoutWaitingForLeases(t *testing.T) {
	url, broker, plain := setUp(t)
	doomed, kill := dial(t, url, adapter.Config{AckWait: time.Hour})
	route := orders
	route.Ordered, route.Concurrency = true, 1
	victim := rig.Start(t, doomed, route, hold(t))
	ids := rig.IDs("m", 200)
	rig.Publish(t, broker, "orders", ids...)
	victim.AwaitCalls(1)
	kill()
	rig.Poll(t, "the server to notice", func() bool {
		_, err := plain.Conn.Request("_tailrace.census.orders", nil, time.Second)
		return errors.Is(err, nats.ErrNoResponders)
	})
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{Ready: len(ids)})
	rig.Equal(t, "handled", rig.Start(t, broker, route, rig.Succeed).AwaitHandled(len(ids)).Handled, ids)
}

func TestOrderHoldsAcrossCutConnections(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	proxy, ids := rig.NewProxy(t, server.Address), rig.IDs("m", 600)
	route := orders
	route.Ordered, route.Concurrency = true, 1
	var calls atomic.Int32
	s := rig.Start(t, rig.Open(t, "nats://"+proxy.Address), route, func(*message.Message) error {
		if n := calls.Add(1); n%100 == 0 && n <= 500 {
			proxy.Cut()
		}
		return nil
	})
	rig.Publish(t, rig.Open(t, server.URL), "orders", ids...)
	var firsts []string
	for _, id := range s.Await("every message", func(r rig.Record) bool { return len(slices.Compact(r.HandledIDs())) == len(ids) }).Handled {
		if !slices.Contains(firsts, id) {
			firsts = append(firsts, id)
		}
	}
	rig.Equal(t, "order", firsts, ids)
}

func TestBufferedMessagesOutlastTheirLease(t *testing.T) {
	url, _, plain := setUp(t)
	const lease = 12 * time.Second
	broker, route := rig.Open(t, url+"?ack_wait="+lease.String()), orders
	route.Concurrency = 1
	outlast := sync.OnceFunc(func() { time.Sleep(lease + 3*time.Second) })
	s := rig.Start(t, broker, route, func(*message.Message) error {
		outlast()
		return nil
	})
	rig.Publish(t, broker, "orders", rig.IDs("m", 5)...)
	s.AwaitHandled(5)
	s.Stop()
	consumer, err := plain.Consumer(t.Context(), "orders", "orders")
	rig.Must(t, err)
	rig.Equal(t, "deliveries", consumer.CachedInfo().Delivered.Consumer, 5)
}

func TestRoutesOutlastAStallAndAKill(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	proxy := rig.NewProxy(t, server.Address)
	broker := rig.Open(t, "nats://"+proxy.Address)
	route := router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 2, Waits: []time.Duration{2 * time.Second}}}
	s := rig.Start(t, broker, route, rig.Fail(errDown))

	proxy.Stall()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := broker.Send(ctx, "orders", deadletter.Envelope{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the deadline", err)
	}
	rig.Publish(t, rig.Open(t, server.URL), "orders", "m")
	s.AwaitRetried(1)
	server.Kill()
	server.Revive()
	rig.Equal(t, "attempts", s.AwaitParked(1).Parked[0].Attempts, 2)
}

func TestAClusterOutlastsItsLeader(t *testing.T) {
	t.Parallel()
	servers := natstest.StartCluster(t)
	broker := rig.Open(t, servers[0].URL+","+servers[1].Address+","+servers[2].Address)
	route := router.Route{Topic: "orders", Retry: middleware.RetryPolicy{MaxAttempts: 2, Waits: []time.Duration{2 * time.Second}}}
	route.Guard.Disabled = true // Every message fails, for as long as the election takes.
	s := rig.Start(t, broker, route, failUntilReplayed)
	ids := rig.IDs("m", 100)
	rig.Publish(t, broker, "orders", ids...)
	s.AwaitRetried(len(ids))
	rig.Equal(t, "findings", examine(t, broker), nil)

	plain := natstest.Dial(t, servers[0].URL)
	var retries *jetstream.StreamInfo
	rig.Poll(t, "a leader", func() bool {
		retries = plain.Info("orders+retry")
		return retries.Cluster.Leader != ""
	})
	rig.Equal(t, "replicas", retries.Config.Replicas, 3)
	servers[retries.Cluster.Leader[1]-'0'].Kill()
	s.Await("every letter", func(r rig.Record) bool {
		parked := map[string]bool{}
		for _, letter := range r.Parked {
			parked[letter.MessageID] = true
		}
		return len(parked) == len(ids)
	})
	rig.Poll(t, "a replay", func() bool {
		_, err := triage.Replay(t.Context(), broker, "orders.dlq", triage.ReplayOptions{})
		return err == nil
	})
	s.Await("every replay", func(r rig.Record) bool { return len(slices.Compact(r.HandledIDs())) == len(ids) })
}

// A stream with interest retention drops what it sees no consumer for, and start=end takes a position.
func TestANewSubscriptionMissesNothingAfterItsDeclaration(t *testing.T) {
	url, producer, _ := setUp(t)
	for _, start := range []string{"earliest", "end"} {
		broker := rig.Open(t, url+"?start="+start)
		for _, group := range rig.IDs("g", 5) {
			declare(t, broker, brokers.Subscription{Topic: start, Group: group})
			rig.Publish(t, producer, start, group)
			s := rig.Start(t, broker, router.Route{Topic: start, Group: group}, rig.Succeed)
			s.Await("its first message", func(r rig.Record) bool { return slices.Contains(r.Handled, group) })
			s.Stop()
		}
	}
}
