package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// settings are what a queue was declared with. Policies, which AMQP does not show, may override them.
type settings struct {
	// known is false if this user may not ask.
	known bool
	// expected is set if they are the ones that Tailrace would choose.
	expected   bool
	durable    bool
	autoDelete bool
	args       amqp.Table
}

var inequivalent = regexp.MustCompile(`inequivalent arg '([^']+)'.* but current is (?:none|(?:the value )?'(.*?)'(?: of type '\w+')?)$`)

// currentSetting reads the refusal of a declaration that differs from what exists.
func currentSetting(err error) (name, value string, present, ok bool) {
	failure, isAMQP := errors.AsType[*amqp.Error](err)
	if !isAMQP {
		return "", "", false, false
	}
	match := inequivalent.FindStringSubmatchIndex(failure.Reason)
	if match == nil {
		return "", "", false, false
	}
	if present = match[4] >= 0; present {
		value = failure.Reason[match[4]:match[5]]
	}
	return failure.Reason[match[2]:match[3]], value, present, true
}

// inspect learns an existing queue's settings. AMQP has no call for that, but
// each refused declaration names one setting that differs, with its value.
func (a *admin) inspect(queue string, expected amqp.Table) (settings, error) {
	const mostSettings = 20
	s := settings{known: true, expected: true, durable: true, args: maps.Clone(expected)}
	for range mostSettings {
		err := a.call(func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(queue, s.durable, s.autoDelete, false, false, s.args)
			return err
		})
		name, value, present, differs := currentSetting(err)
		switch {
		case err == nil:
			return s, nil
		case differs:
			s.learn(name, value, present)
		case a.conn.IsClosed():
			return settings{}, err
		default:
			return settings{}, nil
		}
	}
	return settings{}, nil
}

func (s *settings) learn(name, value string, present bool) {
	s.expected = false
	number, err := strconv.ParseInt(value, 10, 64)
	switch {
	case name == "durable":
		s.durable = value == "true"
	case name == "auto_delete":
		s.autoDelete = value == "true"
	case !present:
		delete(s.args, name)
	case err == nil && name != argDeadLetterExchange && name != argDeadLetterKey:
		s.args[name] = number
	case name == "x-single-active-consumer":
		s.args[name] = value == "true"
	default:
		s.args[name] = value
	}
	if name == argQueueType && !s.isQuorum() {
		delete(s.args, argDeliveryLimit)
		delete(s.args, argDeadLetterStrategy)
	}
}

// settingsOf remembers what it learns. On any failure the settings are unknown.
func (r *rabbit) settingsOf(ctx context.Context, queue string) settings {
	r.mu.Lock()
	found, known := r.settings[queue]
	r.mu.Unlock()
	if known || r.config.NoDeclare {
		return found
	}
	found, err := administer(ctx, r.consuming, func(a *admin) (settings, error) {
		if _, err := a.requireDepth(queue); err != nil {
			return settings{}, err
		}
		return a.inspect(queue, quorumArgs())
	})
	if err == nil {
		r.noteSettings(queue, found)
	}
	return found
}

func (r *rabbit) noteSettings(queue string, found settings) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.settings[queue] = found
}

// evictsAbove returns the length past which the queue dead-letters or drops messages.
func (s settings) evictsAbove() (limit int, evicts bool) {
	length, limited := s.args[argMaxLength].(int64)
	return int(length), limited && s.args[argOverflow] != "reject-publish"
}

func (s settings) isQuorum() bool { return s.args[argQueueType] == "quorum" }

func (s settings) has(arg string) bool { return s.args[arg] != nil }

// limitsDeliveries reports whether returning a message to the queue can discard it.
func (s settings) limitsDeliveries(majorVersion int) bool {
	_, reachable := s.declared().DeliveryLimit(majorVersion)
	return reachable
}

// hazards lists the ways in which a queue discards messages by its own rules.
func (s settings) hazards() (hazards []string) {
	if s.has(argMessageTTL) {
		hazards = append(hazards, "its message TTL")
	}
	if overflow := s.args[argOverflow]; (s.has(argMaxLength) || s.has("x-max-length-bytes")) && overflow != "reject-publish" {
		hazards = append(hazards, "its length limit")
	}
	return hazards
}

func (s settings) vanishingWarning(queue string) []string {
	if !s.known || s.durable && !s.autoDelete && !s.has("x-expires") {
		return nil
	}
	return []string{fmt.Sprintf(
		"queue %q is transient, auto-deleted or set to expire, and takes its messages with it; replace it with a durable queue", queue)}
}

func (s settings) parkingWarnings(queue string) []string {
	warnings := s.vanishingWarning(queue)
	for _, hazard := range s.hazards() {
		warnings = append(warnings, fmt.Sprintf(
			"parking queue %q removes letters by %s; declare it without, or name another DeadLetterQueue", queue, hazard))
	}
	return warnings
}

func (s settings) workWarnings(sub driver.Subscription, virtualHost string, majorVersion int) []string {
	// AMQP shows no policies, so this one has a name of its own, and gives way to any other.
	fix := "`tailrace doctor` prints the fix; where no policy applies, it is " + vhost.SetPolicyCommand(virtualHost, &vhost.Policy{
		Name: vhost.PolicyName(deadLetterExchange(sub)), Pattern: vhost.Only(sub.Queue), ApplyTo: "queues", Priority: -1,
		Definition: vhost.Table{vhost.DeadLetterExchange: deadLetterExchange(sub)},
	})
	if !s.known {
		return []string{fmt.Sprintf("this user cannot read the settings of queue %q; if it has a TTL, a length limit or a delivery "+
			"limit (20 by default on RabbitMQ 4's quorum queues) and no dead-letter exchange, it discards messages: %s", sub.Queue, fix)}
	}
	warnings := s.vanishingWarning(sub.Queue)
	if !s.expected && sub.Limits != (driver.Limits{}) {
		warnings = append(warnings, fmt.Sprintf(
			"queue %q exists with other settings, so the route's Limits do not apply; set them by policy", sub.Queue))
	}
	if s.has(argDeadLetterExchange) {
		return warnings
	}
	hazards := s.hazards()
	if s.limitsDeliveries(majorVersion) {
		hazards = append(hazards, "its delivery limit (20 by default on RabbitMQ 4)")
	}
	for _, hazard := range hazards {
		warnings = append(warnings, fmt.Sprintf(
			"queue %q discards messages by %s, unless a policy gives it a dead-letter exchange: %s", sub.Queue, hazard, fix))
	}
	return warnings
}

// declared returns the settings that are in force if no policy applies.
func (s settings) declared() vhost.Settings {
	return vhost.Settings{Queue: &vhost.Queue{Arguments: vhost.Table(s.args)}}
}
