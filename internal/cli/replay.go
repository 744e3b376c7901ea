package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tailrace-go/tailrace/triage"
)

type replayFlags struct {
	options     triage.ReplayOptions
	yes, dryRun bool
}

func (a *app) replayCommand() *cobra.Command {
	var reasons reasonsFlag
	var flags replayFlags
	command := &cobra.Command{
		Use:   "replay QUEUE [ID...]",
		Short: "Send letters back to the subscription where they failed",
		Long: `Send letters back to the subscription where they failed, with a full set of attempts.

Name letters by id, by message id or by --reason. With none of those, it takes
maxlen and exhausted. It shows its plan and asks, unless --yes. A letter is
removed only after its copy is confirmed, so it is safe to interrupt.

Many frameworks record only the topic or exchange that a letter came from. A
replay there reaches every group, so with --yes it also needs --fan-out.`,
		Example: `  tailrace replay orders.dlq --reason exhausted
  tailrace replay orders.dlq 3fa85f6457174562 --yes
  tailrace replay orders-dlt --reason rejected --fan-out --yes`,
		Args: positional(true, "QUEUE"),
		RunE: func(command *cobra.Command, args []string) (err error) {
			if flags.options.Reasons, err = reasons.parse(command); err != nil {
				return err
			}
			flags.options.IDs = append(flags.options.IDs, args[1:]...)
			switch changed := command.Flags().Changed; {
			case slices.Contains(flags.options.IDs, "") || changed("id") && len(flags.options.IDs) == 0:
				return usagef("an ID is empty")
			case changed("to") && flags.options.To == "":
				return usagef("--to is empty")
			case changed("to-topic") && flags.options.ToTopic == "":
				return usagef("--to-topic is empty")
			case changed("to") && changed("to-topic"):
				return usagef("pass --to or --to-topic, not both")
			}
			return a.replay(command.Context(), args[0], flags)
		},
	}
	reasons.addTo(command)
	command.Flags().StringArrayVar(&flags.options.IDs, "id", nil, "only the letter with this `ID` or message id; the same as an argument")
	command.Flags().StringVar(&flags.options.To, "to", "", "send to this `QUEUE` instead of each letter's origin")
	command.Flags().StringVar(&flags.options.ToTopic, "to-topic", "", "send to every group of this `TOPIC` or exchange instead")
	command.Flags().BoolVar(&flags.options.FanOut, "fan-out", false, "also take letters whose origin is a whole topic or exchange, and so reach every group")
	command.Flags().BoolVar(&flags.options.Force, "force", false, "also take letters that were already replayed three times")
	command.Flags().BoolVarP(&flags.yes, "yes", "y", false, "do not ask")
	command.Flags().BoolVar(&flags.dryRun, "dry-run", false, "only print the plan")
	return command
}

func (a *app) replay(ctx context.Context, queue string, flags replayFlags) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	if flags.yes && !flags.dryRun {
		return a.conclude(triage.Replay(ctx, a.broker, queue, flags.options))
	}
	if !flags.yes { // The plan shows the fan-out, and the answer to it is the consent.
		flags.options.FanOut = true
	}
	plan, err := triage.PlanReplay(ctx, a.broker, queue, flags.options)
	if err != nil {
		return err
	}
	a.announce()
	if flags.dryRun || plan.Replayed == 0 {
		return cmp.Or(a.printReport(plan.Report, "would replay", "would leave"), unfinished(plan.Report))
	}
	printGroups(a.status, plan.Report, "will replay", "will leave")
	if err := a.confirm(ctx, fmt.Sprintf("Replay %s?", countLetters(plan.Replayed))); err != nil {
		return err
	}
	return a.conclude(plan.Run(ctx))
}

func (a *app) confirm(ctx context.Context, question string) error {
	fmt.Fprintf(a.status, "%s [y/N] ", question)
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n') // No answer is a no.
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	var answer string
	select {
	case answer = <-answers:
	case <-ctx.Done():
	}
	interactive := term.IsTerminal(int(os.Stdin.Fd()))
	if !interactive || ctx.Err() != nil {
		fmt.Fprintln(a.status)
	}
	switch {
	case answer == "y" || answer == "yes":
		return nil
	case answer == "" && !interactive:
		return usagef("nothing was replayed: there is no terminal to ask on, so pass --yes")
	default:
		return errors.New("nothing was replayed")
	}
}

func (a *app) conclude(report triage.Report, err error) error {
	if err != nil && len(report.Groups) == 0 {
		return err
	}
	a.announce()
	return cmp.Or(err, a.printReport(report, "replayed", "left"), unfinished(report))
}

// unfinished fails a replay that did not do all that it was asked to.
func unfinished(report triage.Report) error {
	if len(report.UnknownIDs) > 0 {
		return fmt.Errorf("no matching letter has the id or message id %q", report.UnknownIDs)
	}
	for _, group := range report.Groups {
		if group.LeftBecause != "" && group.LeftBecause != triage.NeedsDecision {
			return errors.New("some of the selected letters stay parked")
		}
	}
	return nil
}

func (a *app) printReport(report triage.Report, replayed, left string) error {
	if a.json {
		return a.printJSON(report)
	}
	printGroups(a.out, report, replayed, left)
	return a.out.Flush()
}

func printGroups(out io.Writer, report triage.Report, replayed, left string) {
	if report.Replayed == 0 {
		fmt.Fprintln(out, replayed, countLetters(0))
	}
	for _, group := range report.Groups {
		letters := fmt.Sprintf("%s (%s)", countLetters(group.Count), group.Reason)
		target := formatQueue(group.Target, group.Inferred)
		reach := ""
		if group.FanOut {
			target, reach = "topic "+target, ", which reaches every group"
		}
		switch group.LeftBecause {
		case "":
			fmt.Fprintf(out, "%s %s to %s%s\n", replayed, letters, target, reach)
		case triage.NeedsConsent:
			fmt.Fprintf(out, "%s %s: its origin is %s%s; pass --fan-out, --to QUEUE or --to-topic TOPIC\n", left, letters, target, reach)
		case triage.NeedsDecision:
			fmt.Fprintf(out, "%s %s: %s, then pass --reason %s\n", left, letters, group.Reason.Remedy(), group.Reason)
		case triage.ReplayedOften:
			fmt.Fprintf(out, "%s %s: already replayed three times; pass --force\n", left, letters)
		case triage.NoTarget:
			fmt.Fprintf(out, "%s %s: its origin is %s; pass --to QUEUE or --to-topic TOPIC\n", left, letters, target)
		case triage.NotStored:
			fmt.Fprintf(out, "%s %s: %s did not store them\n", left, letters, target)
		}
	}
}
