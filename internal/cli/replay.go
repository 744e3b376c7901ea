package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) replayCommand() *cobra.Command {
	var options triage.ReplayOptions
	var canary, noCanary bool
	var maxBacklog uint32
	command := &cobra.Command{
		Use:   "replay QUEUE [ID...]",
		Short: "Send letters back to the subscription where they failed",
		Long: `Send letters back to the subscription where they failed, with a full set of attempts.

With no reason, cause or id named, it takes maxlen and exhausted. It prints its plan
and asks, unless --yes. A letter is removed only after its copy is confirmed, so it is
safe to interrupt and to run again. It waits while the target's backlog is high.

Over 100 letters go in waves: 4 of each cause, then twice as many each time, until a
cause fails again or stays silent. Tailrace routes report how they did. For other
consumers it waits --settle after each wave, and looks for letters that came back.

A plan warns of letters that would reach every group of a topic, and of origins that
could be forged. With --yes those need --fan-out, and --origin or --trust-origins.`,
		Example: `  tailrace replay orders.dlq
  tailrace replay orders.dlq --cause 5d41402abc --rate 50 --yes
  tailrace replay orders.dlq 3fa85f6457174562 --edit
  tailrace replay orders-dlt --reason rejected --fan-out --yes`,
		Args:              positional(true, "QUEUE"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters, flags, edits := addFilterFlags(command), addChangeFlags(command), addEditFlags(command)
	set := command.Flags()
	set.StringVar(&options.To, "to", "", "send to this `QUEUE` instead of each letter's origin")
	set.StringVar(&options.ToTopic, "to-topic", "", "send to every group of this `TOPIC` or exchange instead")
	set.BoolVar(&options.FanOut, "fan-out", false, "also take letters whose origin is a whole topic or exchange, and so reach every group")
	set.BoolVar(&options.TrustOrigins, "trust-origins", false, "also take letters whose origin only their own headers tie to this queue")
	set.BoolVar(&options.Force, "force", false, "also take letters that were already replayed three times")
	set.Float64Var(&options.Rate, "rate", 0, "send at most `N` letters a second")
	set.Uint32Var(&maxBacklog, "max-backlog", 0, "wait while the target holds `N` messages (default 10000, or less under a length limit)")
	set.BoolVar(&canary, "canary", false, "send in waves, however few the letters are")
	set.BoolVar(&noCanary, "no-canary", false, "do not send in waves")
	set.Var((*ageFlag)(&options.Patience), "patience", "give up on a target that makes no progress for this long (default 30s)")
	set.Var((*ageFlag)(&options.Settle), "settle", "how long letters get to come back from a consumer without receipts (default 10s)")
	command.MarkFlagsMutuallyExclusive("to", "to-topic")
	command.MarkFlagsMutuallyExclusive("canary", "no-canary")
	command.RunE = func(command *cobra.Command, args []string) (err error) {
		if options.Filter, err = filters.parse(command, args[1:]); err != nil {
			return err
		}
		const highestRate = 1e9
		switch {
		case set.Changed("rate") && !(options.Rate > 0 && options.Rate <= highestRate):
			return usagef("--rate must be a number above 0")
		case set.Changed("max-backlog") && maxBacklog == 0:
			return usagef("--max-backlog must be above 0")
		case edits.wanted() && len(options.IDs) != 1:
			return usagef("an edit takes one ID")
		case canary:
			options.Canary = triage.CanaryOn
		case noCanary:
			options.Canary = triage.CanaryOff
		}
		options.MaxBacklog, options.Operator = int(maxBacklog), *flags.operator
		if !flags.yes { // The plan shows both, and the answer to it is the consent.
			options.FanOut, options.TrustOrigins = true, true
		}
		if err := a.connect(command.Context()); err != nil {
			return err
		}
		if edits.wanted() {
			return edits.finish(a.editAndReplay(command.Context(), args[0], options, flags, edits))
		}
		return a.replay(command.Context(), args[0], options, flags)
	}
	return command
}

// editAndReplay plans first, so that nobody edits a letter that would then stay parked.
func (a *app) editAndReplay(ctx context.Context, queue string, options triage.ReplayOptions, flags *changeFlags, edits *editFlags) error {
	plan, err := triage.PlanReplay(ctx, a.broker, queue, options)
	if err != nil {
		return err
	} else if plan.Replayed == 0 {
		return cmp.Or(a.printReport(&plan.Report, done), unfinished(&plan.Report))
	}
	if options.Edited, err = a.edit(ctx, queue, options.Filter, edits); err != nil {
		return err
	}
	a.announce()
	fmt.Fprintln(a.status, "edited; the original goes to the audit trail")
	return a.replay(ctx, queue, options, flags)
}

func (a *app) replay(ctx context.Context, queue string, options triage.ReplayOptions, flags *changeFlags) error {
	var bar progress
	options.Progress = func(p triage.Progress) { bar.setWaiting(p.Replayed, p.Waiting) }
	plan, err := triage.PlanReplay(ctx, a.broker, queue, options)
	if err != nil {
		return err
	}
	a.announce()
	if flags.dryRun {
		return cmp.Or(a.printReport(&plan.Report, planned), unfinished(&plan.Report))
	}
	if plan.Replayed > 0 {
		printGroups(a.status, &plan.Report, intended)
		if err := a.consent(ctx, flags, fmt.Sprintf("Replay %s?", countLetters(plan.Replayed)), "replayed"); err != nil {
			return err
		}
	}
	bar = a.newProgress("replay", max(1, plan.Replayed))
	began := time.Now()
	report, err := plan.Run(ctx)
	bar.clear()
	if ctx.Err() != nil {
		fmt.Fprintf(a.status, "stopping after %v; run it again for the rest\n", time.Since(began).Round(time.Second))
	}
	return cmp.Or(a.printReport(&report, done), err, unfinished(&report))
}

// unfinished fails a replay that did not do all that it was asked to.
func unfinished(report *triage.Report) error {
	for _, group := range report.Groups {
		if group.LeftBecause != "" && group.LeftBecause != triage.NeedsDecision {
			return cmp.Or(unknownIDs(report.UnknownIDs), errors.New("some of the selected letters stay parked"))
		}
	}
	for _, canary := range report.Canaries {
		if canary.Verdict == triage.Failed || canary.Verdict == triage.Silent {
			return fmt.Errorf("the last wave of cause %s was sent, and its verdict is: %s", canary.Cause, canary.Verdict)
		}
	}
	return unknownIDs(report.UnknownIDs)
}
