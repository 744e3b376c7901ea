package rabbitmq

import (
	"context"
	"net/url"
	"sync"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// withoutStats makes the API read the queues' records, which are current, and not its statistics, which lag by seconds.
var withoutStats = url.Values{"disable_stats": {"true"}}

// lastSurvey keeps the latest survey for callers that ask several times a second.
type lastSurvey struct {
	mu    sync.Mutex
	host  *vhost.Host
	err   error
	until time.Time
}

// readAll reads the virtual host through the calls that any management user may make. Exporting it takes an administrator.
func (r *rabbit) readAll(ctx context.Context) (*vhost.Host, error) {
	name := r.uri.Vhost
	return r.readHost(ctx, func(api *rabbithole.Client, defined *vhost.Definitions) error {
		queues, err := api.ListQueuesWithParametersIn(name, withoutStats)
		if err != nil {
			return err
		}
		for _, q := range queues {
			defined.Queues = append(defined.Queues, toQueue(&q))
		}
		exchanges, err := api.ListExchangesIn(name)
		if err != nil {
			return err
		}
		for _, e := range exchanges {
			defined.Exchanges = append(defined.Exchanges, vhost.Exchange{
				Name: e.Name, Type: e.Type, Durable: e.Durable, AutoDelete: bool(e.AutoDelete), Internal: e.Internal, Arguments: e.Arguments,
			})
		}
		bindings, err := api.ListBindingsIn(name)
		for _, b := range bindings {
			defined.Bindings = append(defined.Bindings, vhost.Binding{
				Source: b.Source, Destination: b.Destination, DestinationType: b.DestinationType, RoutingKey: b.RoutingKey, Arguments: b.Arguments,
			})
		}
		return err
	})
}

// survey is readAll, and keeps the result, which callers must not change.
func (r *rabbit) survey(ctx context.Context) (*vhost.Host, error) {
	started := time.Now()
	host, err := r.readAll(ctx)
	if ctx.Err() == nil {
		r.surveyed.mu.Lock()
		defer r.surveyed.mu.Unlock()
		r.surveyed.host, r.surveyed.err, r.surveyed.until = host, err, time.Now().Add(max(10*time.Second, 20*time.Since(started)))
	}
	return host, err
}

// recentSurvey returns a survey that knows of a queue.
func (r *rabbit) recentSurvey(ctx context.Context, queue string) (*vhost.Host, error) {
	r.surveyed.mu.Lock()
	host, err, until := r.surveyed.host, r.surveyed.err, r.surveyed.until
	r.surveyed.mu.Unlock()
	if time.Now().Before(until) && (err != nil || host.Queue(queue) != nil) {
		return host, err
	}
	return r.survey(ctx)
}

// settingsInForce reads one queue's settings, policies included.
func (r *rabbit) settingsInForce(ctx context.Context, queue string) (vhost.Settings, error) {
	host, err := r.readHost(ctx, func(api *rabbithole.Client, defined *vhost.Definitions) error {
		info, err := api.GetQueueWithParameters(r.uri.Vhost, queue, withoutStats)
		if err == nil {
			defined.Queues = []vhost.Queue{toQueue((*rabbithole.QueueInfo)(info))}
		}
		return err
	})
	if err != nil {
		return vhost.Settings{}, err
	}
	return host.Settings(host.Queues[0].Name), nil
}

// readHost adds the policies to what read finds.
func (r *rabbit) readHost(ctx context.Context, read func(*rabbithole.Client, *vhost.Definitions) error) (*vhost.Host, error) {
	var defined vhost.Definitions
	var operatorPolicies []vhost.Policy
	err := r.api.call(ctx, func(api *rabbithole.Client) error {
		if err := read(api, &defined); err != nil {
			return err
		}
		policies, err := api.ListPoliciesIn(r.uri.Vhost)
		if err != nil {
			return err
		}
		for _, p := range policies {
			defined.Policies = append(defined.Policies, toPolicy(p))
		}
		operators, err := api.ListOperatorPoliciesIn(r.uri.Vhost)
		for _, p := range operators {
			operatorPolicies = append(operatorPolicies, toPolicy(rabbithole.Policy(p)))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	conn, err := r.consuming.get(ctx)
	if err != nil {
		return nil, err
	}
	return vhost.New(r.uri.Vhost, conn.majorVersion(), defined, operatorPolicies)
}

// counts reads a queue's statistics, which may be several seconds old.
func (r *rabbit) counts(ctx context.Context, queue string) (counts rabbithole.DetailedQueueInfo, err error) {
	err = r.api.call(ctx, func(api *rabbithole.Client) error {
		info, err := api.GetQueueWithParameters(r.uri.Vhost, queue, url.Values{"columns": {"name,messages,messages_ready,messages_unacknowledged"}})
		if err == nil {
			counts = *info
		}
		return err
	})
	return counts, err
}

func toQueue(q *rabbithole.QueueInfo) vhost.Queue {
	return vhost.Queue{
		Name: q.Name, Type: q.Type, Durable: q.Durable, AutoDelete: bool(q.AutoDelete), Arguments: q.Arguments,
		Policy: q.Policy, Exclusive: q.Exclusive,
	}
}

func toPolicy(p rabbithole.Policy) vhost.Policy {
	return vhost.Policy{Name: p.Name, Pattern: p.Pattern, ApplyTo: p.ApplyTo, Priority: p.Priority, Definition: vhost.Table(p.Definition)}
}
