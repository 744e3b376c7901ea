package middleware

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/intake"
)

// OnceStore remembers which ids a subscription is handling, and which it has
// handled. Both names are printable UTF-8 of at most 220 bytes. Its methods
// are safe for concurrent use, and what expires frees its storage.
type OnceStore interface {
	// Claim gives an id to holder for the time of lease, unless it is marked as
	// handled or another holder has it. For its own holder it renews the lease.
	Claim(ctx context.Context, subscription, id, holder string, lease time.Duration) (claimed, handled bool, err error)
	// Mark replaces any claim with a mark that lasts for retention.
	Mark(ctx context.Context, subscription, id string, retention time.Duration) error
	// Release ends a claim, if holder still has it.
	Release(ctx context.Context, subscription, id, holder string) error
}

// OnceConfig configures Once. Only Store is required.
type OnceConfig struct {
	// Store is from [MemoryOnceStore], [SQLiteOnceStore], [PostgresOnceStore] or redis.OnceStore.
	Store OnceStore
	// Retention is how long a handled id is remembered. The default is 7 days.
	Retention time.Duration
	// ID defaults to the message's UUID. A message whose id is empty is always handled.
	ID func(*message.Message) string
	// Group is required for messages from a stock subscriber. With the handler's
	// name it stands for the subscription, so services that share a store need their own.
	Group string

	// InTx runs each attempt in a transaction of a SQL store, which [TxFrom]
	// returns. The mark and the handler's writes then commit together, or not at all.
	InTx bool
	// TxOutputs makes the handler's outputs part of that transaction too, as with postgres.InSQLTx.
	// Without it they are published just before the commit.
	TxOutputs func(*sql.Tx) message.Publisher

	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

const (
	defaultRetention = 7 * 24 * time.Hour
	// poisonedKey is the metadata that Watermill's PoisonQueue leaves on a message whose failure it has hidden.
	poisonedKey = "reason_poisoned"
)

// Once skips a message whose id this subscription has already handled
// successfully, outputs included. Any other outcome marks nothing. While one
// delivery of an id runs another waits, without spending an attempt.
//
// It belongs in a route's Middleware, or after [Stack] on a stock router.
// Without InTx, a crash between the handler's end and the mark runs it again.
func Once(config OnceConfig) (message.HandlerMiddleware, error) {
	_, isSQL := config.Store.(*sqlStore)
	switch {
	case config.Store == nil:
		return nil, errors.New("Store is nil")
	case config.Retention != 0 && config.Retention < time.Millisecond:
		return nil, fmt.Errorf("Retention is %v; it must be zero or at least 1ms", config.Retention)
	case config.InTx && !isSQL:
		return nil, errors.New("InTx needs a Store from SQLiteOnceStore or PostgresOnceStore")
	case config.TxOutputs != nil && !config.InTx:
		return nil, errors.New("TxOutputs needs InTx")
	}
	config.Retention, config.Logger = cmp.Or(config.Retention, defaultRetention), cmp.Or(config.Logger, slog.Default())
	if config.ID == nil {
		config.ID = func(msg *message.Message) string { return msg.UUID }
	}
	return func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) { return config.handle(h, msg) }
	}, nil
}

// TxFrom returns the transaction of [OnceConfig.InTx] from a handler's context,
// or nil. Once commits it, or rolls it back; the handler must do neither.
func TxFrom(ctx context.Context) *sql.Tx {
	for run := onceRunFrom(ctx); run != nil; run = run.outer {
		if run.tx != nil {
			return run.tx
		}
	}
	return nil
}

// onceKey identifies a message to a store. Its id is empty for a message without one.
type onceKey struct{ subscription, id string }

// onceRun is a handler's run under a claim or a transaction.
type onceRun struct {
	key onceKey
	tx  *sql.Tx
	// conclude marks the id, or else frees it. It is called once.
	conclude func(handled bool) error

	outer *onceRun
	over  atomic.Bool
	// withheld is set if an inner middleware has hidden a failure, by storing a retry or a letter.
	withheld atomic.Bool
}

type onceRunKey struct{}

func onceRunFrom(ctx context.Context) *onceRun {
	run, _ := ctx.Value(onceRunKey{}).(*onceRun)
	return run
}

// withholdMark keeps a Once that was put outside Retry or Poison from taking their nil for a success.
func withholdMark(ctx context.Context) {
	for run := onceRunFrom(ctx); run != nil; run = run.outer {
		if run.tx == nil { // A transaction is inside its own attempt, so this failure is another message's.
			run.withheld.Store(true)
		}
	}
}

