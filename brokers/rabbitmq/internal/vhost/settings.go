package vhost

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"
)

// The keys of a policy. A queue's argument of the same meaning starts with "x-".
const (
	DeadLetterExchange = "dead-letter-exchange"
	DeadLetterKey      = "dead-letter-routing-key"
	DeadLetterStrategy = "dead-letter-strategy"
	DeliveryLimit      = "delivery-limit"
	Expires            = "expires"
	MaxLength          = "max-length"
	MaxLengthBytes     = "max-length-bytes"
	MessageTTL         = "message-ttl"
	Overflow           = "overflow"
)

// AlternateExchange is both an exchange's argument and a policy's key.
const AlternateExchange = "alternate-exchange"

// The values that make a quorum queue keep a dead letter until another queue has it.
const (
	AtLeastOnce   = "at-least-once"
	RejectPublish = "reject-publish"
)

// rule is a policy with its pattern compiled. RabbitMQ's patterns are PCRE, and often look ahead, which package regexp cannot.
type rule struct {
	*Policy
	pattern *regexp2.Regexp
}

// compile returns the rules, highest priority first.
func compile(policies []Policy) ([]rule, error) {
	rules := make([]rule, len(policies))
	for i := range policies {
		pattern, err := regexp2.Compile(policies[i].Pattern, regexp2.RE2)
		if err != nil {
			return nil, fmt.Errorf("cannot read the pattern of policy %q: %w", policies[i].Name, err)
		}
		pattern.MatchTimeout = time.Second
		rules[i] = rule{&policies[i], pattern}
	}
	slices.SortStableFunc(rules, func(a, b rule) int { return cmp.Compare(b.Priority, a.Priority) })
	return rules, nil
}

// matching returns the policies that name an object of a kind: a type of queue, or "exchange".
func matching(rules []rule, name, kind string) (policies []*Policy, err error) {
	for _, r := range rules {
		if !r.covers(kind) {
			continue
		}
		matches, err := r.pattern.MatchString(name)
		if err != nil {
			return nil, fmt.Errorf("the pattern of policy %q takes too long to match %q", r.Name, name)
		}
		if matches {
			policies = append(policies, r.Policy)
		}
	}
	return policies, nil
}

func (p *Policy) covers(kind string) bool {
	switch p.ApplyTo {
	case "", "all":
		return true
	case "queues":
		return kind != "exchange"
	default:
		return p.ApplyTo == kind+"s" || p.ApplyTo == kind+"_queues"
	}
}

