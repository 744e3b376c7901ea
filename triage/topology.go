package triage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
)

// Topology is what some subscriptions need of their broker.
type Topology = driver.Plan

// PlanTopology returns the subscriptions' topology as definitions, with the permissions
// that go with it, and changes nothing. Set their RetryWaits from the routes' policies.
// For a broker that imports no definitions, the error wraps [errors.ErrUnsupported].
func PlanTopology(ctx context.Context, broker *brokers.Broker, subs ...brokers.Subscription) (Topology, error) {
	subs, err := driver.ResolveAll(broker.Driver(), subs)
	if err != nil {
		return Topology{}, err
	}
	planner, ok := broker.Driver().(driver.Planner)
	if !ok {
		return Topology{}, fmt.Errorf("this broker imports no definitions, so its topology can be applied but not printed: %w", errors.ErrUnsupported)
	}
	return planner.Plan(ctx, subs)
}

// ApplyTopology creates what is missing of the subscriptions' topology, and removes
// nothing. It leaves a record in the audit trail of each that it may change.
func ApplyTopology(ctx context.Context, broker *brokers.Broker, operator Operator, subs ...brokers.Subscription) (Topology, error) {
	subs, err := driver.ResolveAll(broker.Driver(), subs)
	if err != nil {
		return Topology{}, err
	}
	applied := Topology{Changes: []string{}}
	for _, sub := range subs {
		one, err := applyOne(ctx, broker, operator, sub)
		applied.Changes = append(applied.Changes, one.Changes...)
		applied.Grants = append(applied.Grants, one.Grants...)
		applied.Notes = append(applied.Notes, one.Notes...)
		applied.Findings = append(applied.Findings, one.Findings...)
		if err != nil {
			return applied, err
		}
	}
	return applied, nil
}

func applyOne(ctx context.Context, broker *brokers.Broker, operator Operator, sub brokers.Subscription) (applied Topology, err error) {
	change, subs := Change{Action: "topology", Queue: sub.Queue}, []brokers.Subscription{sub}
	planner, plans := broker.Driver().(driver.Planner)
	if plans {
		plan, err := planner.Plan(ctx, subs)
		if err != nil || len(plan.Changes) == 0 {
			return plan, err
		}
		change.Detail = strings.Join(slices.DeleteFunc(plan.Changes, func(c string) bool { return strings.HasPrefix(c, "binding ") }), ", ")
	}
	err = operator.record(ctx, broker, change, func() (err error) {
		if plans {
			applied, err = planner.Apply(ctx, subs)
		} else if applied.Notes, err = broker.Driver().Declare(ctx, sub); err == nil {
			applied.Changes = []string{"subscription " + sub.Queue}
		}
		return err
	})
	return applied, err
}
