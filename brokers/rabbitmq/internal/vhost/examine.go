package vhost

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

const (
	fault   = driver.SeverityError
	warning = driver.SeverityWarning
)

// Examine finds the holes in the host's failure paths.
func (h *Host) Examine() []driver.Finding {
	patients := make(map[string]*patient, len(h.Queues))
	narrowings := map[*Policy]string{}
	for i := range h.Queues {
		q := &h.Queues[i]
		p := &patient{host: h, narrowings: narrowings, Queue: q, role: h.Role(q), settings: h.settings[q.Name], route: h.deaths[q.Name]}
		patients[q.Name] = p
		p.examine()
	}
	h.examineCycles(patients)
	findings := h.idlePolicies()
	for _, q := range h.Queues {
		findings = append(findings, patients[q.Name].conclude()...)
	}
	return findings
}

// patient is a queue under examination.
type patient struct {
	*Queue
	host     *Host
	role     Role
	settings Settings
	route    Route

	findings []driver.Finding
	remedy   remedy
	// narrowings has the fix for each operator policy, which its queues share.
	narrowings map[*Policy]string
}

// report adds a finding. One without advice is fixed by the queue's remedy.
func (p *patient) report(check string, severity driver.Severity, advice, format string, args ...any) {
	p.findings = append(p.findings, driver.Finding{
		Check: check, Severity: severity, Subject: p.Name, Problem: fmt.Sprintf(format, args...), Fix: advice,
	})
}

func (p *patient) examine() {
	// An auto-deleted queue that is no one's parking queue is meant to be lost.
	if p.role == Passing || p.role == Work && p.AutoDelete && !p.route.Set && !p.host.IsSubscription(p.Name) {
		return
	}
	p.checkPolicies()
	switch p.role {
	case Parking:
		p.checkParking()
	case Switch:
		if p.settings.Has(MessageTTL) {
			p.report("pause-expires", warning, p.lift(MessageTTL), "a message TTL, %s, ends every pause by itself", p.source(MessageTTL))
		}
	default:
		p.checkRoute()
	}
	if p.role != Work || p.host.IsSubscription(p.Name) {
		p.checkLifetime()
	}
}

// source says where a setting comes from.
func (p *patient) source(key string) string {
	switch _, from := p.settings.lookup(key); from {
	case byArgument:
		return "set by the argument x-" + key
	case byPolicy:
		return fmt.Sprintf("set by policy %q", p.settings.Policy.Name)
	case byOperatorPolicy:
		return fmt.Sprintf("set by operator policy %q", p.settings.OperatorPolicy.Name)
	default:
		return "RabbitMQ 4's default"
	}
}

// ownRules lists the ways in which the queue gives up a message that nobody rejected.
func (p *patient) ownRules() (rules []string) {
	if p.settings.Has(MessageTTL) {
		rules = append(rules, "its message TTL")
	}
	if p.settings.Evicts() {
		rules = append(rules, "its length limit")
	}
	if limit, reachable := p.settings.DeliveryLimit(p.host.Major); reachable && p.role == Work {
		rules = append(rules, fmt.Sprintf("its delivery limit of %d", limit))
	}
	return rules
}

func (p *patient) checkRoute() {
	route, exchange := p.route, p.host.exchanges[p.route.Exchange]
	fate := "lost"
	if p.isAtLeastOnce() {
		fate = "stuck in it, out of sight"
	}
	switch rules := p.ownRules(); {
	case !route.Set && len(rules) > 0:
		p.report("no-dead-letter-exchange", fault, p.routeToParking(),
			"it has no dead-letter exchange, so what it discards by %s is lost", strings.Join(rules, " or "))
	case !route.Set && !p.host.IsSubscription(p.Name): // A route never rejects.
		p.report("no-dead-letter-exchange", warning, p.routeToParking(), "it has no dead-letter exchange, so a message that is rejected or expires is lost")
	case !route.Set:
	case exchange == nil:
		p.report("missing-dead-letter-exchange", fault, p.completeRoute(),
			"its dead-letter exchange %q does not exist, so its dead letters are %s", route.Exchange, fate)
	case len(route.Unrouted) > 0:
		p.report("unbound-dead-letter-exchange", fault, p.completeRoute(),
			"%s leads to no queue for the routing key %s, so those dead letters are %s", describeExchange(route.Exchange), quoteSome(route.Unrouted), fate)
	case len(route.Queues) == 0 && !route.Opaque:
		p.report("unbound-dead-letter-exchange", fault, p.completeRoute(),
			"%s leads to no queue, so its dead letters are %s", describeExchange(route.Exchange), fate)
	case route.Leaks && p.role == Work:
		p.report("unbound-dead-letter-exchange", warning, p.completeRoute(),
			"its bindings let in routing keys that %s does not pass on, so those dead letters are %s", describeExchange(route.Exchange), fate)
	}
	if route.Set {
		p.checkStrategy()
	}
}

