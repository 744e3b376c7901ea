package nats

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	holdLifetime = 15 * time.Second
	// holdPatience outlasts the hold of a scan that was killed.
	holdPatience = holdLifetime + 5*time.Second
)

// hold is a scan's sole right to take a parking queue's letters. It is a message that
// expires, and that is written only if the subject's last one is none, or the holder's own.
type hold struct {
	link     *link
	journal  jetstream.Stream
	subject  string
	sequence uint64

	kept    context.Context //nolint:containedctx // It is the hold's lifetime.
	end     context.CancelCauseFunc
	stopped chan struct{}
}

func (l *link) takeHold(ctx context.Context, queue string) (_ *hold, err error) {
	h := &hold{link: l, subject: holdSubject(queue), stopped: make(chan struct{})}
	if h.journal, err = l.ensureJournal(ctx); err != nil {
		return nil, err
	}
	err = l.do(ctx, func(ctx context.Context) error {
		return intake.AwaitHold(ctx, queue, holdPatience, func() (bool, error) {
			if err := h.write(ctx); !isTaken(err) {
				return true, err
			}
			return false, nil
		})
	})
	if err != nil {
		return nil, err
	}
	h.kept, h.end = context.WithCancelCause(l.alive)
	go h.renew()
	return h, nil
}

func isTaken(err error) bool {
	return hasCode(err, jetstream.JSErrCodeStreamWrongLastSequence) || hasCode(err, jetstream.JSErrCodeStreamWrongLastSequenceConstant)
}

// write is not cut short by the caller, who would then not know of a hold that it has.
func (h *hold) write(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), holdLifetime/2)
	defer cancel()
	defer context.AfterFunc(h.link.alive, cancel)()
	confirm, err := h.link.js.PublishMsg(ctx, &nats.Msg{Subject: h.subject, Header: nats.Header{jetstream.MsgRollup: {jetstream.MsgRollupSubject}}},
		jetstream.WithExpectLastSequencePerSubject(h.sequence), jetstream.WithMsgTTL(holdLifetime))
	if err == nil {
		h.sequence = confirm.Sequence
	}
	return err
}

func (h *hold) renew() {
	defer close(h.stopped)
	for intake.Sleep(h.kept, holdLifetime/5) {
		if err := h.write(h.kept); err != nil {
			h.end(fmt.Errorf("lost the hold on the parking queue: %w", err))
		}
	}
}

func (h *hold) lost() error { return context.Cause(h.kept) }

func (h *hold) release() {
	h.end(errors.New("the hold is released"))
	<-h.stopped
	ctx, cancel := context.WithTimeout(h.link.alive, answerTimeout)
	defer cancel()
	_ = h.journal.DeleteMsg(ctx, h.sequence) // It expires otherwise.
}
