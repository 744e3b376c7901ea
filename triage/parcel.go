package triage

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"

	"github.com/tailrace-go/tailrace/brokers"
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

// park returns the part of the parcel that the queue confirmed, and the first error.
func (p *parcel) park(ctx context.Context, broker *brokers.Broker, queue string) (stored parcel, err error) {
	if len(p.messages) == 0 {
		return *p, nil
	}
	ctx, cancel := steady(ctx)
	defer cancel()
	errs := broker.Driver().Send(ctx, toParking(queue), p.messages)
	if errs == nil {
		return *p, nil
	}
	for i, failure := range errs {
		if failure == nil {
			stored.add(p.indexes[i], &p.messages[i], p.letters[i])
		} else {
			err = cmp.Or(err, fmt.Errorf("%s did not store letter %s in %q: %w", broker, p.letters[i].ID, queue, failure))
		}
	}
	return stored, err
}
