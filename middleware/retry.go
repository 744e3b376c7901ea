package middleware

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/telemetry"
)

// RetryConfig configures Retry. The zero value is valid.
type RetryConfig struct {
	Policy RetryPolicy
	// Rules classify errors, after marks and before the built-in rules.
	Rules []Rule
	// Queue and BusinessID are as in [Config].
	Queue      func(topic string) string
	BusinessID func(*message.Message) string
	OnRetry    Hook
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Retry runs the handler again after a transient error, each time on a fresh
// copy of the message. A message from a Tailrace broker waits in that broker,
// durably, unless it must keep its order; any other waits in place. Retry returns the last error when it gives
// up, so [Poison] belongs outside it.
func Retry(config RetryConfig) (message.HandlerMiddleware, error) {
	if err := cmp.Or(config.Policy.Validate(), validateRules(config.Rules)); err != nil {
		return nil, err
	}
	config.Policy = config.Policy.withDefaults()
	config.Logger = cmp.Or(config.Logger, slog.Default())
	r := &retrier{RetryConfig: config, stockTopics: stockTopics{queueOf: config.Queue}}
	return func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			return r.handle(h, r.resume(msg.Context(), msg))
		}
	}, nil
}

type retrier struct {
	RetryConfig
	stockTopics
}

func (r *retrier) handle(h message.HandlerFunc, j *journey) ([]*message.Message, error) {
	if j.abandoned == nil {
		if postponed, err := r.waitUntilDue(j); postponed || err != nil {
			return nil, err
		}
	}
	for {
		var outputs []*message.Message
		failure := j.abandoned
		if j.abandoned = nil; failure == nil {
			if err := r.admit(j); err != nil {
				return nil, err
			}
			outputs, failure = r.attempt(h, j)
		}
		if failure != nil && isClaimed(failure) {
			if again, err := r.putOff(j); !again {
				return nil, err
			}
			continue
		}
		outcome, wait := r.judge(j, failure)
		switch {
		case outcome == telemetry.Handled:
			j.recycle()
			return outputs, nil
		case outcome == telemetry.Interrupted:
			return nil, errInterrupted
		case outcome == telemetry.Parked:
			return nil, finalError{j}
		case j.waitsInBroker():
			return nil, r.waitInBroker(j, wait)
		}
		j.remember()
		r.announce(j, wait)
		if err := waitInPlace(j); err != nil {
			return nil, err
		}
	}
}

func (r *retrier) admit(j *journey) error {
	if j.delivery == nil {
		return nil
	}
	switch err := j.delivery.Admit(); {
	case errors.Is(err, intake.ErrKillsProcess):
		j.identify(r.BusinessID)
		j.traced = j.telemetry.Resume(j.ctx, &j.letter)
		j.failByCrashes(err)
		return finalError{j}
	case err != nil:
		return errInterrupted
	default:
		return nil
	}
}

func (r *retrier) attempt(h message.HandlerFunc, j *journey) ([]*message.Message, error) {
	if j.traced, j.span = j.telemetry.BeginAttempt(j.ctx, &j.letter); j.span.IsRecording() {
		j.identify(r.BusinessID)
	}
	return runAttempt(j.traced, h, j, r.Policy.MaxAttempts)
}

// judge ends an attempt, and decides what comes next.
func (r *retrier) judge(j *journey, err error) (outcome telemetry.Outcome, wait time.Duration) {
	if err != nil && j.interrupted() {
		j.span.End(telemetry.Interrupted, 0, nil)
		return telemetry.Interrupted, 0
	}

	number := int(j.letter.Attempts) + 1
	var verdict Verdict
	outcome = telemetry.Handled
	if err != nil {
		j.identify(r.BusinessID)
		verdict, outcome = j.fail(err, r.Rules), telemetry.Parked
		if verdict.Class == deadletter.ClassTransient && number < r.Policy.MaxAttempts {
			outcome, wait = telemetry.Retried, r.schedule(j, verdict)
		}
	}
	if j.delivery != nil {
		j.delivery.Observe(number, verdict.Class)
	}
	j.span.End(outcome, wait, j)
	return outcome, wait
}

