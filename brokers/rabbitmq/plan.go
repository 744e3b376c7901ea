package rabbitmq

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// PlanDefinitions returns the topology of some subscriptions with no broker, fitted to
// those in a definitions file, or to an empty virtual host if existing is nil.
// virtualHost is as for [ExamineDefinitions].
func PlanDefinitions(existing io.Reader, virtualHost string, subs ...brokers.Subscription) (driver.Plan, error) {
	if existing == nil {
		existing = strings.NewReader(`{"queues":[]}`)
	}
	hosts, err := vhost.Read(existing, virtualHost)
	if err != nil {
		return driver.Plan{}, err
	}
	if len(hosts) > 1 {
		return driver.Plan{}, fmt.Errorf("it has %d virtual hosts; name one", len(hosts))
	}
	offline := &rabbit{dialer: &dialer{}}
	if subs, err = driver.ResolveAll(offline, subs); err != nil {
		return driver.Plan{}, err
	}
	p, err := offline.plan(hosts[0], subs)
	if err != nil {
		return driver.Plan{}, err
	}
	return p.result()
}

// planner fits subscriptions to a virtual host. What exists is taken as it is.
type planner struct {
	rabbit *rabbit
	host   *vhost.Host
	wanted vhost.Definitions
	grants []driver.Grant
	notes  []string
}

