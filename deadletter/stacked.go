package deadletter

import (
	"cmp"
	"slices"
	"time"
)

// This file orders the failures that several writers left on one message. Few
// frameworks record a time, so most of the evidence is circumstantial.

// findForeign returns what other frameworks wrote on a message, newest first.
func findForeign(message *Envelope, parkedIn string) (findings []finding) {
	var others []int
	for i, header := range message.Headers {
		if !IsBookkeeping(header.Name) {
			others = append(others, i)
		}
	}
	if len(others) == 0 {
		return nil
	}
	all := readers()
	for i := range slices.Backward(all) {
		if f, found := all[i].find(message, others); found {
			findings = append(findings, f)
		}
	}
	rank := func(f finding) int {
		switch {
		case holdsLettersOf(parkedIn, f.Origin.Queue):
			return 2
		case IsParkingName(f.Origin.Queue): // It was consuming the other's letters.
			return 1
		default:
			return 0
		}
	}
	slices.SortStableFunc(findings, func(a, b finding) int {
		// On Kafka, each writer appends its headers.
		return cmp.Or(compareKnown(b.At, a.At), cmp.Compare(rank(b), rank(a)), cmp.Compare(slices.Max(b.owned), slices.Max(a.owned)))
	})
	return findings
}

// compareKnown is 0 unless both times are known.
func compareKnown(a, b time.Time) int {
	if a.IsZero() || b.IsZero() {
		return 0
	}
	return a.Compare(b)
}

// follows reports whether f is newer than what Tailrace wrote. If not, its
// headers were on the message when a route received it, and are part of it.
func (f *finding) follows(own *Letter, deaths []death, parkedIn string) bool {
	if own.Reason == "" { // a retry or a replay, on its way
		return len(deaths) == 0 || deaths[0].queue != own.Origin.Queue
	}
	if holdsLettersOf(parkedIn, own.Origin.Queue) { // whatever another clock says
		return false
	}
	if order := compareKnown(f.At, own.LastFailedAt); order != 0 {
		return order > 0
	}
	return holdsLettersOf(f.Origin.Queue, own.Origin.Queue)
}

// precedes reports whether the broker's latest death is newer than f.
func (f *finding) precedes(latest death, parkedIn string) bool {
	// A death has whole seconds, and a repeated one has the time of the first.
	if order := compareKnown(latest.at, f.At.Truncate(time.Second)); order > 0 || order < 0 && latest.count == 1 {
		return order > 0
	}
	if latest.queue == parkedIn { // It left this queue once, and was parked again.
		return false
	}
	// Expiry is how a delay queue hands a message to its consumer. Other deaths end in a parking queue.
	return latest.reason != Expired || IsParkingName(latest.queue)
}

// foldForeign adds what other frameworks wrote to the letter, and returns the deaths that are newer still.
func (l *Letter) foldForeign(message *Envelope, findings []finding, deaths []death, parkedIn string) (newer []death) {
	newest := &findings[0]
	if len(deaths) > 0 && newest.precedes(deaths[0], parkedIn) {
		newer = deaths
	} else if len(deaths) > 0 {
		l.addToHistory(deaths)
	}
	if newest.reader.stamps && len(newer) == 0 && printable(message.Properties.Timestamp) {
		newest.At = message.Properties.Timestamp.UTC()
	}
	for _, f := range slices.Backward(findings) {
		l.History = slices.Insert(l.History, 0, f.event())
	}
	if IsParkingName(newest.Origin.Queue) { // Whoever consumes letters needs the older headers back.
		findings = findings[:1]
	}
	l.setAside(message.Headers, findings)

	l.ID, l.Reason, l.Dialect = "", newest.Reason, newest.reader.Dialect
	l.Error, l.Attempts, l.LastFailedAt, l.Origin = newest.Error, newest.Attempts, newest.At, newest.Origin
	if len(newer) > 0 && !IsParkingName(newer[0].queue) && newer[0].queue != l.Origin.Queue {
		l.Error, l.Attempts, l.Origin = Error{}, 0, Origin{} // It went on to die at another consumer.
		return newer
	}
	if l.FirstFailedAt.IsZero() && l.Attempts == 1 && len(l.History) == 1 {
		l.FirstFailedAt = newest.At
	}
	// The letter's own address is that of the parking queue, where a replay must not go.
	p := &l.Message.Properties
	p.Exchange, p.RoutingKey = l.Origin.Exchange, ""
	if len(l.Origin.RoutingKeys) > 0 {
		p.RoutingKey = l.Origin.RoutingKeys[0]
	}
	return newer
}

// setAside moves the findings' headers from the message to FailureHeaders.
func (l *Letter) setAside(headers Headers, findings []finding) {
	owned := make([]bool, len(headers))
	for _, f := range findings {
		for _, i := range f.owned {
			owned[i] = true
		}
	}
	l.Message.Headers = nil
	for i, header := range headers {
		if owned[i] {
			l.FailureHeaders = append(l.FailureHeaders, header)
		} else if !IsBookkeeping(header.Name) {
			l.Message.Headers = append(l.Message.Headers, header)
		}
	}
}
