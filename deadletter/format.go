package deadletter

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/internal/safetext"
)

// Version 1 of Tailrace's header format. docs/letters.md describes it.
const (
	formatVersion = "1"

	headerPrefix       = "tailrace-"
	headerVersion      = "tailrace-version"
	headerID           = "tailrace-id"
	headerReason       = "tailrace-reason"
	headerSubscription = "tailrace-subscription"
	headerAttempts     = "tailrace-attempts"
	headerReplays      = "tailrace-replays"
	headerRetryAt      = "tailrace-retry-at"
	headerTraceparent  = "tailrace-traceparent"
	headerBusinessID   = "tailrace-business-id"
	headerFirstFailed  = "tailrace-first-failed-at"
	headerLastFailed   = "tailrace-last-failed-at"
	headerError        = "tailrace-error"
	headerErrorClass   = "tailrace-error-class"
	headerErrorRule    = "tailrace-error-rule"
	headerErrorType    = "tailrace-error-type"
	headerErrorStack   = "tailrace-error-stack"
	headerOrigin       = "tailrace-origin"
	headerHistory      = "tailrace-history"
)

const (
	headerBudget    = 16 << 10
	headerOverhead  = 8 // what a broker adds to a header's name and value
	maxErrorBytes   = 2 << 10
	maxStackBytes   = 8 << 10
	maxLabelBytes   = 255
	maxEventBytes   = 200
	letterIDBytes   = 16
	maxHistory      = 20
	scratchBytes    = 512     // holds most origins and histories
	maxCounterValue = 1 << 30 // leaves room to add to a forged counter
)

// IsBookkeeping reports whether a header records failures, as opposed to being
// the producer's own. Such headers are hidden from handlers.
func IsBookkeeping(name string) bool {
	return strings.HasPrefix(name, headerPrefix) || isDeathHeader(name)
}

// Encode returns the message with the letter written into its headers, which
// grow by at most room bytes. Detail is shed from the stack backwards; the
// payload and the producer's headers are never touched. counted is false if
// there was no room for the attempt counter, so that a retry could loop.
func (l *Letter) Encode(room int) (message Envelope, counted bool) {
	const ownHeaders = 18
	w := headerWriter{room: min(room, headerBudget)}
	w.headers = append(make(Headers, 0, len(l.Message.Headers)+ownHeaders), l.Message.Headers...)

	counted = w.put(headerVersion, formatVersion)
	w.put(headerReason, string(l.Reason))
	counted = w.put(headerSubscription, l.Origin.Queue) && counted
	counted = w.put(headerAttempts, formatCounter(int(l.Attempts))) && counted
	w.put(headerReplays, formatCounter(l.Replays))
	w.put(headerID, l.ID)
	w.putTime(headerRetryAt, l.RetryAt)
	w.put(headerTraceparent, l.Traceparent)
	w.putText(headerBusinessID, l.BusinessID, maxLabelBytes)
	w.put(headerErrorClass, string(l.Error.Class))
	w.putTime(headerLastFailed, l.LastFailedAt)
	w.putTime(headerFirstFailed, l.FirstFailedAt)
	w.putText(headerError, l.Error.Message, maxErrorBytes)
	w.putText(headerErrorRule, l.Error.Rule, maxLabelBytes)
	w.putText(headerErrorType, l.Error.Type, maxLabelBytes)
	w.put(headerOrigin, string(appendOrigin(make([]byte, 0, scratchBytes), &l.Origin)))
	w.putHistory(l.History)
	w.putText(headerErrorStack, l.Error.Stack, maxStackBytes)

	message = l.Message
	message.Headers = w.headers
	return message, counted
}

type headerWriter struct {
	headers Headers
	room    int
}

// put adds the header if it fits. An empty value needs no header.
func (w *headerWriter) put(name, value string) bool {
	if value == "" {
		return true
	}
	size := len(name) + len(value) + headerOverhead
	if size > w.room {
		return false
	}
	w.room -= size
	w.headers = append(w.headers, Header{name, value})
	return true
}

