package vhost

import (
	"regexp"
	"slices"
	"strings"

	"github.com/tailrace-go/tailrace/deadletter"
)

// The endings of the names that Tailrace gives to what serves a subscription.
const (
	HubSuffix     = ".retry.hub"
	JournalSuffix = ".journal"
	PauseSuffix   = ".pause"
	ScanSuffix    = ".scan"
	AuditSuffix   = ".audit-trail"
)

// Role is what a queue is for. RabbitMQ does not know, so it is inferred from names and routes.
type Role int

// The roles.
const (
	Work    Role = iota
	Parking      // holds letters for people
	Slot         // holds Tailrace's retries
	Delay        // holds someone else's
	Switch       // pauses a subscription
	Passing      // a stream, or a queue that ends with its connection or within a minute
)

var (
	slotName  = regexp.MustCompile(`\.\d+ms$`)
	flushName = regexp.MustCompile(`\.flush\.[A-Z2-7]{8}$`)
	delayName = regexp.MustCompile(`(?i)(^|[^a-z])(retry|retries|delay|delayed|wait|backoff)([^a-z]|$)`)
)

// IsParkingName reports whether a name alone marks a parking queue.
func IsParkingName(queue string) bool {
	return deadletter.IsParkingName(queue) || strings.HasSuffix(queue, AuditSuffix)
}

// IsSubscription reports whether a queue is the work queue of a Tailrace subscription.
func (h *Host) IsSubscription(queue string) bool {
	return h.queues[queue] != nil && h.exchanges[queue+HubSuffix] != nil
}

// Role returns a queue's role.
func (h *Host) Role(q *Queue) Role {
	subscription, isPause := strings.CutSuffix(q.Name, PauseSuffix)
	switch {
	case q.Exclusive || q.Kind() == Stream || flushName.MatchString(q.Name):
		return Passing
	case h.isSlot(q):
		return Slot
	case isPause && h.exchanges[subscription+HubSuffix] != nil:
		return Switch
	case h.IsSubscription(q.Name) && !strings.HasSuffix(q.Name, ".dlq"):
		return Work
	case h.isDelay(q):
		return Delay
	case IsParkingName(q.Name) || slices.ContainsFunc(h.sources[q.Name], func(source *Queue) bool { return h.parks(source, q) }):
		return Parking
	default:
		return Work
	}
}

func (h *Host) isSlot(q *Queue) bool {
	return slotName.MatchString(q.Name) && strings.HasSuffix(h.deaths[q.Name].Exchange, HubSuffix)
}

// isDelay recognizes a queue where messages wait until they expire into another.
func (h *Host) isDelay(q *Queue) bool {
	route := h.deaths[q.Name]
	if !route.Set || q.Consumers > 0 || IsParkingName(q.Name) {
		return false
	}
	if delayName.MatchString(q.Name) { // Each message may bring its own TTL.
		return true
	}
	// Two queues with TTLs that feed each other look alike, and both count as delays.
	return h.settings[q.Name].Has(MessageTTL) && !slices.Contains(route.Queues, q.Name) &&
		slices.ContainsFunc(h.sources[q.Name], func(source *Queue) bool { return !delayName.MatchString(source.Name) })
}

// parks reports whether what one queue dead-letters into another is there to stay, and not to be worked on.
func (h *Host) parks(source, target *Queue) bool {
	onward := h.deaths[target.Name]
	switch {
	case source == target || h.isSlot(source) || h.isDelay(source) && delayName.MatchString(source.Name):
		return false
	case h.IsSubscription(source.Name):
		return true
	case onward.Set && !slices.Contains(onward.Queues, target.Name):
		return false
	case h.settings[source.Name].Has(MessageTTL): // It may be a delay in front of a work queue, which producers also reach.
		return !slices.ContainsFunc(h.into[target.Name], func(b *Binding) bool { return b.Source != h.deaths[source.Name].Exchange })
	default:
		return true
	}
}

// ParksIn returns the one parking queue that a queue dead-letters into, or "".
func (h *Host) ParksIn(queue string) string {
	parking := slices.DeleteFunc(slices.Clone(h.deaths[queue].Queues), func(name string) bool { return h.Role(h.queues[name]) != Parking })
	if len(parking) == 0 && h.IsSubscription(queue) { // An adopted queue has no route, but its parking queue is bound to its hub.
		for _, binding := range h.from[queue+HubSuffix] {
			if q := h.queues[binding.Destination]; q != nil && q.Name != queue && h.Role(q) == Parking && !strings.HasSuffix(q.Name, AuditSuffix) {
				parking = append(parking, q.Name)
			}
		}
	}
	if len(parking) != 1 {
		return ""
	}
	return parking[0]
}