func (r *rabbit) plan(host *vhost.Host, subs []driver.Subscription) (*planner, error) {
	p := &planner{rabbit: r, host: host}
	for _, sub := range subs {
		if err := cmp.Or(r.checkLimits(sub), p.add(sub)); err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (p *planner) notef(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *planner) exchange(name, kind string, args amqp.Table) *vhost.Exchange {
	exchange := vhost.Exchange{Name: name, Type: kind, Durable: true, Arguments: vhost.Table{}}
	maps.Copy(exchange.Arguments, args)
	if existing := p.host.Exchange(name); existing != nil {
		exchange = *existing
	}
	exchange.Vhost = p.host.Name
	builtIn := strings.HasPrefix(name, "amq.")
	if !builtIn && !slices.ContainsFunc(p.wanted.Exchanges, func(e vhost.Exchange) bool { return e.Name == name }) {
		p.wanted.Exchanges = append(p.wanted.Exchanges, exchange)
	}
	return &exchange
}

// queue adds a queue that the hub reaches by its name.
func (p *planner) queue(sub driver.Subscription, name string, args amqp.Table) {
	q := vhost.Queue{Name: name, Durable: true, Arguments: vhost.Table(args)}
	if existing := p.host.Queue(name); existing != nil {
		q = vhost.Queue{Name: name, Durable: existing.Durable, AutoDelete: existing.AutoDelete, Arguments: vhost.Table{}}
		maps.Copy(q.Arguments, existing.Arguments)
	}
	q.Vhost = p.host.Name
	if !slices.ContainsFunc(p.wanted.Queues, func(has vhost.Queue) bool { return has.Name == name }) {
		p.wanted.Queues = append(p.wanted.Queues, q)
	}
	p.bind(hub(sub.Queue), name, name)
}

func (p *planner) bind(exchange, queue, key string) {
	if !slices.ContainsFunc(p.wanted.Bindings, func(b vhost.Binding) bool { return b.Source == exchange && b.Destination == queue }) {
		p.wanted.Bindings = append(p.wanted.Bindings, vhost.Bind(p.host.Name, exchange, queue, key))
	}
}

func (p *planner) add(sub driver.Subscription) error {
	r := p.rabbit
	p.exchange(hub(sub.Queue), amqp.ExchangeDirect, nil)
	writable := []string{hub(sub.Queue)}
	for _, name := range parkingQueuesOf(sub) {
		p.queue(sub, name, r.plainQueueArgs())
		if entrance := ownEntrance(name); !slices.Contains(entrancesOf(name), hub(sub.Queue)) { // Its name does not lead to the hub.
			p.exchange(entrance, amqp.ExchangeDirect, nil)
			p.bind(entrance, name, name)
			writable = append(writable, entrance)
		}
	}
	p.queue(sub, journalName(sub), journalArgs())
	if other := p.host.Queue(switchName(sub.Queue)); other != nil && other.Arguments[argMaxLength] != float64(1) {
		return errNotASwitch(other.Name)
	}
	p.queue(sub, switchName(sub.Queue), r.switchArgs())
	for _, slot := range policySlots(sub) {
		p.queue(sub, slotName(sub, slot), slotArgs(sub, slot))
	}
	p.grant(sub, writable)
	if err := p.addWorkQueue(sub); err != nil {
		return err
	}
	return p.joinTopic(sub)
}

// addWorkQueue puts the queue's failure path in a policy, which can be changed while services run.
// Only one policy applies to a queue, so where there is one already, arguments serve.
func (p *planner) addWorkQueue(sub driver.Subscription) error {
	fixed, existing := p.rabbit.plainQueueArgs(), p.host.Queue(sub.Queue)
	q := cmp.Or(existing, &vhost.Queue{Name: sub.Queue, Arguments: vhost.Table(fixed)})
	current, err := p.host.Resolve(q)
	if err != nil {
		return err
	}
	keys := failurePath(sub, q.Kind())
	if current.Evicts() { // They would turn a limit that makes room into one that refuses publishes.
		delete(keys, vhost.Overflow)
		delete(keys, vhost.DeadLetterStrategy)
	}
	isOwn := func(e *vhost.Exchange) bool { return e.Arguments[vhost.AlternateExchange] == hub(sub.Queue) }
	name := p.host.FreePolicyName(sub.Queue)
	switch other, exchange := current.Policy, p.host.Exchange(deadLetterExchange(sub)); {
	case other != nil && (other.Name == name || other.Name == vhost.PolicyName(sub.Queue)):
		name = other.Name
		p.keepPolicy(sub, *other, keys)
	case current.Has(vhost.DeadLetterExchange) && q.Arguments[argDeadLetterExchange] != nil:
		p.notef("queue %q has its dead-letter exchange as an argument, which no policy can change", sub.Queue)
	case existing != nil && other != nil:
		p.notef("policy %q applies to queue %q, and stays in force; a new one would shadow it", other.Name, sub.Queue)
	case existing != nil && exchange != nil && !isOwn(exchange):
		p.notef("exchange %q is not Tailrace's, so queue %q gets no policy that leads to it", exchange.Name, sub.Queue)
	case other != nil:
		p.yieldTo(other, sub, keys, fixed)
	default:
		p.wanted.Policies = append(p.wanted.Policies, vhost.Policy{
			Name: name, Vhost: p.host.Name, Pattern: vhost.Only(sub.Queue), ApplyTo: "queues", Priority: 1, Definition: keys,
		})
	}
	if existing != nil && sub.Limits != (driver.Limits{}) && !slices.ContainsFunc(p.wanted.Policies, func(has vhost.Policy) bool { return has.Name == name }) {
		p.notef("the limits are not applied to queue %q; set them by policy", sub.Queue)
	}
	if exchange := p.exchange(deadLetterExchange(sub), amqp.ExchangeFanout, deadLetterExchangeArgs(sub)); isOwn(exchange) || existing == nil {
		p.bind(exchange.Name, sub.DeadLetterQueue, sub.DeadLetterQueue)
	}
	p.queue(sub, sub.Queue, fixed)
	return nil
}

// failurePath returns a work queue's dead-lettering and limits as the keys of a policy.
func failurePath(sub driver.Subscription, queueType string) vhost.Table {
	keys := vhost.Table{}
	for name, value := range withFailurePath(amqp.Table{argQueueType: queueType}, sub) {
		if name != argQueueType && (name != argDeliveryLimit || queueType == vhost.Quorum) {
			keys[strings.TrimPrefix(name, "x-")] = value
		}
	}
	return keys
}

// keepPolicy changes only the limits that were asked for, since the rest may be an operator's work.
func (p *planner) keepPolicy(sub driver.Subscription, policy vhost.Policy, keys vhost.Table) {
	policy.Vhost, policy.Definition = p.host.Name, maps.Clone(policy.Definition)
	for _, key := range []string{vhost.MessageTTL, vhost.MaxLength, vhost.DeliveryLimit} {
		if keys[key] != nil {
			policy.Definition[key] = keys[key]
		}
	}
	if keys[vhost.MaxLength] != nil { // The limit is to park the oldest messages, not to refuse new ones.
		delete(policy.Definition, vhost.DeadLetterStrategy)
		delete(policy.Definition, vhost.Overflow)
	}
	if policy.Definition[vhost.DeadLetterExchange] != keys[vhost.DeadLetterExchange] || policy.Definition[vhost.DeadLetterKey] != keys[vhost.DeadLetterKey] {
		p.notef("policy %q sends the dead letters of queue %q another way, which is kept", policy.Name, sub.Queue)
	}
	p.wanted.Policies = append(p.wanted.Policies, policy)
}

// yieldTo gives a new queue, as arguments, what the policy that will apply to it leaves open.
func (p *planner) yieldTo(policy *vhost.Policy, sub driver.Subscription, keys vhost.Table, args amqp.Table) {
	if policy.Definition[vhost.DeadLetterExchange] != nil {
		delete(keys, vhost.DeadLetterKey)
		p.notef("policy %q applies to queue %q, and decides where its dead letters go", policy.Name, sub.Queue)
	} else {
		p.notef("policy %q applies to queue %q, and a new one would shadow it, so the queue dead-letters by arguments; "+
			"to keep that changeable, add a dead-letter-exchange to the policy first", policy.Name, sub.Queue)
	}
	for key, value := range keys {
		_, isLimit := value.(int64) // The lower of two limits applies.
		if policy.Definition[key] == nil || isLimit || key == vhost.DeadLetterKey {
			args["x-"+key] = value
		}
	}
}

// joinTopic does as a route does: an adopted queue keeps its bindings, unless the exchange is a fanout.
func (p *planner) joinTopic(sub driver.Subscription) error {
	isNew, adopted := p.host.Exchange(sub.Topic) == nil, p.host.Queue(sub.Queue) != nil
	isBound := slices.ContainsFunc(p.host.BindingsTo(sub.Queue), func(b *vhost.Binding) bool { return b.Source == sub.Topic })
	if adopted && !isBound && sub.Queue != sub.DefaultQueue() {
		p.notef("queue %q exists, and keeps its bindings", sub.Queue)
		return nil
	}
	switch kind := p.exchange(sub.Topic, amqp.ExchangeFanout, nil).Type; {
	case isBound:
		for _, b := range p.host.BindingsTo(sub.Queue) {
			if b.Source == sub.Topic {
				binding := vhost.Bind(p.host.Name, b.Source, b.Destination, b.RoutingKey)
				maps.Copy(binding.Arguments, b.Arguments)
				p.wanted.Bindings = append(p.wanted.Bindings, binding)
			}
		}
	case kind == amqp.ExchangeFanout:
		p.bind(sub.Topic, sub.Queue, "")
	case adopted:
		p.notef("queue %q exists, and keeps its bindings", sub.Queue)
	case kind == amqp.ExchangeTopic:
		p.bind(sub.Topic, sub.Queue, "#")
	default:
		return fmt.Errorf("exchange %q is of type %s, which needs binding keys; declare and bind queue %q first", sub.Topic, kind, sub.Queue)
	}
	if isNew && p.host.Queue(sub.Topic) != nil { // Until now, publishes went to it by its name.
		p.bind(sub.Topic, sub.Topic, "")
	}
	return nil
}

// parkingQueuesOf returns a subscription's parking queue and its audit trails. A parking queue with a name of its own has a trail of its own.
func parkingQueuesOf(sub driver.Subscription) []string {
	return slices.Compact([]string{sub.DeadLetterQueue, strings.TrimSuffix(sub.DeadLetterQueue, ".dlq") + vhost.AuditSuffix, sub.Queue + vhost.AuditSuffix})
}

func (p *planner) grant(sub driver.Subscription, entrances []string) {
	pattern := func(extra string, names ...string) string {
		quoted := make([]string, len(names))
		for i := range names {
			quoted[i] = regexp.QuoteMeta(names[i])
		}
		return "^(" + strings.Join(quoted, "|") + extra + ")$"
	}
	parking, slots := parkingQueuesOf(sub), "|"+regexp.QuoteMeta(sub.RetryQueue)+`\.\d+ms`
	shared := []string{sub.Queue, journalName(sub), switchName(sub.Queue)}
	var locks []string
	for _, name := range parking {
		locks = append(locks, name+vhost.ScanSuffix)
	}
	p.grants = append(p.grants, driver.Grant{
		Role: "service", Subscription: sub.Queue,
		Configure: "^$", Write: pattern("", hub(sub.Queue)), Read: pattern(slots, slices.Concat(shared, parking[:1])...),
	}, driver.Grant{
		Role: "operator", Subscription: sub.Queue, Tags: []string{"management"},
		Configure: pattern("", locks...), Write: pattern("", entrances...), Read: pattern(slots, slices.Concat(shared, parking)...),
	})
}

func (p *planner) result() (driver.Plan, error) {
	after, err := p.host.With(p.wanted)
	if err != nil {
		return driver.Plan{}, err
	}
	plan := driver.Plan{Changes: describeChanges(p.host.Missing(p.wanted)), Grants: p.grants, Notes: p.notes}
	plan.Findings = slices.DeleteFunc(after.Examine(), func(f driver.Finding) bool {
		return !slices.ContainsFunc(p.wanted.Queues, func(q vhost.Queue) bool { return q.Name == f.Subject })
	})
	// They are not under "permissions", where an import would replace what a user has.
	plan.Definitions = json.RawMessage(vhost.Encode(struct {
		Grants []driver.Grant `json:"permissions_needed"`
		vhost.Definitions
	}{p.grants, p.wanted}))
	return plan, nil
}

func describeChanges(missing vhost.Definitions) []string {
	changes := []string{}
	for _, e := range missing.Exchanges {
		changes = append(changes, "exchange "+e.Name)
	}
	for _, p := range missing.Policies {
		changes = append(changes, "policy "+p.Name)
	}
	for _, q := range missing.Queues {
		changes = append(changes, "queue "+q.Name)
	}
	for _, b := range missing.Bindings {
		changes = append(changes, "binding "+b.Source+" -> "+b.Destination)
	}
	return changes
}
