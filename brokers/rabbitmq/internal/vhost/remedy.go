package vhost

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// remedy is one command that fixes all of a queue's findings. Only one policy
// applies to a queue, so a command for each would undo the one before.
//
// The methods that add to it return "", or advice where no command can help.
type remedy struct {
	// policy is the queue's new policy, or nil. It starts as a copy of the one in force.
	policy Table
	create Definitions
}

// PolicyName names the policy that Tailrace gives to one queue.
func PolicyName(queue string) string { return "tailrace-" + queue }

// FreePolicyName is PolicyName, with a number if a policy of that name serves other queues.
func (h *Host) FreePolicyName(queue string) string {
	name := PolicyName(queue)
	for n := 2; slices.ContainsFunc(h.Policies, func(p Policy) bool { return p.Name == name && p.Pattern != Only(queue) }); n++ {
		name = PolicyName(queue) + "-" + strconv.Itoa(n)
	}
	return name
}

// stem is the start of a name that derives from another. RabbitMQ reserves "amq.", and takes 255 bytes.
func stem(name string) string {
	return safetext.Fit(strings.TrimPrefix(name, "amq."), math.MaxUint8-len(".parking"))
}

// Only is the pattern that matches one name.
func Only(name string) string { return "^" + regexp.QuoteMeta(name) + "$" }

func atLeastOnce() Table { return Table{DeadLetterStrategy: AtLeastOnce, Overflow: RejectPublish} }

func (p *patient) newPolicy() Table {
	if p.remedy.policy == nil {
		p.remedy.policy = Table{}
		if p.settings.Policy != nil {
			maps.Copy(p.remedy.policy, p.settings.Policy.Definition)
		}
	}
	return p.remedy.policy
}

func (p *patient) redeclare(key string) string {
	change := "without x-" + key
	if key == DeliveryLimit && p.role == Parking && p.host.Major >= 4 { // Without it, the limit is 20.
		change = fmt.Sprintf("with x-%s %d", key, math.MaxInt32)
	}
	return "An argument cannot be changed: move the messages out, and declare the queue again " + change + "."
}

func (p *patient) set(keys Table) (advice string) {
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		argument := p.Arguments["x-"+key]
		if argument != nil && Encode(argument) != Encode(keys[key]) && (key != Overflow || p.Kind() != Quorum) {
			return p.redeclare(key)
		}
		if _, from := p.settings.lookup(key); from == byOperatorPolicy && Encode(p.settings.OperatorPolicy.get(key)) != Encode(keys[key]) {
			return fmt.Sprintf("Take %s out of operator policy %q, which overrides any other policy, and run doctor again.", key, p.settings.OperatorPolicy.Name)
		}
	}
	maps.Copy(p.newPolicy(), keys)
	return ""
}

// lift takes a limit off the queue.
func (p *patient) lift(key string) (advice string) {
	if _, from := p.settings.lookup(key); from == byArgument || p.Arguments["x-"+key] != nil && key != DeliveryLimit {
		return p.redeclare(key)
	} else if from == byOperatorPolicy {
		policy := p.settings.OperatorPolicy
		if p.narrowings[policy] == "" {
			p.narrowings[policy] = p.host.narrow(policy)
		}
		return p.narrowings[policy]
	}
	delete(p.newPolicy(), key)
	if key == DeliveryLimit && p.host.Major >= 4 {
		p.remedy.policy[key] = math.MaxInt32
	}
	return ""
}

// narrow takes an operator policy off all the queues that it harms at once, so that their fixes agree.
func (h *Host) narrow(policy *Policy) string {
	const longestPattern = 2000 // It is printed for each of them, and RabbitMQ compiles no more than about 30,000 bytes.
	narrowed, spared := *policy, h.spared(policy)
	narrowed.Pattern = fmt.Sprintf(`^(?!(?:%s)$).*?(?:%s)`, strings.Join(spared, "|"), policy.Pattern)
	if len(narrowed.Pattern) > longestPattern || !isPlainText(h.Name+narrowed.Name+narrowed.Pattern) {
		return fmt.Sprintf("Change the pattern of operator policy %q, so that it leaves out parking queues, and routes' slots and pause switches (%d in all).",
			policy.Name, len(spared))
	}
	return policyCommand("set_operator_policy", h.Name, &narrowed)
}

