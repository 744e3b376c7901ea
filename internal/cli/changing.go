package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/triage"
)

// changeFlags are those of every command that plans a change, and asks.
type changeFlags struct {
	yes, dryRun bool
	operator    *triage.Operator
}

func addChangeFlags(command *cobra.Command) *changeFlags {
	f := &changeFlags{operator: addOperatorFlags(command)}
	command.Flags().BoolVarP(&f.yes, "yes", "y", false, "do not ask")
	command.Flags().BoolVar(&f.dryRun, "dry-run", false, "only print the plan")
	return f
}

func addOperatorFlags(command *cobra.Command) *triage.Operator {
	operator := &triage.Operator{}
	command.Flags().StringVar(&operator.Name, "as", "", "the `NAME` for the audit trail (default user@host)")
	command.Flags().BoolVar(&operator.NoAudit, "no-audit", false, "leave no audit record, for a user who may not write one")
	return operator
}

// removal describes a command that takes letters out of a queue.
type removal struct {
	// verb and done are as in "discard" and "discarded". where completes a sentence with either.
	verb, done, where string
	run               func(*triage.Selection) (triage.Tally, error)
}

// remove plans a removal, asks, and runs it.
func (a *app) remove(ctx context.Context, queue string, filter triage.Filter, flags *changeFlags, r removal) error {
	selection, err := triage.Select(ctx, a.broker, queue, filter)
	if err != nil {
		return err
	}
	a.announce()
	if flags.dryRun || selection.Count == 0 {
		return a.concludeRemoval(selection.Tally, "would "+r.verb, r.where, nil)
	}
	fmt.Fprintf(a.status, "will %s %s%s\n", r.verb, summarize(selection.ByReason), r.where)
	if err := a.consent(ctx, flags, "Go ahead?", r.done); err != nil {
		return err
	}
	bar := a.newProgress(r.verb, selection.Count)
	selection.Progress = bar.set
	removed, err := r.run(selection)
	bar.clear()
	if gone := selection.Count - removed.Count; err == nil && gone > 0 {
		fmt.Fprintln(a.status, countLetters(gone), "had already left the queue")
	}
	return a.concludeRemoval(removed, r.done, r.where, err)
}

func (a *app) concludeRemoval(tally triage.Tally, verb, where string, err error) error {
	if a.json {
		_ = a.printJSON(tally) // Flushing reports a failure.
	} else {
		fmt.Fprintf(a.out, "%s %s%s\n", verb, summarize(tally.ByReason), where)
	}
	if err != nil {
		return err
	}
	return unknownIDs(tally.UnknownIDs)
}

func unknownIDs(ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	return fmt.Errorf("no matching letter has the id or message id %q", ids)
}
