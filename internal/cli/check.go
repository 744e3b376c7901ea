package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) checkCommand() *cobra.Command {
	var maxDepth uint32
	var maxAge ageFlag
	command := &cobra.Command{
		Use:   "check [QUEUE...]",
		Short: "Exit 1 if a parking queue is too deep, or its letters too old",
		Long: `Exit 1 if a parking queue is too deep, or its letters too old; for cron and probes.
Without a QUEUE it checks all. --max-depth reads no letter. --max-age reads until it finds
one that is too old, and a letter that does not say when it was parked fails it too.`,
		Example:           "  tailrace check --max-depth 100 --max-age 2d\n  tailrace check orders.dlq --max-depth 0",
		Args:              positional(true),
		ValidArgsFunction: a.completeQueue(),
	}
	command.Flags().Uint32Var(&maxDepth, "max-depth", 0, "allow at most `N` letters in each queue")
	command.Flags().Var(&maxAge, "max-age", "allow no letter older than this, such as 2h or 7d")
	command.MarkFlagsOneRequired("max-depth", "max-age")
	command.RunE = func(command *cobra.Command, args []string) error {
		var bounds triage.Bounds
		if command.Flags().Changed("max-depth") {
			bounds.MaxDepth = new(int(maxDepth))
		}
		if command.Flags().Changed("max-age") {
			bounds.MaxAge = new(time.Duration(maxAge))
		}
		return a.check(command.Context(), args, bounds)
	}
	return command
}

func (a *app) check(ctx context.Context, queues []string, bounds triage.Bounds) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	queues, err := a.namedOrAll(ctx, queues)
	if err != nil {
		return err
	}
	if len(queues) == 0 { // The wrong broker must not pass for a healthy one.
		return errors.New("there are no parking queues to check")
	}
	a.announce()
	failed := 0
	for _, queue := range queues {
		result := triage.Check(ctx, a.broker, queue, bounds)
		if len(result.Problems) > 0 {
			failed++
		}
		switch {
		case a.json:
			_ = a.printJSON(result) // Flushing reports a failure.
		case len(result.Problems) > 0:
			fmt.Fprintf(a.out, "%s %s: %s\n", bad("FAIL"), safetext.Line(queue), safetext.Line(strings.Join(result.Problems, "; ")))
		default:
			fmt.Fprintf(a.out, "%s   %s: %s\n", good("ok"), safetext.Line(queue), countLetters(result.Depth))
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %s failed the check", failed, countOf(len(queues), "queue"))
	}
	return nil
}

func (a *app) namedOrAll(ctx context.Context, named []string) ([]string, error) {
	if len(named) > 0 {
		return named, nil
	}
	all, err := triage.Queues(ctx, a.broker)
	if all == nil {
		return nil, err
	}
	for _, queue := range all { // Not knowing what is paused is no matter here.
		named = append(named, queue.Name)
	}
	return named, nil
}