func (r *onceRun) finish(handled bool) error {
	if r.over.Swap(true) {
		return nil
	}
	return r.conclude(handled && !r.withheld.Load())
}

// end is an attempt's ending. delivered is the message that the router settles.
func (r *onceRun) end(delivered *message.Message, unpublished []*message.Message, err error) error {
	if err != nil || len(unpublished) == 0 {
		return r.finish(err == nil)
	}
	if r.tx != nil {
		_ = r.finish(false)
		return Permanent(errors.New("with OnceConfig.InTx a handler's outputs need Config.Outputs, to be published before the commit"))
	}
	// A stock router publishes them after all middleware, and acknowledges only if that worked.
	go func() {
		const longestPublish = 5 * time.Minute
		select {
		case <-delivered.Acked():
			_ = r.finish(true)
		case <-delivered.Nacked():
		case <-time.After(longestPublish):
		}
		_ = r.finish(false)
	}()
	return nil
}

func (c *OnceConfig) handle(h message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	ctx := msg.Context()
	attempt, _ := ctx.Value(attemptKey{}).(*attemptContext)
	box, _ := ctx.Value(outboxKey{}).(*outbox)
	if attempt == nil && (box != nil || c.InTx) { // It could not tell how the attempt ends.
		return nil, Permanent(errors.New("with InTx, or inside Outputs, Once must come after Stack"))
	}
	id := c.ID(msg)
	if id == "" && !c.InTx {
		return h(msg)
	}
	run, err := c.begin(ctx, attempt, id)
	if run == nil {
		return nil, err
	}
	succeeded := false
	defer func() {
		if !succeeded {
			_ = run.finish(false)
		}
	}()
	if attempt != nil && !attempt.atEnd(func(unpublished []*message.Message, err error) error {
		return run.end(attempt.original, unpublished, err)
	}) {
		return nil, context.Canceled // The attempt was abandoned meanwhile.
	}
	msg.SetContext(context.WithValue(ctx, onceRunKey{}, run))

	outputs, err := callChecked(h, msg)
	switch {
	case err != nil:
		return nil, err
	case attempt == nil && msg.Metadata.Get(poisonedKey) != "":
		return outputs, nil
	case attempt == nil:
		_ = run.end(msg, outputs, nil) // Only a transaction's end can fail.
	case run.tx != nil && box != nil:
		box.redirect(func(usual message.Publisher) message.Publisher { return c.txPublisher(run.tx, usual) })
	}
	succeeded = true
	return outputs, nil
}

// begin returns no run for a message that is skipped.
func (c *OnceConfig) begin(ctx context.Context, attempt *attemptContext, id string) (*onceRun, error) {
	subscription, err := c.subscriptionOf(ctx, attempt)
	if err != nil {
		return nil, err
	}
	run := &onceRun{key: onceKey{storable(subscription), storable(id)}, outer: onceRunFrom(ctx)}
	for outer := run.outer; outer != nil; outer = outer.outer {
		if outer.key == run.key && !outer.over.Load() {
			return nil, Permanent(errors.New("Once is applied twice to this handler, and would wait for itself"))
		}
	}
	var handled bool
	if c.InTx {
		handled, err = c.transact(ctx, run)
	} else {
		handled, err = c.claim(ctx, run, attempt != nil)
	}
	switch {
	case errors.Is(err, errClaimed):
		return nil, err
	case err != nil:
		return nil, Transient(fmt.Errorf("cannot tell whether the message was handled before: %w", err))
	case handled:
		c.Logger.DebugContext(ctx, "skipped a message that was handled before", "subscription", run.key.subscription, "message_id", run.key.id)
		return nil, nil //nolint:nilnil // That is a skip.
	}
	return run, nil
}

func (c *OnceConfig) subscriptionOf(ctx context.Context, attempt *attemptContext) (string, error) {
	if attempt != nil {
		ctx = attempt.Context
	}
	if delivery := intake.From(ctx); delivery != nil {
		return delivery.Subscription().Queue, nil
	}
	if c.Group == "" {
		return "", Permanent(errors.New("OnceConfig.Group is required for messages that do not come from a Tailrace broker"))
	}
	return fmt.Sprintf("%q %q", c.Group, message.HandlerNameFromCtx(ctx)), nil
}

// storable replaces a name that is long, or not text, with its hash.
func storable(name string) string {
	const hashed = "sha256:"
	if driver.CheckName(name) == nil && !strings.HasPrefix(name, hashed) {
		return name
	}
	return fmt.Sprintf("%s%x", hashed, sha256.Sum256([]byte(name)))
}
