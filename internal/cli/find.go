package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) findCommand() *cobra.Command {
	var options triage.FindOptions
	command := &cobra.Command{
		Use:   "find ID",
		Short: "Tell what happened to a message",
		Long: `Search every parking queue and the audit trail for a message id, trace id, business id,
correlation id or letter id. It says what it could not see, and exits 1 if there is
any such place, or if it finds nothing.`,
		Example: "  tailrace find order-1041\n  tailrace find 4bf92f3577b34da6a3ce929d0e0e4736 --queue orders.dlq",
		Args:    positional(false, "ID"),
		RunE: func(command *cobra.Command, args []string) error {
			if err := a.connect(command.Context()); err != nil {
				return err
			}
			options.Redaction = a.redaction
			found, err := triage.Find(command.Context(), a.broker, args[0], options)
			if err != nil {
				return fmt.Errorf("%w; --queue names the queues to search", err)
			}
			a.announce()
			if a.json {
				err = a.printJSON(found)
			} else {
				a.printFindings(&found)
			}
			switch {
			case len(found.Unseen) > 0:
				return cmp.Or(err, errors.New("the search was not complete"))
			case len(found.Parked)+len(found.Changes) == 0:
				return cmp.Or(err, fmt.Errorf("%q is not parked, and no operator has changed it", args[0]))
			}
			return err
		},
	}
	command.Flags().StringArrayVar(&options.Queues, "queue", nil, "search only this parking `QUEUE`, and its audit trail")
	_ = command.RegisterFlagCompletionFunc("queue", func(command *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		return a.completeQueue()(command, nil, prefix)
	})
	return command
}

func (a *app) printFindings(found *triage.Found) {
	for _, change := range found.Changes {
		for _, letter := range change.Letters {
			line := fmt.Sprintf("%s  %s by %s: letter %s of message %s in %s", formatTime(change.At, time.RFC3339),
				change.Action, change.Who, cmp.Or(letter.ID, "-"), cmp.Or(letter.MessageID, unknown), change.Queue)
			if letter.To != "" {
				line += ", to " + letter.To
			} else if change.Detail != "" {
				line += ", " + change.Detail
			}
			fmt.Fprintln(a.out, safetext.Line(line))
		}
	}
	for _, parked := range found.Parked {
		letter := &parked.Letter
		fmt.Fprintf(a.out, "%s  %s in %s as %s: message %s: %s\n  %s\n", formatTime(letter.LastFailedAt, time.RFC3339), bold("parked"),
			safetext.Line(parked.Queue), letter.Reason, cell(letter.MessageID, 80), cell(letter.Error.Message, 200),
			faint(a.inThisContext(safetext.Command("show", []string{parked.Queue, letter.ID}))))
	}
	fmt.Fprintln(a.out, "searched:", cell(cmp.Or(strings.Join(found.Searched, ", "), "nothing"), 500))
	for _, unseen := range found.Unseen {
		fmt.Fprintln(a.out, bad("could not see:"), safetext.Line(safetext.WithoutPasswords(unseen)))
	}
	fmt.Fprintln(a.out, "not visible: messages that are ready, running or waiting for a retry; handled ones leave no record")
}
