package deadletter

import (
	"cmp"
	"strings"
	"time"
)

// Read describes a message that was found in the named parking queue.
func Read(message Envelope, parkedIn string) Letter {
	letter, own := readOwn(message.Headers)
	deaths := readDeaths(message.Headers)
	foreign := findForeign(&message, parkedIn)
	if own {
		deaths = withoutRetrySlots(deaths, letter.Origin.Queue)
		if len(foreign) > 0 && !foreign[0].follows(&letter, deaths, parkedIn) {
			foreign = nil
		}
		// Counters that a consumer copied into its output describe another message.
		if _, diedThere := deathIn(deaths, letter.Origin.Queue); letter.Reason == "" && len(deaths) > 0 && !diedThere && len(foreign) == 0 {
			letter = Letter{}
		}
	}
	letter.setMessage(message)
	letter.RetryAt = time.Time{}
	if len(foreign) > 0 {
		deaths = letter.foldForeign(&message, foreign, deaths, parkedIn)
	}

	parkedFor, conventional := originByName(parkedIn)
	switch {
	case len(deaths) > 0:
		letter.foldDeaths(deaths, originalDeath(deaths, message.Headers, parkedFor))
		letter.Reason, letter.Dialect = deaths[0].reason, DialectRabbitMQ
	case letter.Reason == "":
		letter.Reason = Unknown
	}
	if letter.Dialect == "" {
		letter.Dialect = DialectUnknown
	}
	if conventional && letter.Origin.Queue == "" {
		letter.Origin.Queue, letter.Origin.Inferred = parkedFor, true
	}
	if letter.ID == "" {
		letter.ID = message.Fingerprint()
	}
	return letter
}

// Resume describes a message that the named subscription has just received:
// the attempts spent on it there so far, and their history. Counters from
// other subscriptions mean nothing, and are dropped.
func Resume(message Envelope, subscription string) (letter Letter) {
	if !message.Headers.has(IsBookkeeping) {
		letter.Message, letter.MessageID, letter.Origin.Queue = message, message.MessageID(), subscription
		letter.TraceID = traceID(message.Headers.Text("traceparent"))
		return letter
	}
	letter, own := readOwn(message.Headers)
	deaths := readDeaths(message.Headers)
	if own {
		deaths = withoutRetrySlots(deaths, letter.Origin.Queue)
	}
	if letter.Origin.Queue != subscription {
		letter = Letter{}
	}
	letter.setMessage(message)
	if letter.Reason != "" { // moved back from the parking queue by some other tool
		letter = letter.Replayed(time.Time{})
	}
	if origin, diedHere := deathIn(deaths, subscription); diedHere {
		letter.foldDeaths(deaths, origin)
	} else if len(deaths) > 0 {
		letter.addToHistory(deaths)
	}
	letter.ID, letter.Origin.Queue = "", subscription
	return letter
}

// Replayed returns the letter as it goes back to its origin: with its history,
// a full set of attempts, and one more replay counted.
func (l *Letter) Replayed(at time.Time) Letter {
	replayed := *l
	replayed.ID, replayed.Reason, replayed.Attempts, replayed.RetryAt = "", "", 0, time.Time{}
	replayed.Error.Stack, replayed.FailureHeaders = "", nil
	replayed.Origin.Inferred = false
	replayed.Replays++
	replayed.Traceparent = ""
	event := Event{Kind: EventReplay, At: at.UTC(), Queue: l.Origin.Queue}
	if context := cmp.Or(l.Traceparent, l.Message.Headers.Text("traceparent")); traceID(context) != "" {
		event.Traceparent = context[:traceparentBytes]
	}
	replayed.History = append([]Event{event}, l.History...)
	return replayed
}

func (l *Letter) setMessage(message Envelope) {
	l.Message = message
	l.Message.Headers = message.Headers.Without(IsBookkeeping)
	l.MessageID = message.MessageID()
	l.TraceID = traceID(cmp.Or(l.Traceparent, message.Headers.Text("traceparent")))
}

const traceparentBytes = 55

// traceID returns that of a W3C traceparent, or "" if it is not one.
func traceID(header string) string {
	if len(header) < traceparentBytes || header[2] != '-' || header[35] != '-' || header[52] != '-' {
		return ""
	}
	id := header[3:35]
	if !isHex(header[:2]) || !isHex(id) || !isHex(header[36:52]) || !isHex(header[53:55]) || strings.Trim(id, "0") == "" {
		return ""
	}
	return id
}
