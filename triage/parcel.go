package triage

import (
	"context"
	"fmt"
	"hash/maphash"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// letterKey stands for a letter in a plan, where a million of them must fit.
type letterKey uint64

var keySeed = maphash.MakeSeed()

// keyOf covers what a plan decides by, as well as the id, which a producer can forge.
func keyOf(l *deadletter.Letter) letterKey {
	return letterKey(maphash.Comparable(keySeed, struct {
		id, messageID, origin, failure string
		reason                         deadletter.Reason
		replays                        int
		inferred, topicOnly            bool
	}{l.ID, l.MessageID, l.Origin.Queue, l.Error.Message, l.Reason, l.Replays, l.Origin.Inferred, l.Origin.TopicOnly}))
}

// parcel is some of a page's messages.
type parcel struct {
	indexes  []int
	messages []deadletter.Envelope
	letters  []ChangedLetter
}

func (p *parcel) add(index int, message *deadletter.Envelope, letter ChangedLetter) {
	p.indexes, p.messages, p.letters = append(p.indexes, index), append(p.messages, *message), append(p.letters, letter)
}

// send returns the part of the parcel that the broker confirmed, and the first letter that it did not, with its error.
func (p *parcel) send(ctx context.Context, broker *brokers.Broker, to driver.Destination) (stored parcel, refused ChangedLetter, err error) {
	if len(p.messages) == 0 {
		return *p, refused, nil
	}
	ctx, cancel := steady(ctx)
	defer cancel()
	errs := broker.Driver().Send(ctx, to, p.messages)
	if errs == nil {
		return *p, refused, nil
	}
	for i, failure := range errs {
		if failure == nil {
			stored.add(p.indexes[i], &p.messages[i], p.letters[i])
		} else if err == nil {
			refused, err = p.letters[i], failure
		}
	}
	return stored, refused, err
}

// park is send to a parking queue.
func (p *parcel) park(ctx context.Context, broker *brokers.Broker, queue string) (parcel, error) {
	stored, refused, err := p.send(ctx, broker, toParking(queue))
	if err != nil {
		err = fmt.Errorf("%s did not store letter %s in %q: %w", broker, refused.ID, queue, err)
	}
	return stored, err
}