// spared returns patterns for the queues that an operator policy applies to, though nobody works on them.
func (h *Host) spared(policy *Policy) (patterns []string) {
	for i := range h.Queues {
		q := &h.Queues[i]
		if h.settings[q.Name].OperatorPolicy != policy {
			continue
		}
		if role := h.Role(q); role == Parking || role == Slot || role == Switch || h.IsSubscription(q.Name) && policy.get(Expires) != nil {
			patterns = append(patterns, regexp.QuoteMeta(q.Name))
		}
	}
	return patterns
}

// routeToParking gives the queue a way of its own to a parking queue.
func (p *patient) routeToParking() (advice string) {
	if p.remedy.policy[DeadLetterExchange] != nil && !p.route.Set {
		return "" // A policy that was out of force has one.
	}
	exchange, parking := stem(p.Name)+".dlx", cmp.Or(p.host.ParksIn(p.Name), stem(p.Name)+".dlq")
	// One that exists may be part of the ring, or serve other queues.
	if p.host.exchanges[exchange] != nil && (p.route.Set || slices.ContainsFunc(p.host.from[exchange], func(b *Binding) bool { return b.Destination != parking })) {
		exchange = stem(p.Name) + ".parking"
	}
	if advice = p.set(Table{DeadLetterExchange: exchange, DeadLetterKey: parking}); advice != "" {
		return advice
	}
	if p.Kind() == Quorum && !p.settings.Evicts() {
		p.set(atLeastOnce())
	}
	p.lead(exchange, parking, parking)
	return ""
}

func (p *patient) leaveRing() (advice string) {
	if p.routeToParking() == "" {
		return ""
	}
	return "Declare it again with a dead-letter exchange that leads to a parking queue, and let its consumer send retries itself, as a route does."
}

// completeRoute adds what is missing behind the queue's dead-letter exchange.
func (p *patient) completeRoute() (advice string) {
	route, exchange := p.route, p.host.exchanges[p.route.Exchange]
	byKey := exchange != nil && (exchange.Type == "direct" || exchange.Type == "topic")
	parking := p.parkingBehind(byKey)
	switch {
	case p.role == Slot:
		owner := strings.TrimSuffix(route.Exchange, HubSuffix)
		return fmt.Sprintf("Start the route of %q, or run tailrace topology --apply for it; if it is gone, delete this queue.", owner)
	case route.Exchange == "" && route.HasKey && route.Key != "":
		p.lead("", route.Key)
	case route.Exchange == "":
		if advice = p.set(Table{DeadLetterKey: stem(p.Name) + ".dlq"}); advice == "" {
			p.lead("", stem(p.Name)+".dlq")
		}
	case exchange == nil && strings.HasPrefix(route.Exchange, "amq."): // Nobody may declare that.
		return p.routeToParking()
	case byKey && route.AnyKey:
		parking = cmp.Or(p.host.ParksIn(p.Name), parking)
		p.set(Table{DeadLetterKey: parking})
		p.lead(route.Exchange, parking, parking)
	case byKey:
		p.lead(route.Exchange, parking, route.Unrouted...)
	case len(route.Queues) > 0 || exchange != nil && strings.HasPrefix(exchange.Type, "x-"):
		// A binding would copy the letters that do arrive, or mean something else to a plugin.
		return p.routeToParking()
	default:
		p.lead(route.Exchange, parking, "")
	}
	return advice
}

// parkingBehind names the queue to bind to the dead-letter exchange. byKey is set if that routes by key.
func (p *patient) parkingBehind(byKey bool) string {
	key, isOwn := p.route.Key, p.route.Exchange == p.Name+".dlx"
	if p.host.queues[key] != nil && (IsParkingName(key) && (byKey || isOwn) || isOwn && p.host.IsSubscription(p.Name)) {
		return key // Only the way to it is missing.
	}
	// The exchange may serve other queues, and then they all get the same parking queue.
	return stem(strings.TrimSuffix(p.route.Exchange, ".dlx")) + ".dlq"
}