var (
	mirroringKeys = []string{"ha-mode", "ha-params", "ha-sync-mode", "ha-promote-on-shutdown", "ha-promote-on-failure",
		"queue-master-locator", "queue-mode", "max-priority"}
	streamKeys = []string{"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
	// unsupportedKeys is by type of queue.
	unsupportedKeys = map[string][]string{
		Classic: slices.Concat(streamKeys, []string{DeliveryLimit, DeadLetterStrategy}),
		Quorum:  slices.Concat(streamKeys, mirroringKeys),
		Stream: slices.Concat(mirroringKeys, []string{Expires, MessageTTL, DeadLetterExchange, DeadLetterKey, DeadLetterStrategy,
			MaxLength, "max-in-memory-length", "max-in-memory-bytes", Overflow, DeliveryLimit}),
	}
	unsupportedOnClassic3 = []string{"queue-leader-locator"}
	unsupportedOnClassic4 = []string{"max-in-memory-length", "max-in-memory-bytes", "target-group-size"}
)

// unsupported returns the keys for which RabbitMQ passes over the whole policy, on a type of queue.
func (h *Host) unsupported(p *Policy, kind string) []string {
	keys := slices.Clone(unsupportedKeys[kind])
	switch {
	case kind == Classic && h.Major < 4:
		keys = append(keys, unsupportedOnClassic3...)
	case kind == Classic:
		keys = append(keys, unsupportedOnClassic4...)
	}
	return slices.DeleteFunc(keys, func(key string) bool { return p.Definition[key] == nil })
}

// Settings are what is in force on a queue.
type Settings struct {
	Queue *Queue
	// Policy and OperatorPolicy are the ones that apply, or nil.
	Policy, OperatorPolicy *Policy
	// matches has every policy that names the queue, highest priority first.
	matches []*Policy
}

// Resolve works out the settings of a queue, which need not exist yet.
func (h *Host) Resolve(q *Queue) (s Settings, err error) {
	s.Queue = q
	if s.matches, err = matching(h.policies, q.Name, q.Kind()); err != nil {
		return s, err
	}
	operators, err := matching(h.operatorPolicies, q.Name, q.Kind())
	s.Policy, s.OperatorPolicy = h.choose(s.matches, q), h.choose(operators, q)
	for _, p := range s.matches {
		if p.Name == q.Policy {
			s.Policy = p
		}
	}
	return s, err
}

func (h *Host) choose(matches []*Policy, q *Queue) *Policy {
	for _, p := range matches {
		if len(h.unsupported(p, q.Kind())) == 0 {
			return p
		}
	}
	return nil
}

func (h *Host) findAlternate(exchange *Exchange) error {
	policies, err := matching(h.policies, exchange.Name, "exchange")
	alternate, found := exchange.Arguments[AlternateExchange].(string)
	if !found && len(policies) > 0 {
		alternate, found = policies[0].Definition[AlternateExchange].(string)
	}
	if found && exchange.Name != "" {
		h.alternates[exchange.Name] = alternate
	}
	return err
}

func (p *Policy) get(key string) any {
	if p == nil {
		return nil
	}
	return p.Definition[key]
}

// origin says where a setting comes from.
type origin int

const (
	unset origin = iota
	byArgument
	byPolicy
	byOperatorPolicy
)

// lookup applies RabbitMQ's precedence: the lower of two numbers, and otherwise the
// argument, except that a quorum queue takes its overflow from the policy.
func (s Settings) lookup(key string) (value any, from origin) {
	if s.Queue == nil {
		return nil, unset
	}
	for i, candidate := range []any{s.Queue.Arguments["x-"+key], s.Policy.get(key), s.OperatorPolicy.get(key)} {
		next, source := candidate, origin(i+1)
		n, isNumber := number(next)
		current, _ := number(value)
		switch {
		case next == nil:
		case value == nil,
			isNumber && n >= 0 && (n < current || current < 0),
			!isNumber && (from == byPolicy || key == Overflow && s.Queue.Kind() == Quorum):
			value, from = next, source
		}
	}
	return value, from
}

func number(value any) (int64, bool) {
	switch n := value.(type) {
	case float64:
		return int64(n), true
	case int64:
		return n, true
	case int:
		return int64(n), true
	default:
		return 0, false
	}
}

// Has reports whether a key is set.
func (s Settings) Has(key string) bool {
	_, from := s.lookup(key)
	return from != unset
}

// Number returns a numeric setting.
func (s Settings) Number(key string) (int64, bool) {
	value, _ := s.lookup(key)
	return number(value)
}

// Text returns a setting that is a name or a word.
func (s Settings) Text(key string) (string, bool) {
	value, _ := s.lookup(key)
	text, ok := value.(string)
	return text, ok
}

// DeliveryLimit returns how often a message can be returned to the queue before the
// queue discards it, and whether that is within reach.
func (s Settings) DeliveryLimit(major int) (limit int64, reachable bool) {
	const outOfReach, defaultOn4 = 1_000_000, 20
	limit, set := s.Number(DeliveryLimit)
	argument, _ := number(s.Queue.Arguments["x-"+DeliveryLimit])
	switch {
	case s.Queue.Kind() != Quorum:
		return 0, false
	case !set:
		return defaultOn4, major >= 4
	case argument < 0 && major < 4: // RabbitMQ 3 takes it literally.
		return argument, true
	default:
		return limit, limit >= 0 && limit < outOfReach
	}
}

// Evicts reports whether the queue makes room by discarding its oldest messages.
func (s Settings) Evicts() bool {
	overflow, _ := s.Text(Overflow)
	refuses := overflow == RejectPublish || strings.HasSuffix(overflow, "-dlx") && s.Queue.Kind() == Classic
	return (s.Has(MaxLength) || s.Has(MaxLengthBytes)) && !refuses
}
