package middleware

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// PoisonConfig configures Poison.
type PoisonConfig struct {
	// Publisher is required. It parks messages that came from a stock subscriber;
	// one from a Tailrace broker goes to its own subscription's parking queue.
	Publisher message.Publisher
	// DeadLetterTopic is where Publisher parks them. The default is <queue>.dlq.
	DeadLetterTopic string
	// Queue is as in [Config].
	Queue  func(topic string) string
	OnPark Hook
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Poison parks a message whose handler failed, and then reports success, so that
// the router acknowledges it. While parking is impossible it holds the message.
// During shutdown it parks nothing, and the message goes back to its broker.
func Poison(config PoisonConfig) (message.HandlerMiddleware, error) {
	if config.Publisher == nil {
		return nil, errors.New("a Publisher is required, to park messages with")
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	p := &parker{PoisonConfig: config, stockTopics: stockTopics{queueOf: config.Queue}}
	return func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			ctx := msg.Context()
			outputs, err := h(msg)
			if err == nil {
				return outputs, nil
			}
			return nil, p.handleFailure(ctx, msg, err)
		}
	}, nil
}

type parker struct {
	PoisonConfig
	stockTopics
}

func (p *parker) handleFailure(ctx context.Context, msg *message.Message, err error) error {
	final, retried := errors.AsType[finalError](err)
	j := final.journey
	if !retried {
		if errors.Is(err, errInterrupted) {
			return errInterrupted
		}
		if j = p.resume(ctx, msg); j.interrupted() {
			return errInterrupted
		}
		j.traced = j.telemetry.Resume(ctx, &j.letter)
		j.fail(err, nil)
	}
	letter := &j.letter
	letter.ID = hex.EncodeToString(binary.BigEndian.AppendUint64(nil, rand.Uint64())) //nolint:gosec // An id is no secret.
	letter.RetryAt, letter.History[0].RetryAt = time.Time{}, time.Time{}
	if letter.Error.Class == deadletter.ClassPermanent {
		letter.Reason = deadletter.Permanent
	}
	letter.Reason = cmp.Or(letter.Reason, deadletter.Exhausted)

	ctx, cancel := storeContext(ctx)
	defer cancel()
	if err := j.telemetry.Park(j.traced, letter, func() error { return p.store(ctx, j) }); err != nil {
		return fmt.Errorf("cannot park message %q: %w", letter.MessageID, err)
	}
	j.report(p.Logger, slog.LevelWarn, "parked", p.OnPark,
		slog.String("reason", string(letter.Reason)), slog.String("letter_id", letter.ID))
	return nil
}

func (p *parker) store(ctx context.Context, j *journey) error {
	if j.delivery != nil {
		return j.delivery.Park(ctx, &j.letter)
	}
	if p.DeadLetterTopic == "" && j.letter.Origin.Queue == "" {
		return errors.New("it has no subscribed topic, and no topic for parking is configured")
	}
	topic := cmp.Or(p.DeadLetterTopic, j.letter.Origin.Queue+".dlq")
	hold := intake.Hold{Log: p.Logger, Complaint: intake.CannotPark, Letter: &j.letter}

	if broker, ok := p.Publisher.(*brokers.Broker); ok {
		to := driver.Destination{
			Kind:         driver.ToParking,
			Subscription: driver.Subscription{Queue: cmp.Or(j.letter.Origin.Queue, topic), DeadLetterQueue: topic},
		}
		parked, _ := intake.Encode(broker.Driver(), to, &j.letter)
		return hold.Until(ctx, func() error { return intake.Send(ctx, broker.Driver(), to, parked) })
	}
	parked, _ := j.letter.Encode(math.MaxInt)
	return hold.Until(ctx, func() error {
		msg := convert.ToMessageWhole(&parked)
		msg.SetContext(ctx)
		return p.Publisher.Publish(topic, msg)
	})
}

// storeContext outlives a deadline that outer middleware set for the handler,
// since a message that timed out must still be stored.
func storeContext(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, bounded := ctx.Deadline(); !bounded {
		return ctx, func() {}
	}
	// Shutdown no longer shows in an expired context, so the hold needs an end of its own.
	return context.WithTimeout(context.WithoutCancel(ctx), 25*time.Second)
}
