package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

var _ driver.Planner = (*rabbit)(nil)

func (r *rabbit) planLive(ctx context.Context, subs []driver.Subscription) (*planner, error) {
	if r.watermill != nil {
		return nil, fmt.Errorf("a watermill-amqp config builds its own topology: %w", errors.ErrUnsupported)
	}
	host, err := r.readAll(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot see the policies that exist: %w", err)
	}
	return r.plan(host, subs)
}

func (r *rabbit) Plan(ctx context.Context, subs []driver.Subscription) (driver.Plan, error) {
	p, err := r.planLive(ctx, subs)
	if err != nil {
		return driver.Plan{}, err
	}
	return p.result()
}

// Apply works backwards, so that no message arrives before its way out exists.
func (r *rabbit) Apply(ctx context.Context, subs []driver.Subscription) (driver.Plan, error) {
	if r.config.NoDeclare {
		return driver.Plan{}, errors.New("declaring is off; take declare=false out of the URL")
	}
	p, err := r.planLive(ctx, subs)
	if err != nil {
		return driver.Plan{}, err
	}
	plan, err := p.result()
	if err != nil {
		return plan, err
	}
	isWork := func(name string) bool {
		return slices.ContainsFunc(subs, func(sub driver.Subscription) bool { return sub.Queue == name })
	}
	missing := p.host.Missing(p.wanted)
	first, last := vhost.Definitions{Exchanges: missing.Exchanges}, vhost.Definitions{}
	stage := map[bool]*vhost.Definitions{false: &first, true: &last}
	for _, q := range missing.Queues {
		stage[isWork(q.Name)].Queues = append(stage[isWork(q.Name)].Queues, q)
	}
	for _, b := range missing.Bindings {
		stage[isWork(b.Destination)].Bindings = append(stage[isWork(b.Destination)].Bindings, b)
	}
	plan.Changes = []string{}
	for _, step := range []vhost.Definitions{first, {Policies: missing.Policies}, last} {
		done, err := r.create(ctx, subs[0], step)
		if plan.Changes = append(plan.Changes, describeChanges(done)...); err != nil {
			return plan, err
		}
	}
	return plan, nil
}

// create declares over AMQP, where new queues can be secured before they are bound. It returns what it has created.
func (r *rabbit) create(ctx context.Context, sub driver.Subscription, wanted vhost.Definitions) (done vhost.Definitions, err error) {
	run := func(work func(*admin) error) bool {
		if err == nil {
			_, err = administer(ctx, r.consuming, func(a *admin) (struct{}, error) { return struct{}{}, work(a) })
		}
		return err == nil
	}
	for _, p := range wanted.Policies {
		if err := r.putPolicy(ctx, p); err != nil {
			return done, err
		}
		done.Policies = append(done.Policies, p)
	}
	for _, e := range wanted.Exchanges {
		if run(func(a *admin) error {
			return a.call(func(ch *amqp.Channel) error {
				return ch.ExchangeDeclare(e.Name, e.Type, true, false, false, false, amqp.Table(e.Arguments))
			})
		}) {
			done.Exchanges = append(done.Exchanges, e)
		}
	}
	for _, q := range wanted.Queues {
		if run(func(a *admin) error { return a.declareQueue(q.Name, amqp.Table(q.Arguments)) }) {
			done.Queues = append(done.Queues, q)
		}
	}
	if len(done.Queues) > 0 {
		run(func(a *admin) error { a.secureNewQueues(sub); return nil })
	}
	for _, b := range wanted.Bindings {
		if run(func(a *admin) error { return a.bind(b.Destination, b.RoutingKey, b.Source) }) {
			done.Bindings = append(done.Bindings, b)
		}
	}
	return done, err
}

func (r *rabbit) putPolicy(ctx context.Context, p vhost.Policy) error {
	err := r.api.call(ctx, func(api *rabbithole.Client) error {
		response, err := api.PutPolicy(r.uri.Vhost, p.Name, rabbithole.Policy{
			Name: p.Name, Vhost: r.uri.Vhost, Pattern: p.Pattern, ApplyTo: p.ApplyTo, Priority: p.Priority, Definition: rabbithole.PolicyDefinition(p.Definition),
		})
		if err != nil {
			return err
		}
		return response.Body.Close()
	})
	if err != nil {
		return fmt.Errorf("cannot set policy %q, which takes a user with the policymaker tag: %w", p.Name, err)
	}
	return nil
}
