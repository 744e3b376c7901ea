// Package vhost is a model of one RabbitMQ virtual host: which settings are in
// force on a queue, where its dead letters go, and what can go wrong with them.
// It talks to no broker.
package vhost

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// Definitions are a virtual host's objects, in the form that RabbitMQ exports and imports.
type Definitions struct {
	Policies  []Policy   `json:"policies,omitempty"`
	Exchanges []Exchange `json:"exchanges,omitempty"`
	Queues    []Queue    `json:"queues,omitempty"`
	Bindings  []Binding  `json:"bindings,omitempty"`
}

// Table holds arguments, or a policy's keys.
type Table map[string]any

// Queue is a queue as it was declared.
type Queue struct {
	Name       string `json:"name"`
	Vhost      string `json:"vhost,omitempty"`
	Type       string `json:"type,omitempty"`
	Durable    bool   `json:"durable"`
	AutoDelete bool   `json:"auto_delete"`
	Arguments  Table  `json:"arguments"`

	// These come only from a running broker. Policy settles a tie of priorities.
	Policy    string `json:"-"`
	Exclusive bool   `json:"-"`
	Consumers int    `json:"-"`
}

// Exchange is an exchange as it was declared.
type Exchange struct {
	Name       string `json:"name"`
	Vhost      string `json:"vhost,omitempty"`
	Type       string `json:"type"`
	Durable    bool   `json:"durable"`
	AutoDelete bool   `json:"auto_delete"`
	Internal   bool   `json:"internal"`
	Arguments  Table  `json:"arguments"`
}

// Binding leads from an exchange to a queue, or to another exchange.
type Binding struct {
	Source          string `json:"source"`
	Vhost           string `json:"vhost,omitempty"`
	Destination     string `json:"destination"`
	DestinationType string `json:"destination_type"`
	RoutingKey      string `json:"routing_key"`
	Arguments       Table  `json:"arguments"`
}

// Policy is a policy, or an operator policy.
type Policy struct {
	Name       string `json:"name"`
	Vhost      string `json:"vhost,omitempty"`
	Pattern    string `json:"pattern"`
	ApplyTo    string `json:"apply-to"`
	Priority   int    `json:"priority"`
	Definition Table  `json:"definition"`
}

// The types of queue.
const (
	Classic = "classic"
	Quorum  = "quorum"
	Stream  = "stream"
)

// unlisted is the type of an exchange that only its bindings tell of: rabbitmqctl exports no internal exchange.
const unlisted = "unlisted"

// Kind returns the queue's type.
func (q *Queue) Kind() string {
	declared, _ := q.Arguments["x-queue-type"].(string)
	if kind := cmp.Or(q.Type, declared); kind == Quorum || kind == Stream {
		return kind
	}
	return Classic
}

// Host is a virtual host, indexed. Its methods do not change it.
type Host struct {
	Definitions
	Name string
	// Major is RabbitMQ's major version.
	Major int

	policies, operatorPolicies []rule

	queues    map[string]*Queue
	exchanges map[string]*Exchange
	settings  map[string]Settings
	// from and into hold bindings, by their exchange and by their queue.
	from, into map[string][]*Binding
	// byKey holds them by exchange and routing key.
	byKey map[[2]string][]*Binding
	// alternates has the exchange that takes what each exchange cannot route.
	alternates map[string]string
	deaths     map[string]Route
	// sources has, for each queue, those that may dead-letter into it.
	sources map[string][]*Queue
}

// MajorVersion reads a version such as 4.2.5. An unknown one counts as 4, whose defaults are the strictest.
func MajorVersion(version string) int {
	major, _, _ := strings.Cut(version, ".")
	n, _ := strconv.Atoi(major)
	return cmp.Or(n, 4)
}

