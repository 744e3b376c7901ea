package cli

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

// completionPatience is how long a shell waits for the broker.
const completionPatience = 3 * time.Second

func completeWith(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
}

// completeFirst offers names from the broker for a command's first argument.
func (a *app) completeFirst(namesOf func(triage.ParkingQueue) []string) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(command.Context(), completionPatience)
		defer cancel()
		if len(args) > 0 || a.connect(ctx) != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		queues, _ := triage.Queues(ctx, a.broker) // Nothing is offered then.
		for _, queue := range queues {
			for _, name := range namesOf(queue) {
				// Shells expand what they are offered, so only plain names are.
				if strings.HasPrefix(name, prefix) && safetext.ShellWord(name) == name {
					names = append(names, name)
				}
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func (a *app) completeQueue() cobra.CompletionFunc {
	return a.completeFirst(func(queue triage.ParkingQueue) []string { return []string{queue.Name} })
}

func (a *app) completeSubscription() cobra.CompletionFunc {
	return a.completeFirst(func(queue triage.ParkingQueue) (names []string) {
		for _, sub := range queue.Subscriptions {
			names = append(names, sub.Name)
		}
		return names
	})
}
