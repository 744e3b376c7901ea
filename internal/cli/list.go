package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) listCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "list QUEUE",
		Short: "List the letters in a parking queue",
		Example: `  tailrace list orders.dlq
  tailrace list orders.dlq --reason expired,maxlen --since 2h --json
  tailrace list orders.dlq --where 'payload.customer.country == "NL"'`,
		Args:              positional(false, "QUEUE"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters := addFilterFlags(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		filter, err := filters.parse(command, nil)
		if err != nil {
			return err
		}
		return a.list(command.Context(), args[0], filter)
	}
	return command
}

// tableRows bounds the memory that lining up columns takes.
const tableRows = 1000

func (a *app) list(ctx context.Context, queue string, filter triage.Filter) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	table := newTable(a.out)
	defer table.Flush()
	total := 0
	counts := map[deadletter.Reason]int{}
	for letter, err := range triage.Scan(ctx, a.broker, queue, filter) {
		if err != nil {
			return err
		}
		a.announce()
		if letter = a.redaction.Apply(&letter); a.json {
			err = a.printLetterJSON(&letter)
		} else {
			err = printRow(table, &letter, total)
		}
		if err != nil {
			return err
		}
		counts[letter.Reason]++
		total++
	}
	a.announce()
	if err := cmp.Or(table.Flush(), a.out.Flush()); err != nil || a.json {
		return err
	}
	fmt.Fprintln(a.status, summarize(counts)+unlessZero(total == 0 || total != filter.Limit, "; stopped at --limit"))
	return nil
}

func printRow(table *tabwriter.Writer, letter *deadletter.Letter, row int) error {
	if row == 0 {
		fmt.Fprintln(table, "ID\tREASON\tATTEMPTS\tLAST FAILED\tORIGIN\tMESSAGE\tERROR")
	}
	fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
		letter.ID, letter.Reason, formatAttempts(letter.Attempts), formatTime(letter.LastFailedAt, time.RFC3339),
		formatOrigin(&letter.Origin), cell(letter.MessageID, 36), cell(letter.Error.Message, 80))
	if row%tableRows == tableRows-1 {
		return table.Flush()
	}
	return nil
}

// formatOrigin adds a record's place as Kafka's tools write it: orders[0]@42.
func formatOrigin(origin *deadletter.Origin) string {
	text := formatQueue(safetext.Fit(origin.Queue, 80), origin.Inferred)
	if origin.Partition != nil {
		text += fmt.Sprintf("[%d]", *origin.Partition)
	}
	if origin.Offset != nil {
		text += fmt.Sprintf("@%d", *origin.Offset)
	}
	return text
}

func summarize(counts map[deadletter.Reason]int) string {
	total, parts := 0, []string{}
	for _, reason := range slices.Sorted(maps.Keys(counts)) {
		total += counts[reason]
		parts = append(parts, fmt.Sprint(counts[reason], " ", reason))
	}
	summary := countLetters(total)
	if total > 0 {
		summary += ": " + strings.Join(parts, ", ")
	}
	return summary
}
