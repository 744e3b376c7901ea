package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) auditCommand() *cobra.Command {
	var options triage.AuditOptions
	var period periodFlags
	var forget string
	command := &cobra.Command{
		Use:   "audit [QUEUE]",
		Short: "Print who changed what, and how it went",
		Long: `Print the audit trail of a parking queue or a subscription, or of all, oldest first.
The trail is kept on the broker, in <subscription>.audit-trail, until --forget shortens it.
--json also has each change's filter, and an edited letter's original.`,
		Example: `  tailrace audit --since 7d
  tailrace audit orders.dlq --letters --json
  tailrace audit orders.dlq --forget 365d`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeQueue(),
	}
	period.addTo(command, "changes that began")
	command.Flags().BoolVar(&options.Letters, "letters", false, "also name the letters of each change")
	command.Flags().StringVar(&forget, "forget", "", "remove QUEUE's changes from before this `TIME`")
	flags := addChangeFlags(command)
	command.RunE = func(command *cobra.Command, args []string) (err error) {
		ctx := command.Context()
		if options.Since, options.Before, err = period.parse(); err != nil {
			return err
		}
		options.Queue, options.Redaction = strings.Join(args, ""), a.redaction
		if forget != "" {
			return a.forget(ctx, options.Queue, forget, flags)
		}
		if err := a.connect(ctx); err != nil {
			return err
		}
		changes, err := triage.Audit(ctx, a.broker, options)
		if err != nil && len(changes) == 0 {
			return err
		}
		if a.announce(); a.json {
			return cmp.Or(printEach(a, changes), err)
		}
		return cmp.Or(a.printChanges(changes), err)
	}
	return command
}

func (a *app) forget(ctx context.Context, queue, when string, flags *changeFlags) error {
	before, err := parseTimeFlag("forget", when)
	if err != nil {
		return err
	} else if queue == "" {
		return usagef("--forget needs a QUEUE")
	}
	if err := a.connect(ctx); err != nil {
		return err
	}
	old, err := triage.Audit(ctx, a.broker, triage.AuditOptions{Queue: queue, Before: before})
	if err != nil {
		return err
	}
	a.announce()
	verb, forgotten := "would forget", len(old)
	if !flags.dryRun && forgotten > 0 {
		fmt.Fprintf(a.status, "will forget %s from before %s\n", countOf(forgotten, "change"), formatTime(before, time.RFC3339))
		if err := a.consent(ctx, flags, "Go ahead?", "forgotten"); err != nil {
			return err
		}
		if forgotten, err = triage.ForgetChanges(ctx, a.broker, queue, before, *flags.operator); err != nil {
			return err
		}
		verb = "forgot"
	}
	if a.json {
		return a.printJSON(map[string]int{"forgotten": forgotten})
	}
	fmt.Fprintln(a.out, verb, countOf(forgotten, "change"))
	return nil
}

func (a *app) printChanges(changes []triage.Change) error {
	if len(changes) == 0 {
		fmt.Fprintln(a.status, "no changes on record")
		return nil
	}
	table := newTable(a.out)
	fmt.Fprintln(table, "WHEN\tWHO\tACTION\tQUEUE\tOUTCOME\tDETAIL")
	for _, change := range changes {
		selected, _ := json.Marshal(change.Filter) // It was decoded from JSON.
		detail := strings.TrimSpace(change.Detail + " " + unlessZero(len(selected) <= len("{}"), string(selected)))
		outcome := cmp.Or(change.Outcome, fmt.Sprintf("running, or killed, after %d", change.Count))
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", formatTime(change.At, time.RFC3339), cell(change.Who, 60), cell(change.Action, 20),
			cell(change.Queue, 80), cell(outcome, 120), cell(detail, 120))
		for _, letter := range change.Letters {
			fmt.Fprintf(table, "\t\t\t\t%s\t%s\n", cell(letter.ID, 16), safetext.Line(letter.MessageID))
		}
	}
	return table.Flush()
}
