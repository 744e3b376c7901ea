package deadletter

import (
	"encoding/binary"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// This file decodes the values of other frameworks' headers. Each decoder reads
// the last header of a name, and gives zero or nil for a damaged one. The
// dialect chooses the decoder: four bytes may be a number, or the text 1234.

func prefixed(prefixes ...string) func(string) bool {
	return func(name string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	}
}

func named(names ...string) func(string) bool {
	return func(name string) bool { return slices.Contains(names, name) }
}

// lastIndex is -1 if no name matches.
func (h Headers) lastIndex(match func(name string) bool) int {
	for i, header := range slices.Backward(h) {
		if match(header.Name) {
			return i
		}
	}
	return -1
}

func (h Headers) has(match func(name string) bool) bool { return h.lastIndex(match) >= 0 }

// raw returns the bytes of a string or a byte array.
func (h Headers) raw(name string) (value string, ok bool) {
	switch value, _ := h.Get(name); value := value.(type) {
	case string:
		return value, true
	case []byte:
		return string(value), true
	default:
		return "", false
	}
}

func (h Headers) prose(name string) string {
	value, _ := h.raw(name)
	return value
}

// label reads the name of something, such as a queue, a host or a class.
func (h Headers) label(name string) string { return asLabel(h.prose(name)) }

func asLabel(s string) string {
	if len(s) > maxLabelBytes || !utf8.ValidString(s) || strings.ContainsFunc(s, unicode.IsControl) {
		return ""
	}
	return s
}

// decimal reads a number that is not negative, from text or from a typed integer.
func decimal[T int32 | int64](h Headers, name string) *T {
	n, err := strconv.ParseInt(h.Text(name), 10, 64)
	if err != nil || n < 0 || int64(T(n)) != n {
		return nil
	}
	return new(T(n))
}

// bigEndian reads a number that is not negative, as Java's ByteBuffer writes it.
func bigEndian[T int32 | int64](h Headers, name string) *T {
	var n T
	value := h.prose(name)
	if size, err := binary.Decode([]byte(value), binary.BigEndian, &n); err != nil || size != len(value) || n < 0 {
		return nil
	}
	return &n
}

func (h Headers) count(name string) Count {
	if n := decimal[int32](h, name); n != nil {
		return Count(min(*n, maxCounterValue))
	}
	return 0
}

var javaThrowable = regexp.MustCompile(`^(?:Caused by: )?((?:[\w$]+\.)+[\w$]+)(?:: (.*?))?\r?$`)

// directCause returns the class and the first line of what the outermost
// exception in a Java stack trace wraps, or else of that exception itself.
func directCause(stack string) (class, message string) {
	stack = stack[strings.Index(stack, "\nCaused by: ")+1:]
	line, _, whole := strings.Cut(stack, "\n")
	if match := javaThrowable.FindStringSubmatch(line); match != nil && whole { // A cut line may hold half a name.
		return asLabel(match[1]), match[2]
	}
	return "", ""
}
