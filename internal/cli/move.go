package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) moveCommand() *cobra.Command {
	var targetURL string
	var backlog, noGroup bool
	var sub brokers.Subscription
	command := &cobra.Command{
		Use:   "move {QUEUE [ID...] | --backlog TOPIC} --to-broker URL",
		Short: "Carry letters, or a subscription's backlog, to another broker",
		Long: `Carry letters to the parking queue of the same name on another broker, with their
history, trace, key and typed headers. Each is removed only after its copy is confirmed.

With --backlog it carries a subscription's ready messages and waiting retries instead,
and retries keep their attempts and due times. Stop or pause its consumers first.`,
		Example: `  tailrace move orders.billing.dlq --to-broker nats://127.0.0.1:4222
  tailrace move --backlog orders --group billing --to-broker postgres://app@db/shop`,
		Args:              positional(true, "QUEUE or TOPIC"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters := addFilterFlags(command)
	flags := addChangeFlags(command)
	command.Flags().StringVar(&targetURL, "to-broker", "", "the other broker's `URL` (default $TAILRACE_TO_BROKER)")
	command.Flags().BoolVar(&backlog, "backlog", false, "move a subscription's ready messages and waiting retries, and not letters")
	command.Flags().StringVar(&sub.Group, "group", "", "with --backlog, the route's `GROUP`")
	command.Flags().BoolVar(&noGroup, "no-group", false, "with --backlog, say that a TOPIC with a dot is one, and not <topic>.<group>")
	command.MarkFlagsMutuallyExclusive("group", "no-group")
	command.Flags().StringVar(&sub.Queue, "queue", "", "with --backlog, the route's `QUEUE`, if it names its own")
	command.Flags().StringVar(&sub.RetryQueue, "retry-queue", "", "with --backlog, the route's RetryQueue, if it names its own `PREFIX`")
	command.Flags().StringVar(&sub.DeadLetterQueue, "dead-letter-queue", "", "with --backlog, the route's parking `QUEUE`, if it names its own")
	for _, name := range filterNames {
		command.MarkFlagsMutuallyExclusive("backlog", name)
	}
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx := command.Context()
		filter, err := filters.parse(command, args[1:])
		switch targetURL = cmp.Or(targetURL, os.Getenv("TAILRACE_TO_BROKER")); {
		case err != nil:
			return err
		case targetURL == "":
			return usagef("no target: pass --to-broker URL or set TAILRACE_TO_BROKER")
		case strings.HasPrefix(strings.ToLower(strings.TrimSpace(targetURL)), "memory:"):
			return usagef("a memory broker ends with this command, and would take the messages with it")
		case backlog && len(args) > 1:
			return usagef("unexpected argument %q", args[1])
		case backlog && strings.Contains(args[0], ".") && sub.Group+sub.Queue == "" && !noGroup: // The target would subscribe to the wrong topic.
			return usagef("%q may be a topic and a group; pass the topic with --group, or --no-group", args[0])
		case !backlog && sub.Group+sub.Queue+sub.RetryQueue+sub.DeadLetterQueue != "":
			return usagef("--group and the queue names go with --backlog; letters are named by their parking queue")
		}
		if err := a.connect(ctx); err != nil {
			return err
		}
		a.announce()
		target, err := brokers.Open(ctx, targetURL)
		if err != nil {
			return fmt.Errorf("--to-broker: %w", err)
		}
		defer target.Close()
		if sub.Topic = args[0]; backlog {
			return a.moveBacklog(ctx, sub, target, flags)
		}
		return a.moveLetters(ctx, args[0], filter, target, flags)
	}
	return command
}

func (a *app) moveLetters(ctx context.Context, queue string, filter triage.Filter, target *brokers.Broker, flags *changeFlags) error {
	if _, err := triage.Depth(ctx, target, queue); errors.Is(err, brokers.ErrQueueNotFound) { // The URL may have a typo.
		fmt.Fprintf(a.status, "note: %s has no %s yet, and will get one\n", safetext.Line(target.String()), safetext.Line(queue))
	}
	where := ", to " + safetext.Line(target.String())
	if flags.yes && !flags.dryRun { // A plan that nobody reads would double the time.
		bar := a.newProgress("move", -1)
		moved, err := triage.Move(ctx, a.broker, target, queue, filter, *flags.operator, bar.set)
		if bar.clear(); err != nil && moved.Count == 0 {
			return err
		}
		return a.concludeRemoval(moved, "moved", where, err)
	}
	return a.remove(ctx, queue, filter, flags, removal{"move", "moved", where, func(s *triage.Selection) (triage.Tally, error) {
		return s.Move(ctx, target, *flags.operator)
	}})
}

func (a *app) moveBacklog(ctx context.Context, sub brokers.Subscription, target *brokers.Broker, flags *changeFlags) error {
	stats, err := a.broker.Stats(ctx, sub)
	if err != nil {
		return err
	}
	describe := func(verb string, moved triage.Moved) string {
		return fmt.Sprintf("%s %d ready and %d waiting, to %s", verb, moved.Ready, moved.Waiting, safetext.Line(target.String()))
	}
	report := func(verb string, moved triage.Moved) error {
		if a.json {
			return a.printJSON(moved)
		}
		_, err := fmt.Fprintln(a.out, describe(verb, moved))
		return err
	}
	planned := triage.Moved{Ready: stats.Ready, Waiting: stats.Waiting}
	if flags.dryRun {
		return report("would move", planned)
	}
	fmt.Fprintln(a.status, describe("will move", planned))
	if err := a.consent(ctx, flags, "Go ahead?", "moved"); err != nil {
		return err
	}
	bar := a.newProgress("move", -1)
	moved, err := triage.MoveBacklog(ctx, a.broker, target, sub, *flags.operator, bar.set)
	bar.clear()
	if err == nil && moved.Left > 0 {
		err = fmt.Errorf("the source still has %d messages; stop its producers and consumers, and run this again", moved.Left)
	}
	return cmp.Or(report("moved", moved), err)
}
