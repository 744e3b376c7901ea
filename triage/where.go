package triage

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/expr-lang/expr"
	"github.com/expr-lang/expr/file"

	"github.com/tailrace-go/tailrace/deadletter"
)

// whereScope is what a condition can name.
type whereScope struct {
	Payload    any            `expr:"payload"`
	Body       string         `expr:"body"`
	Headers    map[string]any `expr:"headers"`
	Key        string         `expr:"key"`
	MessageID  string         `expr:"message_id"`
	BusinessID string         `expr:"business_id"`
	Attempts   int            `expr:"attempts"`
	Replays    int            `expr:"replays"`
}

const maxWhereBytes = 16 << 10

func compileWhere(condition string) (func(*deadletter.Letter) bool, error) {
	if condition == "" {
		return func(*deadletter.Letter) bool { return true }, nil
	}
	if len(condition) > maxWhereBytes {
		return nil, fmt.Errorf("the condition is %d bytes long; the limit is %d", len(condition), maxWhereBytes)
	}
	program, err := expr.Compile(condition, expr.Env(whereScope{}), expr.AsBool())
	if at, ok := errors.AsType[*file.Error](err); ok {
		return nil, fmt.Errorf("the condition is invalid at column %d: %s", at.Column+1, at.Message)
	} else if err != nil {
		return nil, fmt.Errorf("the condition is invalid: %w", err)
	}
	seen := reachOf(condition)
	payload, body, headers := seen.field("payload"), seen.field("body"), seen.field("headers")
	return func(letter *deadletter.Letter) bool {
		scope := whereScope{
			Key: string(letter.Message.Key), MessageID: letter.MessageID, BusinessID: letter.BusinessID,
			Attempts: int(letter.Attempts), Replays: letter.Replays,
		}
		if payload != nil {
			scope.Payload = payload.ofPayload(letter.Message.Payload)
		}
		if body != nil {
			scope.Body = string(letter.Message.Payload)
		}
		if headers != nil {
			scope.Headers = headers.ofHeaders(letter.FailureHeaders, letter.Message.Headers)
		}
		result, err := expr.Run(program, scope)
		return err == nil && result == true
	}, nil
}

var byteOrderMark = []byte("\uFEFF")

// decodeJSON returns nil for anything else. It keeps numbers as they are written, since a float would round long ids.
func decodeJSON(payload []byte) (value any) {
	payload = bytes.TrimPrefix(payload, byteOrderMark) // as .NET writes
	decoder := json.NewDecoder(bytes.NewReader(payload))
	decoder.UseNumber()
	if decoder.Decode(&value) != nil || len(bytes.TrimSpace(payload[decoder.InputOffset():])) > 0 {
		return nil
	}
	return value
}

// plainValue turns a JSON or header value into one that compares with a condition's literals.
func plainValue(value any) any {
	switch value := value.(type) {
	case json.Number:
		if whole, err := value.Int64(); err == nil {
			return whole
		}
		fraction, _ := value.Float64() // infinite if out of range
		return fraction
	case deadletter.Decimal:
		return plainValue(json.Number(value.String()))
	case []byte:
		return string(value)
	case deadletter.Headers:
		return (&reach{whole: true}).ofHeaders(value)
	case map[string]any: // Only freshly decoded JSON has these, so it can change in place.
		for name, field := range value {
			value[name] = plainValue(field)
		}
		return value
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = plainValue(item)
		}
		return items
	default:
		return value
	}
}
