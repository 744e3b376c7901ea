package deadletter

import (
	"regexp"
	"slices"
	"strings"
	"time"
)

// death is one entry of RabbitMQ's x-death header.
type death struct {
	queue       string
	reason      Reason
	count       int
	at          time.Time
	exchange    string
	routingKeys []string
	expiration  string
}

func isDeathHeader(name string) bool {
	return name == "x-death" || strings.HasPrefix(name, "x-first-death-") || strings.HasPrefix(name, "x-last-death-")
}

// readDeaths returns the entries of x-death, newest first.
func readDeaths(headers Headers) []death {
	value, _ := headers.Get("x-death")
	entries, _ := value.([]any)
	var deaths []death
	for _, entry := range entries {
		if table, ok := entry.(Headers); ok {
			deaths = append(deaths, readDeath(table))
		}
	}
	if len(deaths) > 2 {
		orderDeaths(deaths, headers)
	}
	return deaths
}

func readDeath(table Headers) death {
	d := death{
		queue:      table.Text("queue"),
		reason:     Unknown,
		count:      parseCounter(table.Text("count")),
		at:         parseTime(table.Text("time")),
		exchange:   table.Text("exchange"),
		expiration: table.Text("original-expiration"),
	}
	switch reason := Reason(table.Text("reason")); reason {
	case Rejected, Expired, MaxLen, DeliveryLimit:
		d.reason = reason
	default:
	}
	value, _ := table.Get("routing-keys")
	keys, _ := value.([]any)
	for _, key := range keys {
		d.routingKeys = append(d.routingKeys, Header{Value: key}.Text())
	}
	return d
}

// orderDeaths undoes RabbitMQ 3.10's shuffle: at each death it reverses the
// older entries. Times cannot do that alone, as they are whole seconds.
func orderDeaths(deaths []death, headers Headers) {
	queue, reason := headers.Text("x-first-death-queue"), Reason(headers.Text("x-first-death-reason"))
	first := slices.IndexFunc(deaths, func(d death) bool { return d.queue == queue && d.reason == reason })
	if first <= 0 || first == len(deaths)-1 {
		return
	}
	origin := deaths[first]
	const longestPath = 1000 // keeps a forged header from costing quadratic time
	for i := 1; i < min(len(deaths)-1, longestPath); i++ {
		slices.Reverse(deaths[i:])
	}
	// Repeated deaths shuffle further, and then only the origin's place is certain.
	older := slices.DeleteFunc(deaths[1:], func(d death) bool { return d.queue == origin.queue && d.reason == origin.reason })
	for i := 1 + len(older); i < len(deaths); i++ {
		deaths[i] = origin
	}
}

var retrySlot = regexp.MustCompile(`\.[0-9]+ms$`)

// withoutRetrySlots drops the passage through one of Tailrace's own delay
// queues, which RabbitMQ records as a death.
func withoutRetrySlots(deaths []death, subscription string) []death {
	return slices.DeleteFunc(deaths, func(d death) bool {
		return d.reason == Expired && d.queue != subscription && retrySlot.MatchString(d.queue)
	})
}

// foldDeaths adds deaths, which are newer than anything in the letter, to it.
// origin is the death that shows how the producer addressed the message.
func (l *Letter) foldDeaths(deaths []death, origin death) {
	if l.Origin.Queue == "" {
		l.Origin = Origin{Queue: origin.queue, Exchange: origin.exchange, RoutingKeys: origin.routingKeys}
		if len(origin.routingKeys) > 0 {
			l.Message.Properties.Exchange, l.Message.Properties.RoutingKey = origin.exchange, origin.routingKeys[0]
		}
	}
	if l.Message.Properties.Expiration == "" {
		l.Message.Properties.Expiration = origin.expiration
	}
	if l.FirstFailedAt.IsZero() {
		l.FirstFailedAt = origin.at
	}
	l.LastFailedAt = time.Time{}
	if deaths[0].count == 1 {
		l.LastFailedAt = deaths[0].at
	}
	for _, d := range deaths {
		if d.reason == Rejected && d.queue == l.Origin.Queue {
			l.Attempts = min(l.Attempts+Count(d.count), maxCounterValue)
		}
	}
	l.addToHistory(deaths)
}

func (l *Letter) addToHistory(deaths []death) {
	events := make([]Event, len(deaths))
	for i, d := range deaths {
		events[i] = Event{Kind: EventDeath, At: d.at, Queue: d.queue, Reason: d.reason, Count: d.count}
	}
	l.History = append(events, l.History...)
}

// originalDeath returns the death in the queue where the message failed. That is
// the first one, unless the first was a delay on its way there: replaying to a
// delay queue would send it to every subscriber again.
func originalDeath(deaths []death, headers Headers, parkedFor string) death {
	if d, found := deathIn(deaths, parkedFor); found {
		return d
	}
	first, found := deathIn(deaths, headers.Text("x-first-death-queue"))
	if !found {
		first = deaths[len(deaths)-1]
	}
	for _, d := range slices.Backward(deaths) {
		if first.reason == Expired && d.reason != Expired {
			return d
		}
	}
	return first
}

// deathIn returns the oldest death in a queue.
func deathIn(deaths []death, queue string) (death, bool) {
	for _, d := range slices.Backward(deaths) {
		if d.queue == queue {
			return d, true
		}
	}
	return death{}, false
}