func describeExchange(name string) string {
	if name == "" {
		return "the default exchange, which it dead-letters to,"
	}
	return fmt.Sprintf("its dead-letter exchange %q", name)
}

// quoteSome lists the first few names.
func quoteSome(names []string) string {
	const most = 5
	quoted := make([]string, min(len(names), most))
	for i := range quoted {
		quoted[i] = strconv.Quote(names[i])
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(quoted, ", "), len(names)-most)
	}
	return strings.Join(quoted, ", ")
}

func (p *patient) isAtLeastOnce() bool {
	strategy, _ := p.settings.Text(DeadLetterStrategy)
	overflow, _ := p.settings.Text(Overflow)
	return p.Kind() == Quorum && strategy == AtLeastOnce && overflow == RejectPublish
}

func (p *patient) checkStrategy() {
	const check, risk = "at-most-once", "a dead letter is lost if the queue that should take it is down, full or missing"
	switch strategy, _ := p.settings.Text(DeadLetterStrategy); {
	case p.isAtLeastOnce():
	case p.Kind() != Quorum:
		p.report(check, warning, "Replace it with a quorum queue that has dead-letter-strategy at-least-once and overflow reject-publish.",
			"a classic queue dead-letters without a confirm: %s", risk)
	case strategy == AtLeastOnce:
		p.report(check, warning, p.set(Table{Overflow: RejectPublish}),
			"it asks for at-least-once dead-lettering, which RabbitMQ gives only with overflow reject-publish: %s", risk)
	case !p.settings.Evicts():
		p.report(check, warning, p.set(atLeastOnce()), "it dead-letters at most once: %s", risk)
	case !p.host.IsSubscription(p.Name): // A route's Limits.MaxLength asks for just this.
		p.report(check, warning, p.set(atLeastOnce()), "it dead-letters at most once: %s. Once fixed, it refuses publishes when it is full", risk)
	}
}

func (p *patient) checkParking() {
	movesOn := slices.ContainsFunc(p.route.Queues, func(name string) bool { return name != p.Name })
	fate, severity := "destroys", fault
	if movesOn {
		fate, severity = "moves on", warning
	}
	if limit, reachable := p.settings.DeliveryLimit(p.host.Major); reachable {
		p.report("parking-delivery-limit", severity, p.lift(DeliveryLimit),
			"every look at a letter counts against the delivery limit of %d, %s, which then %s the letter", limit, p.source(DeliveryLimit), fate)
	}
	if ttl, limited := p.settings.Number(MessageTTL); limited {
		p.report("parking-ttl", severity, p.lift(MessageTTL), "a TTL, %s, %s each letter after %d ms", p.source(MessageTTL), fate, ttl)
	}
	for _, key := range []string{MaxLength, MaxLengthBytes} {
		switch limit, limited := p.settings.Number(key); {
		case limited && p.settings.Evicts():
			p.report("parking-length-limit", severity, p.lift(key), "a %s of %d, %s, %s the oldest letters", key, limit, p.source(key), fate)
		case limited:
			p.report("parking-length-limit", warning, p.lift(key),
				"at its %s of %d, %s, it refuses letters, and those that were dead-lettered at most once are lost", key, limit, p.source(key))
		}
	}
	if isBeingRead := p.host.queues[p.Name+ScanSuffix] != nil; p.Consumers > 0 && !isBeingRead {
		p.report("parking-consumer", warning, ctl("list_consumers", p.host.Name),
			"it has a consumer, which removes letters or hides them from a listing; find it, and stop it unless that is its job")
	}
}

