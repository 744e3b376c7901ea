package deadletter

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"time"
)

// Header is one typed header.
//
// Value is nil, a bool, string, []byte, time.Time or [Decimal], an integer or
// float of fixed size (except uint64), a []any of such values, or a nested
// [Headers]. An int is stored as an int64.
type Header struct {
	Name  string
	Value any
}

// Headers is an ordered list in which a name may repeat.
type Headers []Header

// Decimal is AMQP's decimal number: Value / 10^Scale.
type Decimal struct {
	Scale uint8
	Value int32
}

// String returns the number in decimal notation.
func (d Decimal) String() string {
	divisor := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(d.Scale)), nil)
	return new(big.Rat).SetFrac(big.NewInt(int64(d.Value)), divisor).FloatString(int(d.Scale))
}

// Get returns the last value of the named header.
func (h Headers) Get(name string) (value any, found bool) {
	for _, header := range slices.Backward(h) {
		if header.Name == name {
			return header.Value, true
		}
	}
	return nil, false
}

// Text returns the last value of the named header as text, or "".
func (h Headers) Text(name string) string {
	value, _ := h.Get(name)
	return Header{Value: value}.Text()
}

// Text returns the value as text. Arrays and tables come as JSON.
func (h Header) Text() string {
	switch value := h.Value.(type) {
	case nil:
		return ""
	case string:
		return value
	case []byte:
		return string(value)
	case time.Time:
		return formatTime(value)
	case []any, Headers:
		return string(appendPlainJSON(nil, value))
	default:
		return fmt.Sprint(value)
	}
}

func appendPlainJSON(out []byte, value any) []byte {
	switch value := value.(type) {
	case []any:
		out = append(out, '[')
		for _, item := range value {
			out = append(appendPlainJSON(out, item), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), ']')
	case Headers:
		out = append(out, '{')
		for _, field := range value {
			out = append(appendPlainJSON(out, field.Name), ':')
			out = append(appendPlainJSON(out, field.Value), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), '}')
	case []byte, Decimal:
		return appendPlainJSON(out, Header{Value: value}.Text())
	default:
		encoded, err := json.Marshal(value)
		if err != nil { // NaN, or a year past 9999
			return strconv.AppendQuote(out, Header{Value: value}.Text())
		}
		return append(out, encoded...)
	}
}

// Validate reports the first header whose value has a type that cannot travel.
func (h Headers) Validate() error { return h.validate(maxNesting) }

func (h Headers) validate(levels int) error {
	for _, header := range h {
		if err := validateValue(header.Value, levels); err != nil {
			return fmt.Errorf("header %q: %w", header.Name, err)
		}
	}
	return nil
}

// maxNesting is what RabbitMQ's Go client reads back.
const maxNesting = 30

func validateValue(value any, levels int) error {
	if levels < 0 {
		return fmt.Errorf("nested more than %d deep", maxNesting)
	}
	var children []any
	switch value := value.(type) {
	case []any:
		children = value
	case Headers:
		for _, field := range value {
			children = append(children, field.Value)
		}
	default:
		_, err := typeName(value)
		return err
	}
	for _, child := range children {
		if err := validateValue(child, levels-1); err != nil {
			return err
		}
	}
	return nil
}

// Without returns the headers whose names do not match. It returns h itself if none does.
func (h Headers) Without(match func(name string) bool) Headers {
	kept := 0
	for _, header := range h {
		if !match(header.Name) {
			kept++
		}
	}
	switch kept {
	case len(h):
		return h
	case 0:
		return nil
	}
	rest := make(Headers, 0, kept)
	for _, header := range h {
		if !match(header.Name) {
			rest = append(rest, header)
		}
	}
	return rest
}

func (h Headers) clone() Headers {
	clone := slices.Clone(h)
	for i := range clone {
		clone[i].Value = cloneValue(clone[i].Value)
	}
	return clone
}

func cloneValue(value any) any {
	switch value := value.(type) {
	case []byte:
		return bytes.Clone(value)
	case Headers:
		return value.clone()
	case []any:
		clone := slices.Clone(value)
		for i := range clone {
			clone[i] = cloneValue(clone[i])
		}
		return clone
	default:
		return value
	}
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }
