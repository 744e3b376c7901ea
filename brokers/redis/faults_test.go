package redis_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/redis"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// env has the subscription "orders" declared.
type env struct {
	*redistest.Space
	t      *testing.T
	broker *brokers.Broker
}

var (
	orders      = router.Route{Topic: "orders", Retry: rig.Quick}
	ordersQueue = driver.Subscription{Topic: "orders", Queue: "orders", DeadLetterQueue: "orders.dlq"}
)

func newEnv(t *testing.T) *env {
	t.Helper()
	space := redistest.Require(t)
	t.Parallel()
	return envOn(t, space)
}

func privateEnv(t *testing.T) (*env, *rig.Nodes) {
	t.Helper()
	rig.Brokers(t, "Redis")
	t.Parallel()
	space, nodes := redistest.Private(t, "redis")
	return envOn(t, space), nodes
}

func envOn(t *testing.T, space *redistest.Space) *env {
	t.Helper()
	e := &env{space, t, rig.Open(t, space.URL+"&keep=1ms")}
	rig.Must(t, e.broker.Declare(t.Context(), ordersQueue))
	return e
}

func (e *env) do(args ...any) *goredis.Cmd {
	e.t.Helper()
	return e.Do(e.t, args...)
}

func (e *env) publish(ids ...string) {
	e.t.Helper()
	rig.Publish(e.t, e.broker, "orders", ids...)
}

func (e *env) proxied() (*rig.Proxy, *brokers.Broker) {
	proxy := rig.NewProxy(e.t, e.Address)
	return proxy, rig.Open(e.t, e.Via(proxy.Address))
}

func (e *env) awaitStats(want brokers.Stats) {
	e.t.Helper()
	rig.AwaitStats(e.t, e.broker, "orders", rig.Quick, want)
}

func (e *env) awaitLength(stream string, want int) {
	e.t.Helper()
	rig.Poll(e.t, fmt.Sprintf("%s to hold %d entries", stream, want), func() bool { return e.do("XLEN", e.Key(stream)).Val() == int64(want) })
}

// hold takes n deliveries, and settles none.
func hold(t *testing.T, broker *brokers.Broker, n int) (driver.Stream, []driver.Delivery) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	stream, err := broker.Driver().Consume(ctx, ordersQueue, n)
	rig.Must(t, err)
	deliveries := make([]driver.Delivery, n)
	for i := range deliveries {
		deliveries[i], err = stream.Next(ctx)
		rig.Must(t, err)
	}
	return stream, deliveries
}

func TestATrimmedPendingEntryGivesOneLetter(t *testing.T) {
	for name, letGo := range map[string]func(driver.Stream, driver.Delivery){
		"its consumer ends": func(driver.Stream, driver.Delivery) {},
		"it is released":    func(stream driver.Stream, held driver.Delivery) { stream.Release(held.Tag) },
		"it is held past a refresh of its idle time": func(driver.Stream, driver.Delivery) { time.Sleep(7 * time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t)
			e.publish("trimmed", "kept")
			stream, held := hold(t, e.broker, 2)
			e.do("XTRIM", e.Key("orders"), "MAXLEN", 1)
			letGo(stream, held[0])
			rig.Must(t, stream.Close())

			s := rig.Start(t, e.broker, orders, rig.Succeed)
			s.AwaitParked(1)
			rig.ErrorHas(t, errors.New(rig.OnlyLetter(t, e.broker, "orders.dlq").Error.Message), "was trimmed", e.Key("orders"))
			rig.Replay(t, e.broker, "orders.dlq", deadletter.Permanent, 1)
			s.AwaitParked(2)
			s.AwaitHandled(1)
			rig.Equal(t, "calls", len(s.Stop().Calls), 1)
			e.awaitStats(brokers.Stats{Parked: 1})
		})
	}
}

func TestAConsumerThatFallsSilentLosesItsEntries(t *testing.T) {
	e := newEnv(t)
	proxy, cutOff := e.proxied()
	ids := rig.IDs("m", 5)
	e.publish(ids...)
	stream, _ := hold(t, cutOff, 5)
	proxy.Stall()
	s := rig.Start(t, e.broker, orders, func(*message.Message) error {
		rig.Equal(t, "the first consumer knows that it is lost", stream.Lost(), true)
		return nil
	})
	rig.Equal(t, "handled", s.AwaitHandled(5).HandledIDs(), ids)
}

func TestAnExpiredLeaseFreesEntriesAndEndsItsStream(t *testing.T) {
	e := newEnv(t)
	e.publish("m")
	stream, _ := hold(t, e.broker, 1)
	leases, err := e.do("KEYS", e.Key("tailrace:v1:lease:*")).StringSlice()
	rig.Must(t, err)
	if left := e.Client.PTTL(t.Context(), leases[0]).Val(); left <= 0 || left > 25*time.Second {
		t.Errorf("the lease lasts %v", left)
	}
	e.do("DEL", leases[0])
	_, again := hold(t, e.broker, 1)
	rig.Equal(t, "redelivered", again[0].Redelivered, true)
	rig.Poll(t, "the first stream to end", stream.Lost)
}

