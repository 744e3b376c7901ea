package deadletter

import (
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"
)

// This file is the lossless JSON form of an envelope. SQL brokers store it, so
// it may only ever grow.

// text is any bytes: a JSON string where that is lossless, otherwise {"base64": …}.
type text string

type base64Text struct {
	Base64 []byte `json:"base64"`
}

func (t text) IsZero() bool { return t == "" }

func (t text) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(string(t)) {
		return json.Marshal(string(t))
	}
	return json.Marshal(base64Text{[]byte(t)})
}

func (t *text) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		return json.Unmarshal(data, (*string)(t))
	}
	var encoded base64Text
	err := json.Unmarshal(data, &encoded)
	*t = text(encoded.Base64)
	return err
}

func nullableText(b []byte) *text {
	if b == nil {
		return nil
	}
	return new(text(b))
}

func (t *text) nullableBytes() []byte {
	if t == nil {
		return nil
	}
	return []byte(*t)
}

// instant is RFC 3339 or, as producers do send timestamps that RFC 3339 cannot
// express, Unix seconds.
type instant time.Time

func (i instant) IsZero() bool { return time.Time(i).IsZero() }

func (i instant) MarshalJSON() ([]byte, error) {
	t := time.Time(i).UTC()
	if !printable(t) {
		return json.Marshal(t.Unix())
	}
	return t.MarshalJSON()
}

func (i *instant) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return (*time.Time)(i).UnmarshalJSON(data)
	}
	var seconds int64
	err := json.Unmarshal(data, &seconds)
	*i = instant(time.Unix(seconds, 0).UTC())
	return err
}

func printable(t time.Time) bool { return t.UTC().Year() >= 0 && t.UTC().Year() <= 9999 }

type envelopeJSON struct {
	ID         text       `json:"id,omitzero"`
	Key        *text      `json:"key,omitempty"`
	Payload    *text      `json:"payload"`
	Headers    Headers    `json:"headers,omitempty"`
	Properties Properties `json:"properties,omitzero"`
}

// MarshalJSON encodes the envelope without loss.
func (e Envelope) MarshalJSON() ([]byte, error) {
	return json.Marshal(envelopeJSON{text(e.ID), nullableText(e.Key), nullableText(e.Payload), e.Headers, e.Properties})
}

// UnmarshalJSON reverses MarshalJSON.
func (e *Envelope) UnmarshalJSON(data []byte) error {
	var wire envelopeJSON
	err := json.Unmarshal(data, &wire)
	*e = Envelope{string(wire.ID), wire.Key.nullableBytes(), wire.Payload.nullableBytes(), wire.Headers, wire.Properties}
	return err
}

// propertiesJSON points into a Properties, to serve both directions.
type propertiesJSON struct {
	ContentType     *text    `json:"content_type,omitzero"`
	ContentEncoding *text    `json:"content_encoding,omitzero"`
	CorrelationID   *text    `json:"correlation_id,omitzero"`
	ReplyTo         *text    `json:"reply_to,omitzero"`
	MessageID       *text    `json:"message_id,omitzero"`
	Type            *text    `json:"type,omitzero"`
	AppID           *text    `json:"app_id,omitzero"`
	UserID          *text    `json:"user_id,omitzero"`
	Expiration      *text    `json:"expiration,omitzero"`
	Timestamp       *instant `json:"timestamp,omitzero"`
	Priority        *octet   `json:"priority,omitzero"`
	DeliveryMode    *octet   `json:"delivery_mode,omitzero"`
	Exchange        *text    `json:"exchange,omitzero"`
	RoutingKey      *text    `json:"routing_key,omitzero"`
}

type octet uint8

func (o octet) IsZero() bool { return o == 0 }

func (p *Properties) wire() *propertiesJSON {
	return &propertiesJSON{
		(*text)(&p.ContentType), (*text)(&p.ContentEncoding), (*text)(&p.CorrelationID), (*text)(&p.ReplyTo),
		(*text)(&p.MessageID), (*text)(&p.Type), (*text)(&p.AppID), (*text)(&p.UserID), (*text)(&p.Expiration),
		(*instant)(&p.Timestamp), (*octet)(&p.Priority), (*octet)(&p.DeliveryMode),
		(*text)(&p.Exchange), (*text)(&p.RoutingKey),
	}
}

// MarshalJSON encodes the properties that are present.
func (p Properties) MarshalJSON() ([]byte, error) { return json.Marshal(p.wire()) }

// UnmarshalJSON reverses MarshalJSON.
func (p *Properties) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, p.wire()) }

type headerJSON struct {
	Name  text            `json:"name,omitzero"`
	Type  string          `json:"type,omitempty"` // empty for a string
	Value json.RawMessage `json:"value"`
}

// MarshalJSON encodes the header with the type of its value.
func (h Header) MarshalJSON() ([]byte, error) {
	kind, err := typeName(h.Value)
	if err != nil {
		return nil, fmt.Errorf("header %q: %w", h.Name, err)
	}
	value := h.Value
	switch typed := value.(type) {
	case string:
		value = text(typed)
	case []byte:
		value = nullableText(typed)
	case time.Time:
		value = instant(typed)
	case Decimal:
		value = decimalJSON(typed)
	case []any:
		items := make(Headers, len(typed))
		for i, item := range typed {
			items[i].Value = item
		}
		value = items
	case int, int64, float32, float64: // as text, which other JSON readers do not round
		value = h.Text()
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return json.Marshal(headerJSON{text(h.Name), kind, encoded})
}

type decimalJSON struct {
	Scale uint8 `json:"scale"`
	Value int32 `json:"value"`
}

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

// UnmarshalJSON reverses MarshalJSON.
func (h *Header) UnmarshalJSON(data []byte) error {
	var wire headerJSON
	if err := json.Unmarshal(data, &wire); err != nil {
		return err
	}
	value, err := decodeValue(wire.Type, wire.Value)
	if err != nil {
		return fmt.Errorf("header %q: %w", wire.Name, err)
	}
	*h = Header{string(wire.Name), value}
	return nil
}

func decodeValue(kind string, data []byte) (any, error) {
	switch kind {
	case "":
		value, err := decode[text](data)
		return string(value), err
	case "null":
		return nil, nil //nolint:nilnil // Null is a value.
	case "bytes":
		value, err := decode[*text](data)
		return value.nullableBytes(), err
	case "time":
		value, err := decode[instant](data)
		return time.Time(value), err
	case "decimal":
		value, err := decode[decimalJSON](data)
		return Decimal(value), err
	case "array":
		items, err := decode[Headers](data)
		values := make([]any, len(items))
		for i, item := range items {
			values[i] = item.Value
		}
		return values, err
	case "table":
		return decode[Headers](data)
	case "bool":
		return decode[bool](data)
	case "int8":
		return decode[int8](data)
	case "int16":
		return decode[int16](data)
	case "int32":
		return decode[int32](data)
	case "uint8":
		return decode[uint8](data)
	case "uint16":
		return decode[uint16](data)
	case "uint32":
		return decode[uint32](data)
	case "int64":
		return decodeQuoted[int64](data)
	case "float32":
		return decodeQuoted[float32](data)
	case "float64":
		return decodeQuoted[float64](data)
	default:
		return nil, fmt.Errorf("unknown type %q", kind)
	}
}

func decode[T any](data []byte) (value T, err error) {
	err = json.Unmarshal(data, &value)
	return value, err
}

func decodeQuoted[T int64 | float32 | float64](data []byte) (value T, err error) {
	quoted, err := decode[string](data)
	if err == nil {
		_, err = fmt.Sscan(quoted, &value)
	}
	return value, err
}