func (r *retrier) schedule(j *journey, verdict Verdict) time.Duration {
	round := func(wait time.Duration) time.Duration { return wait }
	if j.waitsInBroker() {
		round = j.delivery.RoundDelay
	}
	var wait time.Duration
	if verdict.RetryAfter > 0 {
		wait = round(min(verdict.RetryAfter, longestWait))
	} else {
		wait = r.Policy.waitAfter(int(j.letter.Attempts), round)
	}
	j.letter.RetryAt = j.letter.LastFailedAt.Add(wait)
	j.letter.History[0].RetryAt = j.letter.RetryAt
	return wait
}

func (r *retrier) waitInBroker(j *journey, wait time.Duration) error {
	ctx, cancel := storeContext(j.ctx)
	defer cancel()
	switch err := j.delivery.Retry(ctx, &j.letter, wait); {
	case errors.Is(err, intake.ErrNoRoom):
		return finalError{j}
	case err != nil:
		return errInterrupted
	}
	r.announce(j, wait)
	return nil
}

func waitInPlace(j *journey) error {
	sleep := func(ctx context.Context) bool { return intake.Sleep(ctx, time.Until(j.letter.RetryAt)) }
	switch {
	case j.delivery != nil:
		if j.delivery.Idle(max(1, int(j.letter.Attempts)), sleep) {
			return nil
		}
		return errInterrupted
	case sleep(j.ctx):
		return nil
	case j.interrupted():
		return errInterrupted
	default: // A deadline from outside covers all attempts, and has passed.
		return finalError{j}
	}
}

func (r *retrier) announce(j *journey, wait time.Duration) {
	j.report(r.Logger, slog.LevelInfo, "retrying", r.OnRetry, slog.Duration("wait", wait))
}

// clockSlack is the earliness that is cheaper to sleep off than to send back.
const clockSlack = 50 * time.Millisecond

// waitUntilDue keeps a retry from running early, as when its broker has no
// delay as long as its wait, or the outage guard has put it off.
func (r *retrier) waitUntilDue(j *journey) (postponed bool, err error) {
	if j.delivery == nil {
		return false, nil
	}
	if j.recall(); j.delivery.Postpone > 0 {
		j.letter.RetryAt = time.Now().UTC().Add(j.delivery.Postpone)
	}
	if j.letter.RetryAt.IsZero() {
		return false, nil
	}
	switch early := time.Until(j.letter.RetryAt); {
	case early <= 0 || early > 2*longestWait: // The latter is forged.
	case j.delivery.InPlace():
		return false, waitInPlace(j)
	case early <= clockSlack:
		intake.Sleep(j.ctx, early)
	default:
		return sendBack(j, early)
	}
	return false, nil
}

// sendBack has a message wait in its broker until RetryAt, with no attempt spent.
func sendBack(j *journey, wait time.Duration) (sent bool, err error) {
	withholdMark(j.ctx)
	j.delivery.FreeWorker()
	switch err := j.delivery.Retry(j.ctx, &j.letter, wait); {
	case errors.Is(err, intake.ErrNoRoom):
		return false, waitInPlace(j)
	case err != nil:
		return false, errInterrupted
	}
	return true, nil
}

// putOff waits for another delivery of the message to end, and reports whether to try again here.
func (r *retrier) putOff(j *journey) (again bool, err error) {
	j.span.End(telemetry.Interrupted, 0, nil)
	j.letter.RetryAt = time.Now().UTC().Add(claimedWait)
	if j.waitsInBroker() {
		sent, err := sendBack(j, claimedWait)
		return !sent && err == nil, err
	}
	err = waitInPlace(j)
	if _, expired := errors.AsType[finalError](err); expired && len(j.letter.History) == 0 {
		j.fail(errClaimed, nil) // A letter needs a failure.
	}
	return err == nil, err
}
