package nats

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	pageMessages = 1000
	pageBytes    = 8 << 20
	// readerLifetime is how long the server keeps a reader's consumer that is not used.
	readerLifetime = 30 * time.Second
	tidyTime       = 3 * time.Second
)

var errGap = errors.New("a message went missing on its way")

// stored is a message in its stream.
type stored struct {
	sequence uint64
	header   nats.Header
	data     []byte
}

// reader passes over a subject in pages, through a consumer that acknowledges nothing.
type reader struct {
	link     *link
	consumer *jetstream.ConsumerInfo
	inbox    *nats.Subscription
	arrivals chan *nats.Msg
	// received counts the deliveries, which the server numbers too.
	received uint64
}

func readerBlueprint(subject string, first uint64) jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		FilterSubject: subject, DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: first,
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: readerLifetime,
	}
}

func (l *link) read(ctx context.Context, from place, first uint64) (*reader, error) {
	r := &reader{link: l, arrivals: make(chan *nats.Msg, pageMessages+1)}
	return r, l.insist(ctx, func(ctx context.Context) error {
		consumer, err := from.stream.CreateConsumer(ctx, readerBlueprint(from.subject, first))
		if err != nil {
			return err
		}
		r.consumer = consumer.CachedInfo()
		r.inbox, err = l.conn.ChanSubscribe(l.conn.NewInbox(), r.arrivals)
		return err
	})
}

// ask requests the next page, of what is there now.
func (r *reader) ask() error {
	bytes := pageBytes + r.link.conn.MaxPayload()
	return r.link.conn.PublishRequest(r.link.pullSubject(r.consumer), r.inbox.Subject,
		fmt.Appendf(nil, `{"batch":%d,"max_bytes":%d,"no_wait":true}`, pageMessages, bytes))
}

// page returns what ask requested. It has no gap, even with an error.
func (r *reader) page(ctx context.Context) (page []stored, err error) {
	silence := time.NewTimer(answerTimeout)
	defer silence.Stop()
	for heard := 0; len(page) < pageMessages; {
		select {
		case msg := <-r.arrivals:
			if status := statusOf(msg); status == statusNoMessages || status == statusExpired ||
				status == statusConflict && msg.Header.Get("Nats-Pending-Messages") != "" && len(page) > 0 {
				return page, nil
			} else if status != "" {
				return page, statusError(msg)
			}
			about, _ := readReceipt(msg.Reply)
			if r.received++; about.number != r.received {
				return page, errGap
			}
			page = append(page, stored{about.sequence, msg.Header, msg.Data})
		case <-silence.C:
			if heard == len(page) {
				return page, errNoAnswer
			}
			heard = len(page)
			silence.Reset(answerTimeout)
		case <-r.link.alive.Done():
			return page, context.Cause(r.link.alive)
		case <-ctx.Done():
			return page, ctx.Err()
		}
	}
	return page, nil
}

func (r *reader) close() {
	_ = r.inbox.Unsubscribe() // It fails only on a closed connection.
	r.link.dropConsumer(r.consumer)
}

// dropConsumer tidies up. The server does so too, later.
func (l *link) dropConsumer(consumer *jetstream.ConsumerInfo) {
	ctx, cancel := context.WithTimeout(l.alive, tidyTime)
	defer cancel()
	_ = l.js.DeleteConsumer(ctx, consumer.Stream, consumer.Name)
}
