package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/deadletter"
)

// longestPull is how long a pull waits at the server, which then says so. That is the consumer's sign of life.
const longestPull = 2500 * time.Millisecond

// source is one consumer of a stream. It writes its own pulls, as the client's
// bound what is buffered rather than what is unsettled, and cannot change their size.
type source struct {
	link  *link
	info  *jetstream.ConsumerInfo
	index uint64
	pulse time.Duration
	// subject is set for the topic's consumer, and unparks if that topic is a parking queue which it empties.
	subject string
	unparks bool

	// inbox belongs to whoever holds the stream's writing lock.
	inbox *nats.Subscription

	// The stream's mutex guards these. asked is how many messages its pulls may still bring.
	asked, backlog int
	askedAt        time.Time
	heard          bool
	lastReceipt    string
}

func newSource(l *link, info *jetstream.ConsumerInfo, index int) *source {
	lease := info.Config.AckWait
	for _, wait := range info.Config.BackOff {
		lease = min(lease, wait)
	}
	return &source{link: l, info: info, index: uint64(index), pulse: max(lease/4, time.Millisecond)} //nolint:gosec // There are three.
}

func worthAPull(window int) int { return max(1, window/4) }

// plan returns how many messages to pull now, and counts them as asked for.
func (s *source) plan(window, held int) int {
	free := window - held
	if s.subject == "" { // It is mostly empty, and a large pull that waits there could double the window.
		free = min(free, max(1, s.backlog))
	}
	n := free - s.asked
	if n <= 0 || s.asked > 0 && n < worthAPull(window) {
		return 0
	}
	n = min(n, cmp.Or(s.info.Config.MaxRequestBatch, math.MaxInt))
	s.asked, s.askedAt = s.asked+n, time.Now()
	return n
}

func (s *source) pull(n int, receive nats.MsgHandler) (err error) {
	if s.inbox == nil {
		if s.inbox, err = s.link.subscribe(s.link.conn.NewInbox(), receive); err != nil {
			return err
		}
	}
	expires := min(longestPull, cmp.Or(s.info.Config.MaxRequestExpires, longestPull))
	return s.link.conn.PublishRequest(s.link.pullSubject(s.info), s.inbox.Subject, fmt.Appendf(nil, `{"batch":%d,"expires":%d}`, n, expires))
}

func (l *link) pullSubject(consumer *jetstream.ConsumerInfo) string {
	return l.api + "CONSUMER.MSG.NEXT." + consumer.Stream + "." + consumer.Name
}

// cancelPulls leaves their inbox, which is the only way, and waits for what was on its way there.
func (s *source) cancelPulls(ctx context.Context) error {
	inbox := s.inbox
	if s.inbox = nil; inbox == nil {
		return nil
	}
	if ctx.Err() != nil {
		return errors.Join(ctx.Err(), inbox.Unsubscribe())
	}
	closed := make(chan struct{})
	inbox.SetClosedHandler(func(string) { close(closed) })
	if err := inbox.Drain(); err != nil {
		return err
	}
	select {
	case <-closed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *source) pass(v verdict) error {
	if s.unparks && v.body == verdictAck {
		removal := s.link.removal(s.info.Stream, v.tag>>sourceBits)
		removal.Reply = s.link.inbox + "-" // The API wants one. A letter that stays is handled, and not lost.
		if err := s.link.conn.PublishMsg(removal); err != nil {
			return err
		}
	}
	return s.link.conn.Publish(v.subject, []byte(v.body))
}

func (s *source) envelope(msg *nats.Msg) deadletter.Envelope {
	if s.subject == "" {
		dropControl(msg.Header)
	}
	message := toEnvelope(msg.Header, msg.Data)
	if s.subject != "" && msg.Subject != s.subject { // It came by a wildcard.
		message.Properties.RoutingKey = cmp.Or(message.Properties.RoutingKey, msg.Subject)
	}
	return message
}

func (s *source) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	now, err := s.link.consumer(ctx, s.info.Stream, s.info.Name)
	if err == nil && !now.Created.Equal(s.info.Created) {
		return fmt.Errorf("the consumer %q was replaced", s.info.Name)
	}
	return err
}

// receipt is what the subject that settles a delivery says of it.
type receipt struct {
	deliveries, sequence, number uint64
	// backlog counts the messages after it.
	backlog int
}

// The subject is $JS.ACK.stream.consumer and then five numbers. Its second form has two more tokens before the stream.
const (
	receiptNumbers = 5
	shortReceipt   = 4 + receiptNumbers
	longReceipt    = 6 + receiptNumbers
)

// numbersOf returns the subject from its first number on.
func numbersOf(subject string) string {
	skip := longReceipt - receiptNumbers
	if strings.Count(subject, ".") == shortReceipt-1 {
		skip = shortReceipt - receiptNumbers
	}
	for range skip {
		_, subject, _ = strings.Cut(subject, ".")
	}
	return subject
}

func readReceipt(subject string) (_ receipt, valid bool) {
	var numbers [receiptNumbers]uint64
	text := numbersOf(subject)
	for i := range numbers {
		var token string
		var err error
		token, text, _ = strings.Cut(text, ".")
		if numbers[i], err = strconv.ParseUint(token, 10, 64); err != nil {
			return receipt{}, false
		}
	}
	return receipt{numbers[0], numbers[1], numbers[2], int(min(numbers[4], math.MaxInt32))}, true
}

// receiptFor names a delivery that this client has not received.
func receiptFor(consumer *jetstream.ConsumerInfo, sequence uint64) string {
	return fmt.Sprintf("$JS.ACK.%s.%s.1.%d.%d.0.0", consumer.Stream, consumer.Name, sequence, consumer.Delivered.Consumer)
}

// probeConsumer checks the rights to pull and to acknowledge, without which nothing would arrive, or everything again and again.
func (l *link) probeConsumer(ctx context.Context, consumer *jetstream.ConsumerInfo) error {
	_, err := l.conn.RequestWithContext(ctx, l.pullSubject(consumer), []byte("{")) // The server refuses it as malformed.
	if err == nil {
		if err = l.awaitVerdicts(ctx, receiptFor(consumer, 1)); errors.Is(err, nats.ErrNoResponders) {
			return nil
		}
	}
	return err
}

// awaitVerdicts returns once a consumer has read the verdicts sent so far. It answers
// them in order, and one that it does not know has no effect.
func (l *link) awaitVerdicts(ctx context.Context, receipt string) error {
	_, err := l.conn.RequestWithContext(ctx, receipt, []byte("?"))
	return err
}
