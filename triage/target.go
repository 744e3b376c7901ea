package triage

import (
	"cmp"
	"slices"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// target is a queue or a topic that a replay sends to.
type target struct {
	name  string
	topic bool
}

func (t target) compare(other target) int {
	return cmp.Or(cmp.Compare(t.name, other.name), cmp.Compare(t.destination().Kind, other.destination().Kind))
}

func (t target) destination() driver.Destination {
	if t.topic {
		return driver.Destination{Kind: driver.ToTopic, Subscription: driver.Subscription{Topic: t.name}}
	}
	return driver.Destination{Kind: driver.ToQueue, Subscription: driver.Subscription{Queue: t.name}}
}

// address fits a replayed letter to the target.
func (t target) address(letter *deadletter.Letter) {
	letter.Origin.TopicOnly, letter.Origin.Partition, letter.Origin.Offset = false, nil, nil
	if !t.topic {
		return
	}
	// Its counters name no subscription, so no route takes them for its own. They
	// still come back on a letter that another framework parks, and cap its replays.
	letter.Origin = deadletter.Origin{Topic: t.name}

	// A driver publishes to a topic as a producer would, so AMQP would act on these again.
	message := &letter.Message
	message.Properties.UserID, message.Properties.Expiration = "", ""
	message.Headers = slices.DeleteFunc(slices.Clone(message.Headers), func(header deadletter.Header) bool {
		_, isList := header.Value.([]any)
		return isList && (header.Name == "CC" || header.Name == "BCC")
	})
}