func TestHeldEntriesOutlastALease(t *testing.T) {
	e := newEnv(t)
	e.publish("running", "buffered")
	stream, _ := hold(t, e.broker, 1)
	rig.Must(t, stream.Resize(t.Context(), 2))
	e.awaitStats(brokers.Stats{})
	s := rig.Start(t, rig.Open(t, e.URL), orders, rig.Succeed)
	time.Sleep(23 * time.Second)
	rig.Equal(t, "calls elsewhere", len(s.Record().Calls), 0)
	idle := e.do("XPENDING", e.Key("orders"), "tailrace:orders", "IDLE", 22_000, "-", "+", 10).Val()
	rig.Equal(t, "entries that look abandoned to other libraries", idle, any([]any{}))
	rig.Must(t, stream.Close())
	s.AwaitHandled(2)
}

func TestKeysKeepTheirOrderThroughCutConnections(t *testing.T) {
	e := newEnv(t)
	proxy, broker := e.proxied()
	ids := rig.IDs("m", 600)
	e.publish(ids...)
	var mu sync.Mutex
	var first []string
	route := orders
	route.Key = func(*message.Message) string { return "one" }
	rig.Start(t, broker, route, func(msg *message.Message) error {
		mu.Lock()
		defer mu.Unlock()
		if !slices.Contains(first, msg.UUID) {
			if first = append(first, msg.UUID); len(first)%100 == 0 {
				proxy.Cut()
			}
		}
		return nil
	}).Await("every message", func(r rig.Record) bool { return slices.Contains(r.Handled, ids[len(ids)-1]) })
	mu.Lock()
	defer mu.Unlock()
	rig.Equal(t, "first calls", first, ids)
}

func TestStorageIsFreedOnceEveryGroupIsDone(t *testing.T) {
	e := newEnv(t)
	topic := e.Key("orders")
	e.do("XGROUP", "CREATE", topic, "theirs", 0)
	release := make(chan struct{})
	s := rig.Start(t, e.broker, orders, func(msg *message.Message) error {
		if msg.UUID == "m-000250" {
			<-release
		} else if middleware.AttemptFrom(msg.Context()).Number == 1 {
			return errDown
		}
		return nil
	})
	e.publish(rig.IDs("m", 300)...)
	s.AwaitHandled(299)
	e.awaitLength("tailrace:v1:inbox:orders", 0)
	e.awaitLength("orders", 300)

	read := e.Client.XReadGroup(t.Context(), &goredis.XReadGroupArgs{Group: "theirs", Consumer: "c", Streams: []string{topic, ">"}}).Val()
	ack := func(entries []goredis.XMessage) {
		for _, entry := range entries {
			e.do("XACK", topic, "theirs", entry.ID)
		}
	}
	ack(slices.Concat(read[0].Messages[101:], read[0].Messages[:100]))
	e.awaitLength("orders", 200)
	ack(read[0].Messages[100:101])
	e.awaitLength("orders", 50)
	close(release)
	e.awaitLength("orders", 0)
	s.Stop()
	rig.Equal(t, "consumers left", e.do("XINFO", "CONSUMERS", topic, "tailrace:orders").Val(), any([]any{}))
}

func TestKeepHoldsFinishedEntries(t *testing.T) {
	e := newEnv(t)
	e.do("XADD", e.Key("orders"), "1000-0", "payload", "old")
	e.publish("new")
	s := rig.Start(t, rig.Open(t, e.URL+"&keep=1h"), orders, rig.Succeed)
	s.AwaitHandled(2)
	s.Stop()
	e.awaitLength("orders", 1)
}