func (w *headerWriter) putText(name, value string, limit int) {
	w.put(name, safetext.Fit(value, min(limit, w.room-len(name)-headerOverhead)))
}

func (w *headerWriter) putTime(name string, t time.Time) {
	if !t.IsZero() {
		w.put(name, formatTime(t))
	}
}

func (w *headerWriter) putHistory(history []Event) {
	appendShort := func(out []byte, event Event) []byte {
		event.Error = safetext.Fit(event.Error, maxEventBytes)
		for _, at := range [...]*time.Time{&event.At, &event.RetryAt} {
			if !printable(*at) {
				*at = time.Time{}
			}
		}
		return appendEvent(out, event)
	}
	for events := history[:min(len(history), maxHistory)]; len(events) > 0; events = events[:len(events)/2] {
		if w.put(headerHistory, string(appendArray(make([]byte, 0, scratchBytes), events, appendShort))) {
			return
		}
	}
}

func formatCounter(n int) string {
	if n <= 0 {
		return ""
	}
	return strconv.Itoa(n)
}

func isHex(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return (r < '0' || r > '9') && (r < 'a' || r > 'f') })
}

// readOwn reads Tailrace's headers. Any producer can write them, so each field
// that is damaged is simply unknown.
func readOwn(headers Headers) (letter Letter, found bool) {
	if headers.Text(headerVersion) != formatVersion {
		return Letter{}, false
	}
	letter = Letter{
		Dialect:       DialectTailrace,
		Attempts:      Count(parseCounter(headers.Text(headerAttempts))),
		Replays:       parseCounter(headers.Text(headerReplays)),
		BusinessID:    headers.Text(headerBusinessID),
		RetryAt:       parseTime(headers.Text(headerRetryAt)),
		FirstFailedAt: parseTime(headers.Text(headerFirstFailed)),
		LastFailedAt:  parseTime(headers.Text(headerLastFailed)),
		Origin:        parseJSON[Origin](headers.Text(headerOrigin)),
		History:       parseJSON[[]Event](headers.Text(headerHistory)),
		Error: Error{
			Message: headers.Text(headerError),
			Rule:    headers.Text(headerErrorRule),
			Type:    headers.Text(headerErrorType),
			Stack:   headers.Text(headerErrorStack),
		},
	}
	letter.Origin.Queue, letter.Origin.TopicOnly = headers.Text(headerSubscription), false
	letter.History = slices.DeleteFunc(letter.History, func(e Event) bool {
		return !printable(e.At) || !printable(e.RetryAt)
	})
	if id := headers.Text(headerID); len(id) == letterIDBytes && isHex(id) {
		letter.ID = id
	}
	if context := headers.Text(headerTraceparent); traceID(context) != "" {
		letter.Traceparent = context[:traceparentBytes]
	}
	if class := Class(headers.Text(headerErrorClass)); class == ClassTransient || class == ClassPermanent {
		letter.Error.Class = class
	}
	if reason := headers.Text(headerReason); reason != "" {
		letter.Reason, _ = ParseReason(reason)
	}
	return letter, true
}

func parseCounter(s string) int {
	if s == "" {
		return 0
	}
	n, _ := strconv.ParseInt(s, 10, 64) // 0 for garbage, the nearest bound for an overflow
	return int(min(max(n, 0), maxCounterValue))
}

func parseTime(s string) time.Time {
	if s == "" {
		return time.Time{}
	}
	t, err := time.Parse(time.RFC3339Nano, s)
	if err != nil || !printable(t) {
		return time.Time{}
	}
	return t.UTC()
}

func parseJSON[T any](s string) (zero T) {
	if s == "" {
		return zero
	}
	value, err := decode[T]([]byte(s))
	if err != nil {
		return zero
	}
	return value
}
