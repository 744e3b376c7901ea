package vhost

import (
	"slices"
	"strings"
)

// Route is where a queue's dead letters go.
type Route struct {
	// Set is false for a queue without a dead-letter exchange.
	Set      bool
	Exchange string
	// Key is the dead-letter routing key, if HasKey. Otherwise each message keeps its own.
	Key    string
	HasKey bool
	// AnyKey is set if the letters can have keys besides those that the queue's bindings name.
	AnyKey bool
	// Leaks is set if some of those reach no queue.
	Leaks bool
	// Queues may receive some of the letters.
	Queues []string
	// Unrouted has the keys, of those that the queue is known to receive, that reach no queue.
	Unrouted []string
	// Opaque is set if the way leads through a plugin's exchange, which may deliver anywhere.
	Opaque bool
}

// Deaths returns where a queue's dead letters go.
func (h *Host) Deaths(queue string) Route { return h.deaths[queue] }

func (h *Host) traceDeaths() {
	for i := range h.Queues {
		q := &h.Queues[i]
		route := h.trace(q)
		h.deaths[q.Name] = route
		for _, target := range route.Queues {
			h.sources[target] = append(h.sources[target], q)
		}
	}
}

func (h *Host) trace(q *Queue) (route Route) {
	settings := h.settings[q.Name]
	if route.Exchange, route.Set = settings.Text(DeadLetterExchange); !route.Set {
		return route
	}
	var keys, samples []string
	if route.Key, route.HasKey = settings.Text(DeadLetterKey); route.HasKey {
		keys = []string{route.Key}
	} else {
		keys, samples = h.keysOf(q)
	}
	follow := func(key *string) (found bool) {
		w := walk{host: h, key: key, seen: map[string]bool{}}
		w.enter(route.Exchange)
		route.Queues, route.Opaque = append(route.Queues, w.queues...), route.Opaque || w.opaque
		return len(w.queues) > 0 || w.opaque
	}
	for _, key := range keys {
		if !follow(&key) {
			route.Unrouted = append(route.Unrouted, key)
		}
	}
	if route.AnyKey = len(samples) > 0; route.AnyKey {
		route.Leaks = slices.ContainsFunc(samples, func(key string) bool { return !follow(&key) })
		follow(nil)
	}
	slices.Sort(route.Queues)
	route.Queues = slices.Compact(route.Queues)
	return route
}

// wildcards puts words that no binding names in the place of a pattern's wildcards.
var wildcards = strings.NewReplacer("*", "\x00", "#", "\x00.\x00")

// keysOf returns the routing keys that a queue's messages are known to have, and a sample of each kind of key that they can have besides.
func (h *Host) keysOf(q *Queue) (keys, samples []string) {
	for _, binding := range h.into[q.Name] {
		switch kind, key := h.exchanges[binding.Source].Type, binding.RoutingKey; {
		case kind == "direct" || kind == "topic" && !strings.ContainsAny(key, "*#"):
			keys = append(keys, key)
		case kind == "topic":
			samples = append(samples, wildcards.Replace(key))
		default:
			samples = append(samples, wildcards.Replace("#"))
		}
	}
	if len(keys)+len(samples) == 0 { // Only the default exchange reaches it.
		keys = []string{q.Name}
	}
	slices.Sort(keys)
	return slices.Compact(keys), samples
}

// walk follows one routing key, or any key if that is nil, through exchanges.
type walk struct {
	host   *Host
	key    *string
	seen   map[string]bool
	queues []string
	opaque bool
}

func (w *walk) enter(name string) {
	exchange := w.host.exchanges[name]
	if exchange == nil || w.seen[name] {
		return
	}
	w.seen[name] = true
	if name == "" {
		if w.key != nil && w.host.queues[*w.key] != nil {
			w.queues = append(w.queues, *w.key)
		}
		w.opaque = w.opaque || w.key == nil
		return
	}
	w.opaque = w.opaque || strings.HasPrefix(exchange.Type, "x-") && len(w.host.from[name]) > 0
	bindings, matched := w.host.from[name], false
	if exchange.Type == "direct" && w.key != nil {
		bindings = w.host.byKey[[2]string{name, *w.key}]
	}
	for _, binding := range bindings {
		if !w.passes(exchange.Type, binding.RoutingKey) {
			continue
		}
		matched = true
		if binding.DestinationType == "exchange" {
			w.enter(binding.Destination)
		} else if w.host.queues[binding.Destination] != nil {
			w.queues = append(w.queues, binding.Destination)
		}
	}
	if alternate, found := w.host.alternates[name]; found && (!matched || w.key == nil && exchange.Type != "fanout") {
		w.enter(alternate)
	}
}

func (w *walk) passes(exchangeType, bindingKey string) bool {
	return w.key == nil || exchangeType != "topic" || matchesTopic(bindingKey, *w.key)
}

// matchesTopic matches a routing key word by word: * stands for one word, and # for any number.
func matchesTopic(pattern, key string) bool {
	var words []string
	if key != "" {
		words = strings.Split(key, ".")
	}
	if pattern == "" {
		return key == ""
	}
	// matched[n] says whether the pattern so far matches the first n words.
	matched := make([]bool, len(words)+1)
	matched[0] = true
	for part := range strings.SplitSeq(pattern, ".") {
		if part == "#" {
			for n := 1; n <= len(words); n++ {
				matched[n] = matched[n] || matched[n-1]
			}
			continue
		}
		for n := len(words); n > 0; n-- {
			matched[n] = matched[n-1] && (part == "*" || part == words[n-1])
		}
		matched[0] = false
	}
	return matched[len(words)]
}
