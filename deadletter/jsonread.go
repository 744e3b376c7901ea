package deadletter

import (
	"fmt"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// This file reads what jsonwrite.go writes, in one pass. encoding/json
// would scan each value again for every custom decoder around it.

// lenient accepts what encoding/json does.
var lenient = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// blob is what appendNullableText writes.
type blob []byte

func (b *blob) UnmarshalJSONFrom(in *jsontext.Decoder) (err error) {
	switch in.PeekKind() {
	case 'n':
		return in.SkipValue()
	case '{':
		var encoded struct {
			Base64 []byte `json:"base64"`
		}
		err = json.UnmarshalDecode(in, &encoded)
		*b = encoded.Base64
	default:
		var s string
		err = json.UnmarshalDecode(in, &s)
		*b = []byte(s)
	}
	if *b == nil {
		*b = blob{}
	}
	return err
}

// text is what appendText writes.
type text string

func (t *text) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	if in.PeekKind() == '"' {
		token, err := in.ReadToken()
		if err == nil {
			*t = text(token.String())
		}
		return err
	}
	var b blob
	err := b.UnmarshalJSONFrom(in)
	*t = text(b)
	return err
}

// instant is what appendInstant writes.
type instant time.Time

func (i *instant) UnmarshalJSON(data []byte) error {
	if data[0] == '"' || data[0] == 'n' {
		return (*time.Time)(i).UnmarshalJSON(data)
	}
	seconds, err := decode[int64](data)
	*i = instant(time.Unix(seconds, 0).UTC())
	return err
}

type envelopeJSON struct {
	ID         text           `json:"id"`
	Key        blob           `json:"key"`
	Payload    blob           `json:"payload"`
	Headers    []headerJSON   `json:"headers"`
	Properties propertiesJSON `json:"properties"`
}

// UnmarshalJSON reverses MarshalJSON.
func (e *Envelope) UnmarshalJSON(data []byte) error {
	wire, err := decode[envelopeJSON](data)
	if err != nil {
		return err
	}
	*e = Envelope{ID: string(wire.ID), Key: wire.Key, Payload: wire.Payload, Properties: wire.Properties.properties()}
	if wire.Headers != nil {
		e.Headers = make(Headers, len(wire.Headers))
	}
	for i := range wire.Headers {
		if e.Headers[i], err = wire.Headers[i].header(); err != nil {
			return err
		}
	}
	return nil
}

type propertiesJSON struct {
	ContentType     text    `json:"content_type"`
	ContentEncoding text    `json:"content_encoding"`
	CorrelationID   text    `json:"correlation_id"`
	ReplyTo         text    `json:"reply_to"`
	MessageID       text    `json:"message_id"`
	Type            text    `json:"type"`
	AppID           text    `json:"app_id"`
	UserID          text    `json:"user_id"`
	Expiration      text    `json:"expiration"`
	Timestamp       instant `json:"timestamp"`
	Priority        uint8   `json:"priority"`
	DeliveryMode    uint8   `json:"delivery_mode"`
	Exchange        text    `json:"exchange"`
	RoutingKey      text    `json:"routing_key"`
}

func (p *propertiesJSON) properties() Properties {
	return Properties{
		string(p.ContentType), string(p.ContentEncoding), string(p.CorrelationID), string(p.ReplyTo),
		string(p.MessageID), string(p.Type), string(p.AppID), string(p.UserID), string(p.Expiration),
		time.Time(p.Timestamp), p.Priority, p.DeliveryMode, string(p.Exchange), string(p.RoutingKey),
	}
}

// UnmarshalJSON reverses MarshalJSON.
func (p *Properties) UnmarshalJSON(data []byte) error {
	wire, err := decode[propertiesJSON](data)
	*p = wire.properties()
	return err
}

type headerJSON struct {
	Name  text           `json:"name"`
	Type  string         `json:"type"`
	Value jsontext.Value `json:"value"`
}

func (h *headerJSON) header() (Header, error) {
	value, err := decodeValue(h.Type, h.Value)
	if err != nil {
		return Header{}, fmt.Errorf("header %q: %w", h.Name, err)
	}
	return Header{string(h.Name), value}, nil
}

// UnmarshalJSON reverses MarshalJSON.
func (h *Header) UnmarshalJSON(data []byte) error {
	wire, err := decode[headerJSON](data)
	if err == nil {
		*h, err = wire.header()
	}
	return err
}

type decimalJSON struct {
	Scale uint8 `json:"scale"`
	Value int32 `json:"value"`
}

func decodeText(data jsontext.Value) (string, error) {
	if data.Kind() == '"' { // the usual header, which needs no decoder
		var short [128]byte
		if unquoted, err := jsontext.AppendUnquote(short[:0], data); err == nil {
			return string(unquoted), nil
		}
	}
	value, err := decode[text](data)
	return string(value), err
}

func decodeValue(kind string, data []byte) (any, error) {
	switch kind {
	case "":
		return decodeText(data)
	case "null":
		return nil, nil //nolint:nilnil // Null is a value.
	case "bytes":
		value, err := decode[blob](data)
		return []byte(value), err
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
	err = json.Unmarshal(data, &value, lenient)
	return value, err
}

func decodeQuoted[T int64 | float32 | float64](data []byte) (value T, err error) {
	quoted, err := decode[string](data)
	if err == nil {
		_, err = fmt.Sscan(quoted, &value)
	}
	return value, err
}
