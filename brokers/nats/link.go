package nats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// reconnectPatience is how long a call waits for the client to connect again.
const reconnectPatience = 2 * time.Second

var (
	errDisconnected = errors.New("the connection to NATS is lost")
	errNoAnswer     = errors.New("no answer from NATS")
)

// connector keeps a connection, which the client restores by itself.
type connector struct {
	name string
	// dial tries so many hosts in turn. It is nil if the connection is the caller's.
	dial  func() (*nats.Conn, error)
	hosts int
	conn  *nats.Conn
}

// connected waits a little for a live connection. One goroutine calls it at a time.
func (c *connector) connected(ctx context.Context) (*nats.Conn, error) {
	if c.conn == nil || c.conn.IsClosed() { // The client also closes it on errors that it does not know.
		if c.dial == nil {
			return nil, driver.ErrClosed
		}
		if err := c.redial(ctx); err != nil {
			return nil, err
		}
	}
	restored := c.conn.StatusChanged(nats.CONNECTED)
	defer c.conn.RemoveStatusListener(restored)
	if !c.conn.IsConnected() {
		select {
		case <-restored:
		case <-time.After(reconnectPatience):
			return nil, errDisconnected
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return c.conn, nil
}

// redial returns when ctx ends, which the client's dial does not.
func (c *connector) redial(ctx context.Context) error {
	type outcome struct {
		conn *nats.Conn
		err  error
	}
	dialled := make(chan outcome)
	go func() {
		conn, err := c.dial()
		select {
		case dialled <- outcome{conn, err}:
		case <-ctx.Done():
			conn.Close() // It may be nil.
		}
	}()
	select {
	case result := <-dialled:
		c.conn = result.conn
		return result.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// link is one unbroken stretch of a connection. Whatever is in flight ends with it.
type link struct {
	conn   *nats.Conn
	js     jetstream.JetStream
	config Config
	// api starts the subjects of JetStream's requests, and inbox those of the answers to exchange.
	api, inbox string
	alive      context.Context //nolint:containedctx // It is the link's lifetime.
	ended      chan struct{}
	targets    targets

	mu        sync.Mutex
	asked     uint64
	questions map[uint64]question
}

func newLink(open context.Context, conn *nats.Conn, config Config) (_ *link, err error) {
	l := &link{conn: conn, config: config, api: jetstream.DefaultAPIPrefix, inbox: conn.NewInbox() + ".", ended: make(chan struct{}), questions: map[uint64]question{}}
	if config.Domain != "" {
		l.api = "$JS." + config.Domain + ".API."
	}
	if l.js, err = jetstream.NewWithAPIPrefix(conn, l.api, jetstream.WithDefaultTimeout(answerTimeout)); err != nil {
		return nil, err
	}
	answers, err := l.subscribe(l.inbox+"*", l.onAnswer)
	if err != nil {
		return nil, err
	}
	broken := conn.StatusChanged(nats.RECONNECTING, nats.DISCONNECTED, nats.CLOSED)
	alive, end := context.WithCancelCause(open)
	l.alive = alive
	go func() {
		defer close(l.ended)
		if conn.IsConnected() {
			select {
			case <-broken:
			case <-open.Done():
			}
		}
		end(errDisconnected)
		conn.RemoveStatusListener(broken)
		_ = answers.Unsubscribe() // It fails only on a closed connection.
		l.targets.clear()
	}()
	return l, nil
}

// subscribe never drops a message: whoever asks for them bounds their number.
func (l *link) subscribe(subject string, receive nats.MsgHandler) (*nats.Subscription, error) {
	subscription, err := l.conn.Subscribe(subject, receive)
	if err != nil {
		return nil, err
	}
	return subscription, subscription.SetPendingLimits(-1, -1)
}

// bound returns a context that also ends with the link, and when the server denies a right that it needs.
// It says so only out of band, and the call would otherwise wait for its deadline.
func (l *link) bound(ctx context.Context) (_ context.Context, cancel func()) {
	ctx, end := context.WithCancelCause(ctx)
	unlink, before := context.AfterFunc(l.alive, func() { end(context.Cause(l.alive)) }), l.conn.LastError()
	go func() {
		for tick := time.Tick(250 * time.Millisecond); ctx.Err() == nil; {
			select {
			case <-tick:
				if err := l.conn.LastError(); !errors.Is(err, before) && (denies(err, "$JS.") || denies(err, ownSubjects)) {
					end(err)
				}
			case <-ctx.Done():
			}
		}
	}()
	return ctx, func() {
		unlink()
		end(nil)
	}
}

// denies matches the refusal of a publish to a subject with the prefix.
func denies(err error, prefix string) bool {
	return errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), `for Publish to "`+prefix)
}

// question is a request that waits for its answer.
type question struct {
	batch *batch
	index int
}

// batch is one call of exchange. The link's mutex guards it.
type batch struct {
	errs []error
	open int
	done chan struct{}
}

// answerTimeout bounds the wait for answers, which a cluster drops while it elects a leader.
const answerTimeout = 10 * time.Second

// exchange sends a request to JetStream for each of errs, in order and without waiting between them, and records
// their outcomes there. build may use one message for all, and returns nil to skip one.
func (l *link) exchange(ctx context.Context, errs []error, build func(i int) *nats.Msg) {
	b := &batch{errs: errs, open: len(errs), done: make(chan struct{})}
	l.mu.Lock()
	first := l.asked
	l.asked += uint64(len(errs))
	for i := range errs {
		l.questions[first+uint64(i)] = question{b, i}
	}
	l.mu.Unlock()
	var failure error
	reply := append(make([]byte, 0, 64), l.inbox...)
	for i := range errs {
		number := first + uint64(i)
		if request := build(i); request == nil {
			l.conclude(number, errs[i])
		} else if failure == nil {
			request.Reply = string(strconv.AppendUint(reply, number, 36))
			failure = l.conn.PublishMsg(request)
		}
	}
	if failure == nil && len(errs) > 0 {
		timeout := time.NewTimer(answerTimeout)
		defer timeout.Stop()
		select {
		case <-b.done:
			return
		case <-timeout.C:
			if failure = l.conn.LastError(); !denies(failure, "") {
				failure = errNoAnswer
			}
		case <-ctx.Done():
			failure = fmt.Errorf("%w: %w", errNoAnswer, context.Cause(ctx))
		case <-l.alive.Done():
			failure = context.Cause(l.alive)
		}
	} else if errors.Is(failure, nats.ErrReconnectBufExceeded) {
		failure = errDisconnected
	}
	for i := range errs {
		l.conclude(first+uint64(i), failure)
	}
}

func (l *link) conclude(number uint64, outcome error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if q, open := l.questions[number]; open {
		delete(l.questions, number)
		q.batch.errs[q.index] = outcome
		if q.batch.open--; q.batch.open == 0 {
			close(q.batch.done)
		}
	}
}

func (l *link) onAnswer(answer *nats.Msg) {
	number, err := strconv.ParseUint(answer.Subject[len(l.inbox):], 36, 64)
	if err != nil {
		return
	}
	// This is how the server writes a plain confirm.
	if text := string(answer.Data); strings.HasPrefix(text, `{"stream":"`) && strings.Contains(text, `"seq":`) && strings.Count(text, ",") == 1 {
		l.conclude(number, nil)
		return
	}
	var body struct {
		Error     *jetstream.APIError `json:"error"`
		Stream    string              `json:"stream"`
		Duplicate bool                `json:"duplicate"`
		Success   bool                `json:"success"`
	}
	switch {
	case statusOf(answer) == statusNoResponders:
		l.conclude(number, nats.ErrNoResponders)
	case json.Unmarshal(answer.Data, &body) != nil: // A plain subscriber of the subject has replied.
	case body.Error != nil && body.Error.ErrorCode != 0:
		l.conclude(number, body.Error)
	case body.Duplicate:
		l.conclude(number, errors.New("the stream dropped it as a duplicate"))
	case body.Stream != "" || body.Success && strings.Contains(string(answer.Data), "stream_msg_delete_response"):
		l.conclude(number, nil)
	}
}

// The statuses with which the server answers in place of a message.
const (
	statusNoMessages   = "404"
	statusExpired      = "408"
	statusConflict     = "409"
	statusNoResponders = "503"
)

func statusOf(answer *nats.Msg) string {
	if answer.Reply != "" || len(answer.Data) > 0 {
		return ""
	}
	return answer.Header.Get("Status")
}

func statusError(answer *nats.Msg) error {
	if statusOf(answer) == statusNoResponders {
		return nats.ErrNoResponders
	}
	return fmt.Errorf("NATS answered %s %s", statusOf(answer), answer.Header.Get("Description"))
}

func hasCode(err error, code jetstream.ErrorCode) bool {
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	return refused && refusal.ErrorCode == code
}