// lead creates what is missing of an exchange, a parking queue, and the bindings between them.
func (p *patient) lead(exchange, parking string, keys ...string) {
	p.remedy.create = Definitions{} // A queue has one way out, however many findings ask for it.
	create, name := &p.remedy.create, p.host.Name
	if p.host.exchanges[exchange] == nil {
		create.Exchanges = append(create.Exchanges, Exchange{Name: exchange, Vhost: name, Type: "fanout", Durable: true, Arguments: Table{}})
	}
	if p.host.queues[parking] == nil {
		create.Queues = append(create.Queues, Queue{
			Name: parking, Vhost: name, Durable: true, Arguments: Table{"x-queue-type": Quorum, "x-" + DeliveryLimit: math.MaxInt32},
		})
	}
	for _, key := range keys {
		create.Bindings = append(create.Bindings, Bind(name, exchange, parking, key))
	}
}

// Bind returns a binding to a queue.
func Bind(vhost, exchange, queue, key string) Binding {
	return Binding{Source: exchange, Vhost: vhost, Destination: queue, DestinationType: "queue", RoutingKey: key, Arguments: Table{}}
}

// conclude returns the queue's findings, each with its fix.
func (p *patient) conclude() []driver.Finding {
	if len(p.findings) == 0 {
		return nil
	}
	command := p.command()
	for i := range p.findings {
		p.findings[i].Fix = cmp.Or(p.findings[i].Fix, command)
	}
	return p.findings
}

func (p *patient) command() string {
	create := p.remedy.create
	if p.remedy.policy != nil {
		policy := Policy{Name: p.host.FreePolicyName(p.Name), Vhost: p.host.Name, Pattern: Only(p.Name), ApplyTo: "queues", Priority: 1, Definition: p.remedy.policy}
		if current := p.settings.Policy; current != nil && current.Pattern == policy.Pattern {
			policy.Name, policy.ApplyTo = current.Name, cmp.Or(current.ApplyTo, "all") // It may serve an exchange of the same name.
		}
		for _, other := range p.settings.matches {
			if other.Name == policy.Name {
				policy.Priority = max(policy.Priority, other.Priority)
			} else {
				policy.Priority = max(policy.Priority, other.Priority+1)
			}
		}
		if len(policy.Definition) == 0 { // RabbitMQ refuses an empty policy, and this key does nothing without a limit.
			policy.Definition[Overflow] = RejectPublish
		}
		if len(create.Exchanges)+len(create.Queues)+len(create.Bindings) == 0 && isPlainText(p.host.Name+policy.Name+policy.Pattern) {
			return SetPolicyCommand(p.host.Name, &policy)
		}
		create.Policies = []Policy{policy}
	}
	// It is rabbitmqctl's only way to declare anything, and it leaves alone what it does not name.
	return "printf %s " + safetext.ShellWord(Encode(create)) + " | rabbitmqctl import_definitions"
}

func isPlainText(text string) bool { return safetext.Line(text) == text }

func ctl(command, vhost string) string {
	if strings.HasPrefix(vhost, "-") { // On its own it would pass for an option.
		return "rabbitmqctl " + command + " --vhost=" + safetext.ShellWord(vhost)
	}
	return "rabbitmqctl " + command + " -p " + safetext.ShellWord(vhost)
}

// SetPolicyCommand returns a command to paste.
func SetPolicyCommand(vhost string, p *Policy) string { return policyCommand("set_policy", vhost, p) }

func policyCommand(command, vhost string, p *Policy) string {
	return ctl(command, vhost) + " --priority=" + strconv.Itoa(p.Priority) + " --apply-to " + safetext.ShellWord(cmp.Or(p.ApplyTo, "all")) +
		" -- " + safetext.ShellWord(p.Name) + " " + safetext.ShellWord(p.Pattern) + " " + safetext.ShellWord(Encode(p.Definition))
}

// Encode returns JSON in which everything that a terminal would act on is escaped, so that it survives printing.
func Encode(value any) string {
	encoded, _ := json.Marshal(value) // It came from JSON.
	var out strings.Builder
	for _, r := range string(encoded) {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}
