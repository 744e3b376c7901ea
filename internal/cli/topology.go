package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/triage"
)

// routeFlags mirror the fields of a route that shape its topology.
type routeFlags struct {
	groups []string
	sub    brokers.Subscription
	retry  middleware.RetryPolicy
}

func (f *routeFlags) addTo(command *cobra.Command) {
	flags := command.Flags()
	flags.StringSliceVar(&f.groups, "group", nil, "the route's `GROUP`; repeat it for several")
	flags.StringVar(&f.sub.Queue, "queue", "", "the work queue's `NAME` (default TOPIC or TOPIC.GROUP)")
	flags.StringVar(&f.sub.RetryQueue, "retry-queue", "", "the `PREFIX` of the queues where retries wait (default QUEUE.retry)")
	flags.StringVar(&f.sub.DeadLetterQueue, "dead-letter-queue", "", "the parking queue's `NAME` (default QUEUE.dlq)")
	flags.IntVar(&f.retry.MaxAttempts, "max-attempts", 0, "Retry.MaxAttempts: `N` attempts in all (default 5)")
	flags.DurationVar(&f.retry.Initial, "initial", 0, "Retry.Initial: the first `WAIT` (default 1s)")
	flags.Float64Var(&f.retry.Multiplier, "multiplier", 0, "Retry.Multiplier: the `FACTOR` between waits (default 5)")
	flags.DurationVar(&f.retry.Max, "max-wait", 0, "Retry.Max: the longest `WAIT` (default 10m)")
	flags.DurationSliceVar(&f.retry.Waits, "waits", nil, "Retry.Waits: a list of `WAITS`, such as 5s,1m,10m")
	flags.Float64Var(&f.retry.Jitter, "jitter", 0, "Retry.Jitter: the `FRACTION` by which waits vary (default 0.25)")
	flags.BoolVar(&f.retry.NoJitter, "no-jitter", false, "Retry.NoJitter: waits do not vary")
	flags.DurationVar(&f.sub.Limits.TTL, "ttl", 0, "Limits.TTL: park messages that waited this long (`DURATION`)")
	flags.IntVar(&f.sub.Limits.MaxLength, "max-length", 0, "Limits.MaxLength: park the oldest of more than `N` messages")
	flags.IntVar(&f.sub.Limits.Deliveries, "deliveries", 0, "Limits.Deliveries: park a message that was returned more than `N` times")
	for _, name := range []string{"group", "queue", "retry-queue", "dead-letter-queue", "max-attempts", "initial", "multiplier",
		"max-wait", "waits", "jitter", "ttl", "max-length", "deliveries"} {
		completeWith(command, name)
	}
}

func (f *routeFlags) subscriptions(command *cobra.Command, topic string) (subs []brokers.Subscription, err error) {
	if command.Flags().Changed("jitter") && f.retry.Jitter == 0 {
		f.retry.NoJitter = true
	}
	if err := f.retry.Validate(); err != nil {
		return nil, usageError{err}
	}
	f.sub.Topic, f.sub.RetryWaits = topic, f.retry.Ranges()
	if len(f.groups) == 0 {
		f.groups = []string{""}
	}
	for _, f.sub.Group = range f.groups {
		subs = append(subs, f.sub)
	}
	if _, err := driver.ResolveAll(nil, subs); err != nil {
		return nil, usageError{err}
	}
	return subs, nil
}

