package nats

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net/textproto"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
	"github.com/tailrace-go/tailrace/internal/sidecar"
)

const (
	headerUUID = "_watermill_message_uuid"
	headerKey  = convert.KeyMetadata
	headerRest = "tailrace-rest"

	// The server obeys headers that start with controlPrefix, and may drop or refuse a message
	// for them. They are sent with inertPrefix, whose equal length lets any message's copy fit.
	controlPrefix = "Nats-"
	inertPrefix   = "Nats~"

	maxHeaderBytes = math.MaxUint16
	blockOverhead  = len("NATS/1.0\r\n\r\n")
	lineOverhead   = len(": \r\n")
)

// rest is version 1 of headerRest: what NATS's headers, which are unordered lines of text, would lose.
type rest struct {
	Version int `json:"v"`
	// Message has the id, key and headers that are no such line. Its payload is null or empty.
	Message deadletter.Envelope `json:"message"`
	// Order gives the position of each of the producer's headers, once those are sorted by name.
	Order []int `json:"order,omitempty"`
}

// isLine reports whether the client and the server leave a header's value as it is.
func isLine(value string) bool {
	return strings.IndexByte(value, '\n') < 0 && strings.IndexByte(value, '\r') < 0 && textproto.TrimString(value) == value
}

var nameBytes = func() (allowed [256]bool) {
	for b := '!'; b <= '~'; b++ {
		allowed[b] = !strings.ContainsRune(`"()/,:;<=>?@[\]{}`, b)
	}
	return allowed
}()

func isFreeName(name string) bool {
	switch name {
	case "", headerUUID, headerKey, headerRest, sidecar.Types, sidecar.Properties:
		return false
	}
	for i := range len(name) {
		if !nameBytes[name[i]] {
			return false
		}
	}
	return !strings.HasPrefix(name, inertPrefix)
}

func swapPrefix(name, from, to string) string {
	if end, found := strings.CutPrefix(name, from); found {
		return to + end
	}
	return name
}

// bookkeepingLast is the order in which headers are read back: the producer's as they were, and then the others by name.
func bookkeepingLast(a, b deadletter.Header) int {
	rank := func(header deadletter.Header) string {
		if deadletter.IsBookkeeping(header.Name) {
			return header.Name
		}
		return ""
	}
	return strings.Compare(rank(a), rank(b))
}

func byName(a, b deadletter.Header) int { return strings.Compare(a.Name, b.Name) }

func toHeader(message *deadletter.Envelope) (nats.Header, error) {
	out := lines{make(nats.Header, len(message.Headers)+2), make([]string, 0, len(message.Headers)+2)}
	left := rest{Version: 1}
	if message.Payload != nil {
		left.Message.Payload = []byte{}
	}
	if !isLine(message.ID) {
		left.Message.ID = message.ID
	} else if message.ID != "" {
		out.add(headerUUID, message.ID)
	}
	if key := string(message.Key); !isLine(key) {
		left.Message.Key = message.Key
	} else if message.Key != nil {
		out.add(headerKey, key)
	}
	typed := false
	for _, header := range message.Headers {
		text, isText := header.Value.(string)
		if !isText {
			text, typed = header.Text(), true
		}
		switch {
		case header.Value == nil:
			left.Message.Headers = append(left.Message.Headers, header)
		case isFreeName(header.Name) && isLine(text):
			out.add(swapPrefix(header.Name, controlPrefix, inertPrefix), text)
		default:
			left.Message.Headers = append(left.Message.Headers, deadletter.Header{Name: header.Name, Value: text})
		}
	}
	left.Order = orderOf(message.Headers)
	if m := &left.Message; m.ID != "" || m.Key != nil || m.Payload == nil || m.Headers != nil || left.Order != nil {
		encoded, err := json.Marshal(left)
		if err != nil {
			return nil, err
		}
		out.add(headerRest, string(encoded))
	}
	if !typed && message.Properties == (deadletter.Properties{}) {
		return out.header, nil
	}
	asRead := *message
	asRead.Headers = slices.SortedStableFunc(slices.Values(message.Headers), bookkeepingLast)
	err := sidecar.Write(&asRead, func(name string, value []byte) { out.add(name, string(value)) })
	return out.header, err
}

// lines builds a header whose values share one allocation.
type lines struct {
	header nats.Header
	values []string
}

func (l *lines) add(name, value string) {
	if earlier := l.header[name]; earlier != nil {
		l.header[name] = append(earlier, value)
		return
	}
	l.values = append(l.values, value)
	l.header[name] = slices.Clip(l.values[len(l.values)-1:])
}

