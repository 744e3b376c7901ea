package middleware_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/child"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

func TestMain(m *testing.M) {
	child.Serve(hangUnderOnce)
	goleak.VerifyTestMain(m)
}

// sink is a stock publisher that honours contexts, and refuses its first calls.
type sink struct {
	refusals  int
	published []*message.Message
}

func (s *sink) Publish(_ string, messages ...*message.Message) error {
	if s.refusals--; s.refusals >= 0 {
		return errors.New("the queue is full")
	}
	if err := messages[0].Context().Err(); err != nil {
		return err
	}
	s.published = append(s.published, messages...)
	return nil
}

func (*sink) Close() error { return nil }

func (s *sink) onlyLetter(t *testing.T) deadletter.Letter {
	t.Helper()
	if len(s.published) != 1 {
		t.Fatalf("%d messages were parked, want 1", len(s.published))
	}
	return deadletter.Read(convert.ToEnvelope(s.published[0]), "")
}

func newStack(t *testing.T, config middleware.Config) message.HandlerMiddleware {
	t.Helper()
	config.Logger = rig.NoLog
	stack, err := middleware.Stack(config)
	rig.Must(t, err)
	return stack
}

func consumer(handler func(*message.Message) error) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) { return nil, handler(msg) }
}

func TestStockRouterAndPublisherRetryInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		channel := gochannel.NewGoChannel(gochannel.Config{}, nil)
		parked, err := channel.Subscribe(t.Context(), "orders.dlq")
		rig.Must(t, err)
		var calls []time.Duration
		began := time.Now()
		stack := newStack(t, middleware.Config{Publisher: channel, Retry: middleware.RetryPolicy{MaxAttempts: 4, NoJitter: true}})
		rig.RunStock(t, stack, channel, "orders", func(msg *message.Message) error {
			rig.Equal(t, "payload", string(msg.Payload), "m")
			calls = append(calls, time.Since(began))
			msg.Payload[0] = 'X'
			msg.Ack()
			return errDown
		})
		rig.Publish(t, channel, "orders", "m")

		msg := rig.Receive(t, "the letter", parked)
		msg.Ack()
		rig.Equal(t, "times of the calls", calls, []time.Duration{0, time.Second, 6 * time.Second, 31 * time.Second})
		letter := deadletter.Read(convert.ToEnvelope(msg), "orders.dlq")
		rig.Equal(t, "letter", []any{letter.Reason, letter.Attempts, letter.Origin.Queue, letter.Origin.Inferred, letter.Origin.Handler, string(letter.Message.Payload)},
			[]any{deadletter.Exhausted, deadletter.Count(4), "orders", true, "handler", "m"})
	})
}

func TestStockRouterOnATailraceBrokerRetriesDurably(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := new(memory.Server)
		attempts := make(chan int, 10)
		run := func() (*brokers.Broker, func()) {
			broker := server.Connect()
			return broker, rig.RunStock(t, newStack(t, middleware.Config{Publisher: broker}), broker, "orders", func(msg *message.Message) error {
				attempts <- middleware.AttemptFrom(msg.Context()).Number
				return errDown
			})
		}
		broker, stop := run()
		rig.Publish(t, broker, "orders", "m")
		rig.Equal(t, "attempts", [2]int{<-attempts, <-attempts}, [2]int{1, 2})
		synctest.Wait()
		stop()

		broker, _ = run()
		rig.Must(t, memory.WaitIdle(t.Context(), broker))
		rig.Equal(t, "attempts after a restart", [3]int{<-attempts, <-attempts, <-attempts}, [3]int{3, 4, 5})
		rig.Equal(t, "the letter's attempts", rig.OnlyLetter(t, broker, "orders.dlq").Attempts, 5)
	})
}

func TestShutdownOfAStockRouterParksNothing(t *testing.T) {
	for name, handler := range map[string]func(*message.Message) error{
		"during a wait": rig.Fail(errDown),
		"during a handler": func(msg *message.Message) error {
			<-msg.Context().Done()
			return middleware.Permanent(errDown)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				parking := &sink{}
				ctx, shutDown := context.WithCancel(t.Context())
				time.AfterFunc(100*time.Millisecond, shutDown)
				stack := newStack(t, middleware.Config{Publisher: parking, DeadLetterTopic: "dlq"})
				_, err := stack(consumer(handler))(message.NewMessageWithContext(ctx, "m", nil))
				rig.Equal(t, "it is nacked", errors.Is(err, context.Canceled), true)
				rig.Equal(t, "parked", len(parking.published), 0)
			})
		})
	}
}