func TestWaitingRetriesAreNotPending(t *testing.T) {
	e := newEnv(t)
	s := rig.Start(t, e.broker, orders, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
	e.publish(make([]string, 500)...)
	s.AwaitRetried(500)
	e.awaitStats(brokers.Stats{Waiting: 500})
	e.awaitLength("orders", 0)
	rig.Equal(t, "pending", e.Client.XPending(t.Context(), e.Key("orders"), "tailrace:orders").Val().Count, 0)
}

func TestALongInboxDoesNotStarveTheTopic(t *testing.T) {
	e := newEnv(t)
	to := driver.Destination{Kind: driver.ToQueue, Subscription: ordersQueue}
	rig.Must(t, errors.Join(e.broker.Driver().Send(t.Context(), to, make([]deadletter.Envelope, 3000))...))
	e.publish("fresh")
	handled := rig.Start(t, e.broker, orders, rig.Succeed).AwaitHandled(3001).Handled
	if at := slices.Index(handled, "fresh"); at > 1500 {
		t.Errorf("it came after %d replays", at)
	}
}

func TestAFullRedisHoldsMessagesUntilThereIsRoom(t *testing.T) {
	e, _ := privateEnv(t)
	e.publish(append(rig.IDs("bad", 10), "healthy")...)
	e.do("CONFIG", "SET", "maxmemory", 1)
	rig.ErrorHas(t, e.broker.Publish("orders", message.NewMessage("refused", nil)), "OOM")
	s := rig.Start(t, e.broker, orders, func(msg *message.Message) error {
		if msg.UUID == "healthy" {
			return nil
		}
		return middleware.Permanent(errDown)
	})
	s.AwaitHandled(1)
	s.AwaitLog("cannot park", 20)
	e.do("CONFIG", "SET", "maxmemory", 0)
	rig.Equal(t, "calls", len(s.AwaitParked(10).Calls), 11)
}

func TestEverythingConfirmedSurvivesAKill(t *testing.T) {
	e, nodes := privateEnv(t)
	s := rig.Start(t, e.broker, orders, func(msg *message.Message) error {
		return map[string]error{"waiting": middleware.RetryAfter(errDown, time.Hour), "parked": middleware.Permanent(errDown)}[msg.UUID]
	})
	e.publish("waiting", "parked")
	s.AwaitRetried(1)
	s.AwaitParked(1)
	s.Stop()
	e.publish("held", "ready")
	hold(t, e.broker, 1)
	nodes.Run("kill", "redis")
	nodes.Run("start", "redis")
	e.broker = rig.Open(t, e.URL)
	e.awaitStats(brokers.Stats{Ready: 2, Waiting: 1, Parked: 1})
}

func TestAnUnconfirmedSendIsAnErrorAndIsNotRepeated(t *testing.T) {
	e := newEnv(t)
	var deaf atomic.Bool
	client := goredis.NewClient(&goredis.Options{Addr: e.Address, MaxRetries: 5, Dialer: deafDialer(&deaf)})
	defer client.Close()
	broker, err := redis.New(t.Context(), client, redis.Config{Prefix: e.Prefix})
	rig.Must(t, err)
	deaf.Store(true)
	rig.ErrorHas(t, broker.Publish("orders", message.NewMessage("unconfirmed", nil)), "EOF")
	rig.Publish(t, broker, "orders", "next")
	e.awaitLength("orders", 2)
	deaf.Store(true)
	errs := broker.Driver().Send(t.Context(), rig.ToTopic("orders"), make([]deadletter.Envelope, 500))
	rig.Equal(t, "every message of a batch has an error", len(errs) == 500 && !slices.Contains(errs, nil), true)

	rig.Must(t, broker.Close())
	rig.Must(t, client.Ping(t.Context()).Err())
	if err := broker.Publish("orders", message.NewMessage("late", nil)); !errors.Is(err, brokers.ErrClosed) {
		t.Errorf("got %v, want ErrClosed", err)
	}
}

func TestARefusedBatchFailsOnlyItself(t *testing.T) {
	e, _ := privateEnv(t)
	e.do("SET", e.Key("text"), "x")
	for _, transactions := range []string{"+multi", "-multi"} {
		e.do("ACL", "SETUSER", "app", "reset", "on", ">secret", "+@all", transactions, "~"+e.Key("orders"), "~"+e.Key("text"), "~"+e.Key("missing"))
		broker := rig.Open(t, e.Via("app:secret@"+e.Address))
		var callers sync.WaitGroup
		for topic, cause := range map[string]string{"orders": "<nil>", "forbidden": "NOPERM", "text": "WRONGTYPE", "missing": "no subscription"} {
			callers.Go(func() {
				for range 10 {
					if err := broker.Send(t.Context(), topic, make([]deadletter.Envelope, 200)...); !strings.Contains(fmt.Sprint(err), cause) {
						t.Errorf("%s: got %v, want %s", topic, err, cause)
					}
				}
			})
		}
		callers.Wait()
	}
	e.awaitLength("orders", 4000)
}

func TestARouteRecoversFromAnEmptiedDatabase(t *testing.T) {
	e, _ := privateEnv(t)
	s := rig.Start(t, e.broker, orders, func(msg *message.Message) error {
		if middleware.AttemptFrom(msg.Context()).Number == 1 {
			return errDown
		}
		return nil
	})
	e.do("FLUSHALL")
	e.do("SCRIPT", "FLUSH")
	e.do("XADD", e.Key("orders"), "*", "payload", "before the group is back")
	s.AwaitHandled(1)
}

func TestAMessageWithAnExpirationStaysParked(t *testing.T) {
	e := newEnv(t)
	s := rig.Start(t, e.broker, orders, rig.Fail(errDown))
	rig.Must(t, e.broker.Send(t.Context(), "orders", deadletter.Envelope{ID: "m", Properties: deadletter.Properties{Expiration: "1"}}))
	s.AwaitParked(1)
	e.awaitLength("orders", 0)
	rig.Equal(t, "the parking queue's time to live", e.do("TTL", e.Key("orders.dlq")).Val(), any(int64(-1)))
	rig.Equal(t, "expiration", rig.OnlyLetter(t, e.broker, "orders.dlq").Message.Properties.Expiration, "1")
}
