package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) queuesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "queues",
		Short: "List the parking queues, with their depths and waiting retries",
		Long: `List the parking queues, with their depths and waiting retries. It reads no letter.
Other frameworks' queues are found by their names, such as orders-dlt or orders_error,
and on RabbitMQ by what dead-letters into them.`,
		Example: "  tailrace queues\n  tailrace queues --json | jq -r 'select(.depth > 0) | .name'",
		Args:    positional(false),
		RunE: func(command *cobra.Command, _ []string) error {
			if err := a.connect(command.Context()); err != nil {
				return err
			}
			queues, err := triage.Queues(command.Context(), a.broker)
			if queues == nil {
				return err
			}
			a.announce()
			if a.json {
				return cmp.Or(printEach(a, queues), err)
			}
			return cmp.Or(a.printQueues(queues), err)
		},
	}
}

func (a *app) printQueues(queues []triage.ParkingQueue) error {
	if len(queues) == 0 {
		fmt.Fprintln(a.status, "no parking queues")
		return nil
	}
	table := newTable(a.out)
	fmt.Fprintln(table, "QUEUE\tPARKED\tWAITING\tREADY\tSUBSCRIPTIONS")
	for _, queue := range queues {
		ready, names := 0, make([]string, len(queue.Subscriptions))
		for i, sub := range queue.Subscriptions {
			if ready, names[i] = ready+sub.Ready, sub.Name; sub.Paused {
				names[i] += " (paused)"
			}
		}
		depth := fmt.Sprint(queue.Depth, unlessZero(!queue.Partial, "+ (being read)"))
		if len(names) == 0 {
			fmt.Fprintf(table, "%s\t%s\t-\t-\t%s\n", safetext.Line(queue.Name), depth, unknown)
		} else {
			fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%s\n", safetext.Line(queue.Name), depth, queue.Waiting, ready, cell(strings.Join(names, ", "), 200))
		}
	}
	return table.Flush()
}

func (a *app) pauseCommand() *cobra.Command {
	return a.switchCommand(true, &cobra.Command{
		Use:   "pause SUBSCRIPTION",
		Short: "Stop a subscription's intake in every replica",
		Long: `Stop a subscription's intake in every replica, within a few seconds. Running handlers
finish, and messages wait in the broker. It lasts until 'tailrace resume', across restarts.
Only Tailrace routes obey it. A subscription is named <topic> or <topic>.<group>.`,
		Example: "  tailrace pause orders.billing",
	})
}

func (a *app) resumeCommand() *cobra.Command {
	return a.switchCommand(false, &cobra.Command{Use: "resume SUBSCRIPTION", Short: "Undo a pause", Example: "  tailrace resume orders.billing"})
}

func (a *app) switchCommand(paused bool, command *cobra.Command) *cobra.Command {
	command.Args, command.ValidArgsFunction = positional(false, "SUBSCRIPTION"), a.completeSubscription()
	operator := addOperatorFlags(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		if err := a.connect(command.Context()); err != nil {
			return err
		}
		if err := triage.SetPaused(command.Context(), a.broker, args[0], paused, *operator); err != nil {
			return err
		}
		a.announce()
		if a.json {
			return a.printJSON(struct {
				Subscription string `json:"subscription"`
				Paused       bool   `json:"paused"`
			}{args[0], paused})
		}
		fmt.Fprintf(a.out, "%sd %s; its replicas follow within a few seconds\n", command.Name(), safetext.Line(args[0]))
		return nil
	}
	return command
}