func TestFailuresThatEndInParking(t *testing.T) {
	untilDone := func(msg *message.Message) error {
		if msg.Context().Err() != nil {
			panic("the attempt began with a dead context")
		}
		<-msg.Context().Done()
		return msg.Context().Err()
	}
	for name, c := range map[string]struct {
		outer    message.HandlerMiddleware
		rules    []middleware.Rule
		handler  func(*message.Message) error
		attempts deadletter.Count
		text     string
	}{
		"timeout":              {handler: untilDone, attempts: 5, text: "deadline exceeded"},
		"a deadline outside":   {outer: stock.Timeout(time.Second), handler: untilDone, attempts: 1, text: "deadline exceeded"},
		"its own cancellation": {handler: rig.Fail(context.Canceled), attempts: 5, text: "canceled"},
		"Goexit":               {handler: func(*message.Message) error { runtime.Goexit(); return nil }, attempts: 1, text: "Goexit"},
		"a rule that panics": {
			rules:   []middleware.Rule{{Class: deadletter.ClassTransient, Match: func(error) bool { panic("in a rule") }}},
			handler: rig.Fail(errDown), attempts: 1, text: "in a rule",
		},
		"a deaf handler": {handler: func(*message.Message) error {
			time.Sleep(2 * time.Minute)
			return nil
		}, attempts: 5, text: "abandoned"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				parking := &sink{refusals: 3}
				handler := newStack(t, middleware.Config{Publisher: parking, DeadLetterTopic: "dlq", Timeout: time.Minute, Rules: c.rules})(consumer(c.handler))
				if c.outer != nil {
					handler = c.outer(handler)
				}
				_, err := handler(message.NewMessage("m", nil))
				rig.Must(t, err)
				letter := parking.onlyLetter(t)
				rig.Equal(t, "attempts", letter.Attempts, c.attempts)
				rig.ErrorHas(t, errors.New(letter.Error.Message), c.text)
				time.Sleep(time.Hour) // Abandoned handlers must end inside the bubble.
			})
		})
	}
}

func TestPoisonAloneParksAfterAStockTimeout(t *testing.T) {
	parking := &sink{}
	poison, err := middleware.Poison(middleware.PoisonConfig{Publisher: parking, DeadLetterTopic: "dlq", Logger: rig.NoLog})
	rig.Must(t, err)
	// Watermill's Timeout leaves a cancelled context on the message, which is no shutdown.
	_, err = poison(stock.Timeout(time.Hour)(middleware.Recover(consumer(func(*message.Message) error { panic("boom") }))))(message.NewMessage("m", nil))
	rig.Must(t, err)
	rig.Equal(t, "reason", parking.onlyLetter(t).Reason, deadletter.Permanent)
}

func TestRetryAloneReturnsTheLastError(t *testing.T) {
	retry, err := middleware.Retry(middleware.RetryConfig{Logger: rig.NoLog})
	rig.Must(t, err)
	_, err = retry(consumer(rig.Fail(middleware.Permanent(errDown))))(message.NewMessage("m", nil))
	rig.Equal(t, "it is the handler's", errors.Is(err, errDown), true)
}

func TestOutputsForTheStockRouterOutliveTheAttempt(t *testing.T) {
	outputs, err := newStack(t, middleware.Config{Publisher: &sink{}})(func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{msg, message.NewMessageWithContext(msg.Context(), "new", nil)}, nil
	})(message.NewMessage("m", nil))
	rig.Must(t, err)
	rig.Equal(t, "outputs", len(outputs), 2)
	for _, output := range outputs {
		rig.Must(t, output.Context().Err())
	}
}

func TestOutputsOnAStockRouterAreRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		channel, downstream, calls := gochannel.NewGoChannel(gochannel.Config{}, nil), &sink{refusals: 2}, 0
		r := message.NewDefaultRouter(nil)
		r.AddMiddleware(newStack(t, middleware.Config{Publisher: channel, Outputs: downstream}))
		r.AddHandler("invoice", "orders", channel, "invoices", downstream, func(*message.Message) ([]*message.Message, error) {
			calls++
			return []*message.Message{message.NewMessage("invoice", nil)}, nil
		})
		go func() { rig.Equal(t, "Run", r.Run(t.Context()), nil) }()
		<-r.Running()
		rig.Publish(t, channel, "orders", "m")
		time.Sleep(time.Hour)
		rig.Must(t, r.Close())
		rig.Equal(t, "calls and outputs", [2]int{calls, len(downstream.published)}, [2]int{3, 1})
	})
}

func TestInvalidConfigs(t *testing.T) {
	for field, config := range map[string]middleware.Config{
		"Publisher":      {},
		"Timeout":        {Publisher: &sink{}, Timeout: -1},
		"Rules[0].Match": {Publisher: &sink{}, Rules: []middleware.Rule{{}}},
		"Rules[0].Class": {Publisher: &sink{}, Rules: []middleware.Rule{{Match: func(error) bool { return true }}}},
	} {
		_, err := middleware.Stack(config)
		rig.ErrorHas(t, err, field)
	}
	rig.ErrorHas(t, middleware.Emit(t.Context(), "topic"), "handler's context")
}