// orderOf returns rest.Order, or nil if sorting by name gives the order back.
func orderOf(headers deadletter.Headers) []int {
	previous, ascending := "", true
	for _, header := range headers {
		if !deadletter.IsBookkeeping(header.Name) {
			ascending, previous = ascending && header.Name > previous, header.Name
		}
	}
	if ascending {
		return nil
	}
	own := headers.Without(deadletter.IsBookkeeping)
	// Of one name, the lines are read before those in headerRest.
	inRest := func(i int) int {
		if own[i].Value != nil && isFreeName(own[i].Name) && isLine(own[i].Text()) {
			return 0
		}
		return 1
	}
	order := make([]int, len(own))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int {
		if c := byName(own[a], own[b]); c != 0 {
			return c
		}
		return cmp.Compare(inRest(a), inRest(b))
	})
	if slices.IsSorted(order) {
		return nil
	}
	return order
}

// toEnvelope uses up header.
func toEnvelope(header nats.Header, payload []byte) deadletter.Envelope {
	message := deadletter.Envelope{Payload: payload}
	var left rest
	var types, properties string
	for name, values := range header {
		switch name {
		case headerUUID:
			message.ID, values = values[0], values[1:]
		case headerKey:
			message.Key, values = []byte(values[0]), values[1:]
		case sidecar.Types:
			types, values = values[0], nil
		case sidecar.Properties:
			properties, values = values[0], nil
		case headerRest:
			if left = readRest(values[0]); left.Version == 1 {
				values = nil
			}
		}
		for _, value := range values {
			if message.Headers == nil {
				message.Headers = make(deadletter.Headers, 0, len(header))
			}
			message.Headers = append(message.Headers, deadletter.Header{Name: swapPrefix(name, inertPrefix, controlPrefix), Value: value})
		}
	}
	if len(payload) == 0 {
		message.Payload = []byte{}
	}
	if left.Version == 1 {
		message.ID, message.Headers = cmp.Or(message.ID, left.Message.ID), append(message.Headers, left.Message.Headers...)
		if message.Key == nil {
			message.Key = left.Message.Key
		}
		if len(payload) == 0 && left.Message.Payload == nil {
			message.Payload = nil
		}
	}
	arrange(message.Headers, left.Order)
	if types != "" || properties != "" {
		sidecar.Restore(&message, []byte(types), []byte(properties))
	}
	return message
}

// readRest gives version 0 for text that is damaged or newer, which then stays a header.
func readRest(text string) (left rest) {
	if json.Unmarshal([]byte(text), &left) != nil || left.Version != 1 {
		return rest{}
	}
	return left
}

// arrange ignores an order that does not fit, as when a stock handler has added a header.
func arrange(headers deadletter.Headers, order []int) {
	slices.SortStableFunc(headers, byName)
	own := 0
	for i, header := range headers {
		if !deadletter.IsBookkeeping(header.Name) {
			if own++; own <= i {
				slices.SortStableFunc(headers, bookkeepingLast)
				own = len(headers.Without(deadletter.IsBookkeeping))
				break
			}
		}
	}
	if len(order) != own {
		return
	}
	for i, position := range slices.Sorted(slices.Values(order)) {
		if i != position {
			return
		}
	}
	for i, header := range slices.Clone(headers[:own]) {
		headers[order[i]] = header
	}
}

func headerSize(header nats.Header) int {
	size := blockOverhead
	for name, values := range header {
		for _, value := range values {
			size += len(name) + len(value) + lineOverhead
		}
	}
	return size
}

// room returns how many bytes of headers could be added within a message's limit. It is negative for one that is too large.
func room(header nats.Header, payload []byte, limit int) int {
	if len(header) == 0 && len(payload) <= limit {
		return max(0, min(limit-len(payload), maxHeaderBytes)-blockOverhead)
	}
	return min(limit-len(payload), maxHeaderBytes) - headerSize(header)
}

// fit returns the headers of a message that must stay within limit, with spare bytes left over.
// A copy may lose the line breaks of its failure's text, which take more room than a letter allows for.
// A letter that still does not fit may lose its types and properties, as it has nowhere else to go.
func fit(message *deadletter.Envelope, limit, spare int, kind driver.DestinationKind) (nats.Header, error) {
	header, err := toHeader(message)
	if err == nil && kind != driver.ToTopic && room(header, message.Payload, limit) < spare {
		flat := *message
		flat.Headers = slices.Clone(message.Headers)
		for i, h := range flat.Headers {
			if text, isText := h.Value.(string); isText && deadletter.IsBookkeeping(h.Name) {
				flat.Headers[i].Value = strings.Join(strings.Fields(text), " ")
			}
		}
		header, err = toHeader(&flat)
	}
	if err != nil {
		return nil, err
	}
	if kind == driver.ToParking && room(header, message.Payload, limit) < spare {
		header.Del(sidecar.Types)
		header.Del(sidecar.Properties)
	}
	if room(header, message.Payload, limit) < spare {
		return nil, fmt.Errorf("the message has %d bytes of payload and %d of headers; the limit is %d in all, and %d for headers: %w",
			len(message.Payload), headerSize(header)+spare, limit, maxHeaderBytes, nats.ErrMaxPayload)
	}
	return header, nil
}

// dropControl removes what the server added to a message in a stream where Tailrace alone writes.
func dropControl(header nats.Header) {
	for name := range header {
		if strings.HasPrefix(name, controlPrefix) {
			delete(header, name)
		}
	}
}