func (p *patient) checkLifetime() {
	const check = "vanishing-queue"
	if after, expires := p.settings.Number(Expires); expires && p.role != Delay { // Whoever sends to a delay often declares it each time.
		p.report(check, fault, p.lift(Expires), "it is deleted with its messages after %d ms without use, as %s", after, p.source(Expires))
	}
	if !p.Durable || p.AutoDelete {
		p.report(check, fault, "Declare it again as durable, and without auto-delete.",
			"it is deleted with its messages when the broker restarts, or its last reader leaves")
	}
}

// harmfulKeys are better left out of force on a queue that is not worked on.
var harmfulKeys = []string{
	DeadLetterExchange, DeadLetterKey, DeadLetterStrategy, DeliveryLimit, Expires, MaxLength, MaxLengthBytes, MessageTTL, Overflow,
}

// rivals has, for a key, the one that rules it out when that comes from elsewhere.
var rivals = map[string]string{
	DeadLetterKey: DeadLetterExchange, "ha-params": "ha-mode",
	"federation-upstream": "federation-upstream-set", "federation-upstream-set": "federation-upstream",
}

// missing returns the keys of a policy that nothing sets on the queue, though the queue could use them.
func (p *patient) missing(policy *Policy) Table {
	unsupported, keys := p.host.unsupported(policy, p.Kind()), maps.Clone(policy.Definition)
	maps.DeleteFunc(keys, func(key string, _ any) bool {
		return p.settings.Has(key) || slices.Contains(unsupported, key) || key == AlternateExchange ||
			p.role != Work && p.role != Delay && slices.Contains(harmfulKeys, key) ||
			rivals[key] != "" && p.settings.Has(rivals[key])
	})
	return keys
}

func (p *patient) checkPolicies() {
	winner := p.settings.Policy
	for _, policy := range slices.Backward(p.settings.matches) { // The highest has the last word in the remedy.
		missing := p.missing(policy)
		keys := strings.Join(slices.Sorted(maps.Keys(missing)), ", ")
		switch unsupported := p.host.unsupported(policy, p.Kind()); {
		case policy == winner:
		case len(unsupported) > 0 && len(missing) > 0:
			p.report("inapplicable-policy", warning, p.set(missing), "RabbitMQ passes over all of policy %q, as a %s queue does not support %s; so it has no %s",
				policy.Name, p.Kind(), strings.Join(unsupported, " or "), keys)
		case len(unsupported) > 0:
		case policy.Priority == winner.Priority:
			p.report("shadowed-policy", warning, p.set(missing),
				"policies %q and %q match it with the same priority, and RabbitMQ applies either one", winner.Name, policy.Name)
		case len(missing) > 0:
			p.report("shadowed-policy", warning, p.set(missing),
				"only one policy applies to a queue, and %q shadows %q; so it has no %s", winner.Name, policy.Name, keys)
		}
	}
	if winner == nil || p.role == Slot || p.role == Switch { // Their arguments are what they are for.
		return
	}
	for _, key := range slices.Sorted(maps.Keys(winner.Definition)) {
		value, from := p.settings.lookup(key)
		if from == byArgument && Encode(value) != Encode(winner.Definition[key]) {
			p.report("argument-overrides-policy", warning, p.redeclare(key), "its argument x-%s is %s, so the %s of policy %q has no effect",
				key, Encode(value), Encode(winner.Definition[key]), winner.Name)
		}
	}
}

// idlePolicies finds the dead-letter policies that name no queue.
func (h *Host) idlePolicies() (findings []driver.Finding) {
	matched := map[*Policy]bool{}
	for _, settings := range h.settings {
		for _, policy := range settings.matches {
			matched[policy] = true
		}
	}
	for i := range h.Policies {
		policy := &h.Policies[i]
		finding := driver.Finding{Check: "inapplicable-policy", Severity: warning, Subject: policy.Name}
		switch {
		case matched[policy] || policy.Definition[DeadLetterExchange] == nil:
			continue
		case policy.ApplyTo == "exchanges":
			forQueues := *policy
			forQueues.ApplyTo = "queues"
			finding.Problem, finding.Fix = "the policy sets a dead-letter exchange, but applies to exchanges only", SetPolicyCommand(h.Name, &forQueues)
		case len(h.Queues) == 0: // Services may declare them.
			continue
		default:
			finding.Problem = fmt.Sprintf("the policy sets a dead-letter exchange, but its pattern %q matches no queue", policy.Pattern)
			finding.Fix = "Correct its pattern, unless its queues are yet to be declared."
		}
		findings = append(findings, finding)
	}
	return findings
}