// New indexes a virtual host. It fails on a policy whose pattern it cannot evaluate.
func New(name string, major int, defined Definitions, operatorPolicies []Policy) (h *Host, err error) {
	h = &Host{
		Definitions: defined, Name: name, Major: major,
		queues: map[string]*Queue{}, exchanges: builtInExchanges(), settings: map[string]Settings{},
		from: map[string][]*Binding{}, into: map[string][]*Binding{}, alternates: map[string]string{},
		byKey: map[[2]string][]*Binding{}, deaths: map[string]Route{}, sources: map[string][]*Queue{},
	}
	if h.policies, err = compile(h.Policies); err != nil {
		return nil, err
	}
	if h.operatorPolicies, err = compile(operatorPolicies); err != nil {
		return nil, err
	}
	for i := range h.Exchanges {
		h.exchanges[h.Exchanges[i].Name] = &h.Exchanges[i]
	}
	for i := range h.Bindings {
		if binding := &h.Bindings[i]; binding.Source != "" {
			if h.exchanges[binding.Source] == nil {
				h.exchanges[binding.Source] = &Exchange{Name: binding.Source, Type: unlisted}
			}
			h.from[binding.Source] = append(h.from[binding.Source], binding)
			key := [2]string{binding.Source, binding.RoutingKey}
			h.byKey[key] = append(h.byKey[key], binding)
			if binding.DestinationType != "exchange" {
				h.into[binding.Destination] = append(h.into[binding.Destination], binding)
			}
		}
	}
	for _, exchange := range h.exchanges {
		if err := h.findAlternate(exchange); err != nil {
			return nil, err
		}
	}
	for i := range h.Queues {
		q := &h.Queues[i]
		h.queues[q.Name] = q
		if h.settings[q.Name], err = h.Resolve(q); err != nil {
			return nil, err
		}
	}
	h.traceDeaths()
	return h, nil
}

func builtInExchanges() map[string]*Exchange {
	exchanges := map[string]*Exchange{}
	for name, kind := range map[string]string{
		"": "direct", "amq.direct": "direct", "amq.fanout": "fanout", "amq.topic": "topic", "amq.headers": "headers", "amq.match": "headers",
	} {
		exchanges[name] = &Exchange{Name: name, Type: kind, Durable: true}
	}
	return exchanges
}

// With returns the host as it would be after importing more definitions.
func (h *Host) With(more Definitions) (*Host, error) {
	var operatorPolicies []Policy
	for _, r := range h.operatorPolicies {
		operatorPolicies = append(operatorPolicies, *r.Policy)
	}
	replaced := func(old Policy) bool {
		return slices.ContainsFunc(more.Policies, func(p Policy) bool { return p.Name == old.Name })
	}
	missing := h.Missing(more)
	return New(h.Name, h.Major, Definitions{
		Policies:  append(slices.DeleteFunc(slices.Clone(h.Policies), replaced), more.Policies...),
		Exchanges: slices.Concat(h.Exchanges, missing.Exchanges),
		Queues:    slices.Concat(h.Queues, missing.Queues),
		Bindings:  slices.Concat(h.Bindings, missing.Bindings),
	}, operatorPolicies)
}

// Missing returns those of some definitions that the host lacks, and the policies that it has in another form.
func (h *Host) Missing(wanted Definitions) Definitions {
	return Definitions{
		Policies: slices.DeleteFunc(slices.Clone(wanted.Policies), func(p Policy) bool {
			return slices.ContainsFunc(h.Policies, func(has Policy) bool {
				return has.Name == p.Name && has.Pattern == p.Pattern && Encode(has.Definition) == Encode(p.Definition)
			})
		}),
		Exchanges: slices.DeleteFunc(slices.Clone(wanted.Exchanges), func(e Exchange) bool { return h.Exchange(e.Name) != nil }),
		Queues:    slices.DeleteFunc(slices.Clone(wanted.Queues), func(q Queue) bool { return h.queues[q.Name] != nil }),
		Bindings: slices.DeleteFunc(slices.Clone(wanted.Bindings), func(b Binding) bool {
			return slices.ContainsFunc(h.into[b.Destination], func(has *Binding) bool { return has.Source == b.Source && has.RoutingKey == b.RoutingKey })
		}),
	}
}

// BindingsTo returns the bindings that lead to a queue.
func (h *Host) BindingsTo(queue string) []*Binding { return h.into[queue] }

// Queue returns a queue, or nil.
func (h *Host) Queue(name string) *Queue { return h.queues[name] }

// Exchange returns an exchange whose definition is known, or nil.
func (h *Host) Exchange(name string) *Exchange {
	if exchange := h.exchanges[name]; exchange != nil && exchange.Type != unlisted {
		return exchange
	}
	return nil
}

// Settings returns those in force on a queue.
func (h *Host) Settings(queue string) Settings { return h.settings[queue] }
