package cli

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

const (
	preciseTime = "2006-01-02T15:04:05.000Z"
	shownText   = 16 << 10
	shownBinary = 1 << 10
)

func (a *app) showCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show QUEUE ID",
		Short:   "Tell one letter's story",
		Long:    "Tell one letter's story. ID is a letter's id, or a message id, which several letters may share.",
		Example: "  tailrace show orders.dlq 3fa85f6457174562",
		Args:    positional(false, "QUEUE", "ID"),
		RunE:    func(command *cobra.Command, args []string) error { return a.show(command.Context(), args[0], args[1]) },
	}
}

func (a *app) show(ctx context.Context, queue, id string) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	found := false
	for letter, err := range triage.Scan(ctx, a.broker, queue, triage.Filter{IDs: []string{id}}) {
		if err != nil {
			return err
		}
		a.announce()
		if a.json {
			if err := a.printJSON(letter); err != nil {
				return err
			}
		} else {
			if found {
				fmt.Fprintln(a.out)
			}
			printLetter(a.out, &letter)
		}
		found = true
	}
	if !found {
		return fmt.Errorf("no letter in %q has the id or message id %q", queue, id)
	}
	return nil
}

func printLetter(out io.Writer, letter *deadletter.Letter) {
	origin, failure, p := &letter.Origin, &letter.Error, &letter.Message.Properties
	printFields(out, "", [][2]string{
		{"Letter", letter.ID}, {"Message", cmp.Or(letter.MessageID, unknown)},
		{"Business id", letter.BusinessID}, {"Reason", string(letter.Reason)}, {"Remedy", letter.Reason.Remedy()},
		{"Attempts", formatAttempts(letter.Attempts)}, {"Replays", fmt.Sprint(letter.Replays)},
		{"First failed", formatTime(letter.FirstFailedAt, preciseTime)}, {"Last failed", formatTime(letter.LastFailedAt, preciseTime)},
		{"Trace", letter.TraceID}, {"Dialect", string(letter.Dialect)},
	})
	printFields(out, "Origin", [][2]string{
		{"queue", unlessZero(origin.TopicOnly, formatQueue(origin.Queue, origin.Inferred))}, {"topic", origin.Topic},
		{"partition", formatKnown(origin.Partition)}, {"offset", formatKnown(origin.Offset)}, {"group", origin.Group},
		{"exchange", origin.Exchange}, {"routing keys", strings.Join(origin.RoutingKeys, ", ")},
		{"handler", origin.Handler}, {"host", origin.Host}, {"broker", origin.Broker},
	})
	printFields(out, "Error", [][2]string{
		{"message", failure.Message}, {"class", string(failure.Class)}, {"rule", failure.Rule}, {"type", failure.Type},
	})
	if failure.Stack != "" {
		fmt.Fprint(out, "\nStack\n", indent(safetext.Block(failure.Stack)))
	}

	var history [][2]string
	for _, event := range slices.Backward(letter.History) {
		history = append(history, [2]string{formatTime(event.At, preciseTime), describeEvent(event)})
	}
	printFields(out, "History", history)
	printHeaders(out, "Failure headers", letter.FailureHeaders, failure.Stack)
	printHeaders(out, "Headers", letter.Message.Headers, "")
	printFields(out, "Properties", [][2]string{
		{"key", string(letter.Message.Key)}, {"content type", p.ContentType}, {"content encoding", p.ContentEncoding},
		{"message id", p.MessageID}, {"correlation id", p.CorrelationID}, {"reply to", p.ReplyTo}, {"type", p.Type},
		{"app id", p.AppID}, {"user id", p.UserID}, {"expiration", p.Expiration},
		{"timestamp", unlessZero(p.Timestamp.IsZero(), formatTime(p.Timestamp, time.RFC3339))},
		{"priority", unlessZero(p.Priority == 0, fmt.Sprint(p.Priority))},
	})
	printPayload(out, letter.Message.Payload)
}

// printHeaders does not repeat a stack that is already printed.
func printHeaders(out io.Writer, title string, headers deadletter.Headers, stack string) {
	fields := make([][2]string, len(headers))
	for i, header := range headers {
		fields[i] = [2]string{header.Name, describeValue(header)}
		if stack != "" && header.Text() == stack {
			fields[i][1] = "(the stack above)"
		}
	}
	printFields(out, title, fields)
}

func formatKnown[T int32 | int64](n *T) string {
	if n == nil {
		return ""
	}
	return fmt.Sprint(*n)
}

func unlessZero(zero bool, text string) string {
	if zero {
		return ""
	}
	return text
}

// printFields prints a titled section of the fields that have a value.
func printFields(out io.Writer, title string, fields [][2]string) {
	fields = slices.DeleteFunc(fields, func(field [2]string) bool { return field[1] == "" })
	margin := ""
	if title != "" && len(fields) > 0 {
		fmt.Fprintf(out, "\n%s\n", title)
		margin = "  "
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	defer table.Flush()
	for _, field := range fields {
		fmt.Fprintf(table, "%s%s\t%s\n", margin, safetext.Line(field[0]), safetext.Line(field[1]))
	}
}

func describeEvent(event deadletter.Event) string {
	switch event.Kind {
	case deadletter.EventAttempt:
		text := fmt.Sprintf("attempt %d failed (%s): %s", event.Attempt, event.Class, event.Error)
		if !event.RetryAt.IsZero() {
			text += fmt.Sprintf("; retry in %v", event.RetryAt.Sub(event.At).Round(time.Millisecond))
		}
		return text
	case deadletter.EventDeath:
		text := fmt.Sprintf("dead-lettered from %s: %s", cmp.Or(event.Queue, "an unknown queue"), event.Reason)
		if event.Count > 1 {
			text += fmt.Sprintf(", the first of %d times", event.Count)
		}
		if event.Error != "" {
			text += ": " + event.Error
		}
		return text
	case deadletter.EventReplay:
		if parts := strings.Split(event.Traceparent, "-"); len(parts) > 1 {
			return fmt.Sprintf("replayed to %s, leaving trace %s", event.Queue, parts[1])
		}
		return "replayed to " + event.Queue
	default:
		return string(event.Kind)
	}
}

func describeValue(header deadletter.Header) string {
	switch value := header.Value.(type) {
	case nil:
		return "(null)"
	case string:
		return cmp.Or(value, "(empty)")
	case []any, deadletter.Headers:
		return header.Text()
	case []byte:
		return string(value) + " (bytes)"
	default:
		return fmt.Sprintf("%s (%T)", header.Text(), value)
	}
}

func printPayload(out io.Writer, payload []byte) {
	if payload == nil {
		fmt.Fprint(out, "\nPayload (null)\n")
		return
	}
	fmt.Fprintf(out, "\nPayload (%d bytes)\n", len(payload))
	shown := shownText
	if !utf8.Valid(payload) || slices.Contains(payload, 0) {
		shown = shownBinary
		fmt.Fprint(out, indent(hex.Dump(payload[:min(len(payload), shown)])))
	} else if len(payload) > 0 {
		fmt.Fprint(out, indent(safetext.Block(string(payload[:min(len(payload), shown)]))))
	}
	if len(payload) > shown {
		fmt.Fprintf(out, "  … %d more bytes; --json prints them all\n", len(payload)-shown)
	}
}
