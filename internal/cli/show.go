package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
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
	var payloadOnly bool
	command := &cobra.Command{
		Use:   "show QUEUE [ID]",
		Short: "Tell a letter's story",
		Long: `Tell a letter's story: its timeline, error, stack, trace, headers and payload.
ID is a letter's id, or a message id, which several letters may share. Filters can stand in for it.`,
		Example: `  tailrace show orders.dlq 3fa85f6457174562
  tailrace show orders.dlq --cause 5d41402abc --limit 1
  tailrace show orders.dlq order-1041 --payload > payload.bin`,
		ValidArgsFunction: a.completeQueue(),
		Args: func(command *cobra.Command, args []string) error {
			if len(args) == 1 && slices.ContainsFunc(filterNames, command.Flags().Changed) {
				return positional(false, "QUEUE")(command, args)
			}
			return positional(false, "QUEUE", "ID")(command, args)
		},
	}
	filters := addFilterFlags(command)
	command.Flags().BoolVar(&payloadOnly, "payload", false, "write only the first letter's payload, byte for byte unless to a terminal")
	command.RunE = func(command *cobra.Command, args []string) error {
		filter, err := filters.parse(command, args[1:])
		if err != nil {
			return err
		}
		if payloadOnly {
			filter.Limit = 1
		}
		return a.show(command.Context(), args[0], filter, payloadOnly)
	}
	return command
}

func (a *app) show(ctx context.Context, queue string, filter triage.Filter, payloadOnly bool) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	found := false
	for letter, err := range triage.Scan(ctx, a.broker, queue, filter) {
		if err != nil {
			return err
		}
		a.announce()
		cause := triage.CauseOf(&letter)
		switch letter = a.redaction.Apply(&letter); {
		case payloadOnly && isTerminal(os.Stdout):
			_, err = fmt.Fprintln(a.out, safetext.Block(string(letter.Message.Payload)))
		case payloadOnly:
			_, err = a.out.Write(letter.Message.Payload)
		case a.json:
			err = a.printLetterJSON(&letter)
		default:
			fmt.Fprint(a.out, unlessZero(!found, "\n"))
			printLetter(a.out, &letter, cause)
		}
		if found = true; err != nil {
			return err
		}
	}
	switch {
	case found:
		return nil
	case len(filter.IDs) == 1:
		return fmt.Errorf("no letter in %q has the id or message id %q", queue, filter.IDs[0])
	default:
		return fmt.Errorf("no letter in %q matches", queue)
	}
}

func printLetter(out io.Writer, letter *deadletter.Letter, cause string) {
	origin, failure, p := &letter.Origin, &letter.Error, &letter.Message.Properties
	printFields(out, "", [][2]string{
		{"Letter", letter.ID}, {"Message", cmp.Or(letter.MessageID, unknown)},
		{"Business id", letter.BusinessID}, {"Reason", string(letter.Reason)}, {"Cause", cause}, {"Remedy", letter.Reason.Remedy()},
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
		fmt.Fprint(out, "\n", bold("Stack"), "\n", indent(safetext.Block(failure.Stack)))
	}

	var timeline [][2]string
	for _, step := range triage.Timeline(letter) {
		timeline = append(timeline, [2]string{formatTime(step.At, preciseTime), describeStep(step)})
	}
	printFields(out, "Timeline", timeline)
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
		fmt.Fprintf(out, "\n%s\n", bold(title))
		margin = "  "
	}
	table := newTable(out)
	defer table.Flush()
	for _, field := range fields {
		fmt.Fprintf(table, "%s%s\t%s\n", margin, safetext.Line(field[0]), safetext.Line(field[1]))
	}
}

func describeStep(step triage.Step) string {
	text := step.Text
	if step.Error != "" {
		text += ": " + step.Error
	}
	if step.Wait > 0 {
		text += fmt.Sprintf("; retry in %v", step.Wait)
	}
	if step.TraceID != "" {
		text += ", leaving trace " + step.TraceID
	}
	return text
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
		fmt.Fprint(out, "\n", bold("Payload"), " (null)\n")
		return
	}
	fmt.Fprintf(out, "\n%s (%d bytes)\n", bold("Payload"), len(payload))
	shown := shownText
	if !utf8.Valid(payload) || slices.Contains(payload, 0) {
		shown = shownBinary
		fmt.Fprint(out, indent(hex.Dump(payload[:min(len(payload), shown)])))
	} else if wide := 100; len(payload) > wide && len(payload) <= shown && json.Valid(payload) {
		var laidOut bytes.Buffer
		_ = json.Indent(&laidOut, payload, "", "  ") // It is valid.
		fmt.Fprint(out, indent(safetext.Block(safetext.Fit(laidOut.String(), 8*shown))))
	} else if len(payload) > 0 {
		fmt.Fprint(out, indent(safetext.Block(string(payload[:min(len(payload), shown)]))))
	}
	if len(payload) > shown {
		fmt.Fprintf(out, "  … %d more bytes; --payload prints them all\n", len(payload)-shown)
	}
}
