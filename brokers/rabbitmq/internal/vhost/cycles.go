package vhost

import (
	"slices"
	"strings"
)

// RabbitMQ drops a message that comes back to a queue where it has died, unless a client
// rejected it on the way. So a ring loses the messages that nobody rejects, and keeps the
// others going for ever. One ring can do both.

func (h *Host) examineCycles(patients map[string]*patient) {
	givesUp := func(p *patient) bool { return len(p.ownRules()) > 0 || p.role == Delay }
	for _, ring := range h.rings(patients, givesUp) {
		p := ring[max(0, slices.IndexFunc(ring, func(p *patient) bool { return p.role == Work }))]
		cause := strings.Join(p.ownRules(), " or ")
		if cause == "" {
			cause = "a message's own TTL"
		}
		fate := "drops it silently"
		if slices.ContainsFunc(ring, (*patient).isAtLeastOnce) {
			fate = "drops it silently, or holds it out of sight,"
		}
		p.report("dropping-cycle", fault, p.leaveRing(),
			"what it gives up by %s comes back to it%s with no rejection on the way, so RabbitMQ %s on its first lap", cause, p.through(ring), fate)
	}
	// A route counts the laps, and parks the message.
	rejects := func(p *patient) bool { return p.role == Work && !h.IsSubscription(p.Name) }
	for _, ring := range h.rings(patients, func(p *patient) bool { return rejects(p) || givesUp(p) }) {
		for _, p := range ring {
			if rejects(p) {
				p.report("endless-cycle", warning, p.leaveRing(),
					"what its consumer rejects comes back to it%s, and spins for ever unless that consumer counts the laps in x-death", p.through(ring))
			}
		}
	}
}

func (p *patient) through(ring []*patient) string {
	var others []string
	for _, member := range ring {
		if member != p && (member.role != Work || len(ring) <= 5) { // Those that share a delay are not each other's way.
			others = append(others, member.Name)
		}
	}
	if len(others) == 0 {
		return ""
	}
	return " through " + quoteSome(others)
}

// rings returns the groups of member queues in which each dead-letters to every other, and
// so to itself. They are the strongly connected components, found as Tarjan does.
func (h *Host) rings(patients map[string]*patient, isMember func(*patient) bool) (rings [][]*patient) {
	order, lowest, closed := map[*patient]int{}, map[*patient]int{}, map[*patient]bool{}
	var open []*patient
	var visit func(p *patient)
	visit = func(p *patient) {
		order[p] = len(order) + 1
		lowest[p] = order[p]
		start := len(open)
		open = append(open, p)
		for _, name := range p.route.Queues {
			next := patients[name]
			if order[next] == 0 && isMember(next) {
				visit(next)
			}
			if order[next] != 0 && !closed[next] {
				lowest[p] = min(lowest[p], lowest[next])
			}
		}
		if lowest[p] != order[p] {
			return
		}
		ring := slices.Clone(open[start:])
		open = open[:start]
		for _, member := range ring {
			closed[member] = true
		}
		if len(ring) > 1 || slices.Contains(p.route.Queues, p.Name) {
			rings = append(rings, ring)
		}
	}
	for _, q := range h.Queues {
		if p := patients[q.Name]; order[p] == 0 && isMember(p) {
			visit(p)
		}
	}
	return rings
}
