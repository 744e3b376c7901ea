package nats

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net/textproto"
	"slices"
	"strings"
	"sync"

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

// draft is a message on its way out. The client copies what it publishes, so one serves many in turn.
type draft struct {
	nats.Msg
	// values holds the headers' values, and size counts their lines' bytes.
	values []string
	size   int
}

var drafts = sync.Pool{New: func() any { return &draft{Msg: nats.Msg{Header: nats.Header{}}} }}

func newDraft() *draft { return drafts.Get().(*draft) } //nolint:forcetypeassert // It holds nothing else.

func (d *draft) reset() {
	clear(d.Header)
	clear(d.values)
	d.Data, d.values, d.size = nil, d.values[:0], 0
}

func (d *draft) discard() {
	d.reset()
	drafts.Put(d)
}

func (d *draft) add(name, value string) {
	d.size += len(name) + len(value) + lineOverhead
	if earlier := d.Header[name]; earlier != nil {
		d.Header[name] = append(earlier, value)
		return
	}
	d.values = append(d.values, value)
	d.Header[name] = slices.Clip(d.values[len(d.values)-1:])
}

func (d *draft) write(message *deadletter.Envelope) error {
	d.reset()
	d.Data = message.Payload
	left := rest{Version: 1}
	if message.Payload != nil {
		left.Message.Payload = []byte{}
	}
	if !isLine(message.ID) {
		left.Message.ID = message.ID
	} else if message.ID != "" {
		d.add(headerUUID, message.ID)
	}
	if key := string(message.Key); !isLine(key) {
		left.Message.Key = message.Key
	} else if message.Key != nil {
		d.add(headerKey, key)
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
			d.add(swapPrefix(header.Name, controlPrefix, inertPrefix), text)
		default:
			left.Message.Headers = append(left.Message.Headers, deadletter.Header{Name: header.Name, Value: text})
		}
	}
	left.Order = orderOf(message.Headers)
	if m := &left.Message; m.ID != "" || m.Key != nil || m.Payload == nil || m.Headers != nil || left.Order != nil {
		encoded, err := json.Marshal(left)
		if err != nil {
			return err
		}
		d.add(headerRest, string(encoded))
	}
	if !typed && message.Properties == (deadletter.Properties{}) {
		return nil
	}
	asRead := *message
	asRead.Headers = slices.SortedStableFunc(slices.Values(message.Headers), bookkeepingLast)
	return sidecar.Write(&asRead, func(name string, value []byte) { d.add(name, string(value)) })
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
	slices.SortStableFunc(headers, func(a, b deadletter.Header) int {
		if last := deadletter.IsBookkeeping(a.Name); last != deadletter.IsBookkeeping(b.Name) {
			return bookkeepingLast(a, b)
		}
		return byName(a, b)
	})
	if order == nil {
		return
	}
	own := len(headers.Without(deadletter.IsBookkeeping))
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

// room returns how many bytes of headers could be added within a message's limit. It is negative for one that is too large.
func (d *draft) room(limit int) int {
	room := min(limit-len(d.Data), maxHeaderBytes) - blockOverhead - d.size
	if d.size == 0 && len(d.Data) <= limit { // It needs no block of headers.
		return max(0, room)
	}
	return room
}

// mostHeaderBytes bounds what write makes of a message's headers, far more cheaply.
func mostHeaderBytes(message *deadletter.Envelope) int {
	const escaped, framing = len(`\u0000`), 64
	if message.Properties != (deadletter.Properties{}) {
		return maxHeaderBytes
	}
	size := 2*framing + escaped*(len(message.ID)+len(message.Key))
	for _, header := range message.Headers {
		text, isText := header.Value.(string)
		if !isText {
			return maxHeaderBytes
		}
		size += framing + escaped*(len(header.Name)+len(text))
	}
	return size
}

// fit writes a message that must stay within limit, with spare bytes left over. A copy may lose the
// line breaks of its failure's text, which take more room than a letter allows for. A letter has nowhere
// else to go, so it then loses its details, from the last, and at worst its types and properties.
func (d *draft) fit(message *deadletter.Envelope, limit, spare int, kind driver.DestinationKind) error {
	err := d.write(message)
	tooLarge := func() bool { return err == nil && d.room(limit) < spare }
	if kind != driver.ToTopic && tooLarge() {
		less := *message
		less.Headers = slices.Clone(message.Headers)
		for i, header := range less.Headers {
			if text, isText := header.Value.(string); isText && deadletter.IsBookkeeping(header.Name) {
				less.Headers[i].Value = strings.Join(strings.Fields(text), " ")
			}
		}
		err = d.write(&less)
		if kind == driver.ToParking && tooLarge() {
			return d.fitLetter(&less, limit)
		}
	}
	return cmp.Or(err, d.checkSize(limit, spare))
}

// fitLetter changes letter.
func (d *draft) fitLetter(letter *deadletter.Envelope, limit int) error {
	const mostDetails = 32
	for range mostDetails {
		last := len(letter.Headers) - 1
		if last < 0 || !deadletter.IsBookkeeping(letter.Headers[last].Name) {
			break
		}
		letter.Headers = letter.Headers[:last]
		if err := d.write(letter); err != nil || d.room(limit) >= 0 {
			return err
		}
	}
	letter.Properties = deadletter.Properties{}
	for i, header := range letter.Headers {
		letter.Headers[i].Value = header.Text()
	}
	return cmp.Or(d.write(letter), d.checkSize(limit, 0))
}

func (d *draft) checkSize(limit, spare int) error {
	if d.room(limit) < spare {
		return fmt.Errorf("the message has %d bytes of payload and %d of headers; the limit is %d in all, and %d for headers: %w",
			len(d.Data), blockOverhead+d.size+spare, limit, maxHeaderBytes, nats.ErrMaxPayload)
	}
	return nil
}

// dropControl removes what the server added to a message in a stream where Tailrace alone writes.
func dropControl(header nats.Header) {
	for name := range header {
		if strings.HasPrefix(name, controlPrefix) {
			delete(header, name)
		}
	}
}
