package deadletter

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"time"
	"unicode/utf8"
)

// This file writes the lossless JSON form of an envelope. SQL brokers store it,
// so it may only ever grow.

// object appends the members of a JSON object, and leaves out those that are zero.
type object struct {
	out   []byte
	empty bool
}

func openObject(out []byte) object { return object{append(out, '{'), true} }

func (o *object) close() []byte { return append(o.out, '}') }

// member returns the output with the name written, for the caller to append the value and store.
func (o *object) member(name string) []byte {
	if !o.empty {
		o.out = append(o.out, ',')
	}
	o.empty = false
	return append(append(append(o.out, '"'), name...), '"', ':')
}

func (o *object) text(name, value string) {
	if value != "" {
		o.out = appendText(o.member(name), value)
	}
}

func (o *object) string(name, value string) {
	if value != "" {
		o.out = appendString(o.member(name), value)
	}
}

// always is for a member that is there even if it is empty.
func (o *object) always(name, value string) { o.out = appendString(o.member(name), value) }

func (o *object) int(name string, value int) {
	if value != 0 {
		o.out = strconv.AppendInt(o.member(name), int64(value), 10)
	}
}

func (o *object) bool(name string, value bool) {
	if value {
		o.out = append(o.member(name), "true"...)
	}
}

func (o *object) time(name string, value time.Time) {
	if !value.IsZero() {
		o.out = appendTime(o.member(name), value)
	}
}

var needsEscape = func() (table [256]bool) {
	for b := range table {
		table[b] = b < ' ' || b >= utf8.RuneSelf || b == '"' || b == '\\' || b == '<' || b == '>' || b == '&'
	}
	return table
}()

func appendString(out []byte, s string) []byte {
	for i := range len(s) {
		if needsEscape[s[i]] {
			quoted, _ := json.Marshal(s) // Every string has a JSON form.
			return append(out, quoted...)
		}
	}
	return append(append(append(out, '"'), s...), '"')
}

func appendArray[T any](out []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	out = append(out, '[')
	for i, item := range items {
		if i > 0 {
			out = append(out, ',')
		}
		out = appendItem(out, item)
	}
	return append(out, ']')
}

// appendText writes any bytes: as a JSON string where that is lossless, otherwise as {"base64": …}.
func appendText(out []byte, s string) []byte {
	if utf8.ValidString(s) {
		return appendString(out, s)
	}
	return appendBase64(out, []byte(s))
}

func appendBase64(out, b []byte) []byte {
	return append(base64.StdEncoding.AppendEncode(append(out, `{"base64":"`...), b), `"}`...)
}

func appendNullableText(out, b []byte) []byte {
	switch {
	case b == nil:
		return append(out, "null"...)
	case utf8.Valid(b):
		return appendString(out, string(b))
	default:
		return appendBase64(out, b)
	}
}

// appendInstant writes RFC 3339 or, as producers do send timestamps that RFC 3339
// cannot express, Unix seconds.
func appendInstant(out []byte, t time.Time) []byte {
	if !printable(t) {
		return strconv.AppendInt(out, t.Unix(), 10)
	}
	return appendTime(out, t.UTC())
}

func appendTime(out []byte, t time.Time) []byte {
	return append(t.AppendFormat(append(out, '"'), time.RFC3339Nano), '"')
}

func printable(t time.Time) bool {
	year := t.UTC().Year()
	return year >= 0 && year <= 9999
}

// MarshalJSON encodes the envelope without loss.
func (e Envelope) MarshalJSON() ([]byte, error) {
	if err := e.Headers.validate(math.MaxInt); err != nil {
		return nil, err
	}
	size := 128 + len(e.ID) + (len(e.Key)+len(e.Payload))*4/3
	for _, header := range e.Headers {
		value, _ := header.Value.(string)
		size += 24 + len(header.Name) + len(value)*5/4
	}
	return appendEnvelope(make([]byte, 0, size), &e), nil
}

func appendEnvelope(out []byte, e *Envelope) []byte {
	o := openObject(out)
	o.text("id", e.ID)
	if e.Key != nil {
		o.out = appendNullableText(o.member("key"), e.Key)
	}
	o.out = appendNullableText(o.member("payload"), e.Payload)
	if len(e.Headers) > 0 {
		o.out = appendArray(o.member("headers"), e.Headers, appendHeader)
	}
	if e.Properties != (Properties{}) {
		o.out = appendProperties(o.member("properties"), &e.Properties)
	}
	return o.close()
}

// MarshalJSON encodes the properties that are present.
func (p Properties) MarshalJSON() ([]byte, error) { return appendProperties(nil, &p), nil }

func appendProperties(out []byte, p *Properties) []byte {
	o := openObject(out)
	o.text("content_type", p.ContentType)
	o.text("content_encoding", p.ContentEncoding)
	o.text("correlation_id", p.CorrelationID)
	o.text("reply_to", p.ReplyTo)
	o.text("message_id", p.MessageID)
	o.text("type", p.Type)
	o.text("app_id", p.AppID)
	o.text("user_id", p.UserID)
	o.text("expiration", p.Expiration)
	if !p.Timestamp.IsZero() {
		o.out = appendInstant(o.member("timestamp"), p.Timestamp)
	}
	o.int("priority", int(p.Priority))
	o.int("delivery_mode", int(p.DeliveryMode))
	o.text("exchange", p.Exchange)
	o.text("routing_key", p.RoutingKey)
	return o.close()
}

// MarshalJSON encodes the header with the type of its value.
func (h Header) MarshalJSON() ([]byte, error) {
	if err := (Headers{h}).validate(math.MaxInt); err != nil {
		return nil, err
	}
	return appendHeader(nil, h), nil
}

// appendHeader takes a header that is valid.
func appendHeader(out []byte, h Header) []byte {
	o := openObject(out)
	o.text("name", h.Name)
	kind, _ := typeName(h.Value)
	o.string("type", kind)
	o.out = appendValue(o.member("value"), h)
	return o.close()
}

func appendValue(out []byte, h Header) []byte {
	switch value := h.Value.(type) {
	case nil:
		return append(out, "null"...)
	case string:
		return appendText(out, value)
	case []byte:
		return appendNullableText(out, value)
	case time.Time:
		return appendInstant(out, value)
	case Decimal:
		return fmt.Appendf(out, `{"scale":%d,"value":%d}`, value.Scale, value.Value)
	case []any:
		return appendArray(out, value, func(out []byte, item any) []byte { return appendHeader(out, Header{Value: item}) })
	case Headers:
		if value == nil {
			return append(out, "null"...)
		}
		return appendArray(out, value, appendHeader)
	case int, int64, float32, float64: // as text, which other JSON readers do not round
		return appendString(out, h.Text())
	default:
		return fmt.Append(out, value)
	}
}

// typeName is empty for a string.
func typeName(value any) (string, error) {
	switch value.(type) {
	case string:
		return "", nil
	case nil:
		return "null", nil
	case []byte:
		return "bytes", nil
	case time.Time:
		return "time", nil
	case Decimal:
		return "decimal", nil
	case []any:
		return "array", nil
	case Headers:
		return "table", nil
	case int:
		return "int64", nil
	case bool, int8, int16, int32, int64, uint8, uint16, uint32, float32, float64:
		return fmt.Sprintf("%T", value), nil
	default:
		return "", fmt.Errorf("a value of type %T cannot travel", value)
	}
}
