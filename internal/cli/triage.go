package cli

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) triageCommand() *cobra.Command {
	var all bool
	command := &cobra.Command{
		Use:   "triage QUEUE",
		Short: "Group a queue's letters into causes, each with its remedy",
		Long: `Group a queue's letters into causes, each with its remedy and the command that applies it.
A cause is a reason, an origin and an error whose ids, numbers, addresses and quoted
values are folded to *. Every letter is read; none is changed.`,
		Example:           "  tailrace triage orders.dlq\n  tailrace triage orders.dlq --since 2h --json",
		Args:              positional(false, "QUEUE"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters := addFilterFlags(command)
	command.Flags().BoolVar(&all, "all", false, fmt.Sprintf("print every cause, and not only the %d largest", shownCauses))
	command.RunE = func(command *cobra.Command, args []string) error {
		filter, err := filters.parse(command, nil)
		if err != nil {
			return err
		}
		if err := a.connect(command.Context()); err != nil {
			return err
		}
		causes, err := triage.Diagnose(command.Context(), a.broker, args[0], filter, a.redaction)
		if err != nil && len(causes) == 0 {
			return err
		}
		a.announce()
		for i := range causes {
			causes[i].Command = a.inThisContext(causes[i].Command, narrowingFlags(&filter)...)
		}
		if err != nil {
			err = fmt.Errorf("the counts are not complete: %w", err)
		}
		if a.json {
			return cmp.Or(printEach(a, causes), err)
		}
		a.printCauses(causes, all)
		return err
	}
	return command
}

const shownCauses = 20

func (a *app) printCauses(causes []triage.Cause, all bool) {
	total := 0
	for _, cause := range causes {
		total += cause.Count
	}
	fmt.Fprintf(a.out, "%s, %s\n", countLetters(total), countOf(len(causes), "cause"))
	for i, cause := range causes {
		if i == shownCauses && !all {
			fmt.Fprintf(a.out, "\n… and %s more; --all prints them\n", countOf(len(causes)-i, "cause"))
			return
		}
		origin := formatQueue(cause.Origin, cause.Inferred)
		if cause.FanOut {
			origin = "topic " + origin
		}
		fmt.Fprintf(a.out, "\n%s  %s from %s  %s\n", bold(countLetters(cause.Count)), bold(cause.Reason), origin, faint("cause "+cmp.Or(cause.ID, "various")))
		when := unknown
		if !cause.First.IsZero() {
			when = formatTime(cause.First, time.RFC3339) + " to " + formatTime(cause.Last, time.RFC3339)
		}
		for _, field := range [][2]string{
			{"error", cause.Pattern}, {"example", unlessZero(cause.ExampleError == cause.Pattern, cause.ExampleError)}, {"when", when},
			{"replays", unlessZero(cause.ReplayedOften == 0, fmt.Sprint(cause.ReplayedOften, " came back three times already"))},
			{"remedy", cause.Remedy}, {"run", cause.Command},
		} {
			if field[1] != "" {
				fmt.Fprintf(a.out, "  %s  %s\n", faint(fmt.Sprintf("%-7s", field[0])), safetext.Line(field[1]))
			}
		}
	}
}