func (a *app) topologyCommand() *cobra.Command {
	var route routeFlags
	var definitions definitionsFlags
	var apply, offline bool
	var operator *triage.Operator
	command := &cobra.Command{
		Use:   "topology TOPIC",
		Short: "Print or create the queues that a route needs",
		Long: `Print or create the queues that a route needs, so that it can run without the
right to create any. Give the route's retry policy, unless that is the default.

On RabbitMQ it prints definitions to import, with the permissions that a service
and an operator need. Dead-lettering is set by a policy, which can be changed while
services run. It fits what exists, removes nothing, and shadows no policy.
Other brokers take only --apply.`,
		Example: `  tailrace topology orders --group billing > orders.json
  tailrace topology orders --group billing,shipping --waits 5s,1m,10m --apply
  tailrace topology orders --offline --vhost shop | rabbitmqctl import_definitions`,
		Args:              positional(false, "TOPIC"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(command *cobra.Command, args []string) error {
			if apply && (offline || definitions.path != "") {
				return usagef("--apply needs a broker, not --offline or --definitions")
			}
			if err := definitions.check(command, offline); err != nil {
				return err
			}
			subs, err := route.subscriptions(command, args[0])
			if err != nil {
				return err
			}
			if apply {
				return a.applyTopology(command.Context(), *operator, subs)
			}
			return a.printTopology(command.Context(), subs, definitions, offline)
		},
	}
	route.addTo(command)
	definitions.addTo(command)
	operator = addOperatorFlags(command)
	command.Flags().BoolVar(&apply, "apply", false, "create what is missing")
	command.Flags().BoolVar(&offline, "offline", false, "print for an empty RabbitMQ virtual host, with no broker")
	return command
}

func (a *app) printTopology(ctx context.Context, subs []brokers.Subscription, definitions definitionsFlags, offline bool) (err error) {
	var plan triage.Topology
	fitTo := func(existing io.Reader) error {
		plan, err = rabbitmq.PlanDefinitions(existing, definitions.vhost, subs...)
		return err
	}
	switch {
	case definitions.path != "":
		err = definitions.read(fitTo)
	case offline:
		err = fitTo(nil)
	default:
		if err = a.connect(ctx); err != nil {
			return fmt.Errorf("%w; or pass --offline", err)
		}
		if plan, err = triage.PlanTopology(ctx, a.broker, subs...); errors.Is(err, errors.ErrUnsupported) {
			return fmt.Errorf("%w; pass --apply", err)
		} else if err == nil {
			a.announce()
		}
	}
	if err != nil {
		return err
	}
	document := bytes.NewBuffer(plan.Definitions)
	if !a.json {
		document = new(bytes.Buffer)
		if err := json.Indent(document, plan.Definitions, "", "  "); err != nil {
			return err
		}
	}
	fmt.Fprintln(a.out, safetext.Block(document.String()))
	return a.reviewTopology(plan)
}

func (a *app) applyTopology(ctx context.Context, operator triage.Operator, subs []brokers.Subscription) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	applied, err := triage.ApplyTopology(ctx, a.broker, operator, subs...)
	if err != nil && len(applied.Changes) == 0 {
		return err
	}
	a.announce()
	if a.json {
		err = errors.Join(err, a.printJSON(applied))
	} else {
		for _, change := range applied.Changes {
			fmt.Fprintln(a.out, "declared", safetext.Line(change))
		}
		if len(applied.Changes) == 0 {
			fmt.Fprintln(a.out, "nothing was missing")
		}
		for _, g := range applied.Grants {
			fmt.Fprintf(a.out, "the %s of %s needs configure, write and read on: %s %s %s\n", g.Role, safetext.Line(g.Subscription),
				safetext.ShellWord(g.Configure), safetext.ShellWord(g.Write), safetext.ShellWord(g.Read))
			for _, tag := range g.Tags {
				fmt.Fprintln(a.out, "  and the user tag", tag)
			}
		}
	}
	if err != nil {
		return err
	}
	return a.reviewTopology(applied)
}

// reviewTopology says what the topology could not put right.
func (a *app) reviewTopology(plan triage.Topology) error {
	if err := a.out.Flush(); err != nil {
		return err
	}
	for _, note := range plan.Notes {
		fmt.Fprintln(a.status, "note:", safetext.Line(note))
	}
	triage.SortFindings(plan.Findings)
	printFindings(a.status, plan.Findings)
	if countWith(driver.SeverityError, plan.Findings) > 0 {
		return fmt.Errorf("with what is already there, this topology has %s", summarizeFindings(plan.Findings))
	}
	return nil
}
