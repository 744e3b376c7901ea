package middleware

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net"
	"slices"
	"syscall"
	"time"

	backoff4 "github.com/cenkalti/backoff/v4"
	backoff5 "github.com/cenkalti/backoff/v5"

	"github.com/tailrace-go/tailrace/deadletter"
)

// Verdict is what an error means for its message.
type Verdict struct {
	Class deadletter.Class
	// Rule names what decided: "marked", a rule's name, or "default".
	Rule string
	// RetryAfter is the wait that the error asked for, or zero.
	RetryAfter time.Duration
}

const (
	ruleMarked  = "marked"
	ruleDefault = "default"
)

// Rule classifies the errors that it matches.
type Rule struct {
	// Name appears on the letter.
	Name  string
	Class deadletter.Class
	Match func(error) bool
}

// PermanentIf makes errors that are target, by errors.Is, permanent.
func PermanentIf(target error) Rule {
	return Rule{Name: fmt.Sprint(target), Class: deadletter.ClassPermanent, Match: is(target)}
}

// PermanentIfType makes errors of type E, by errors.As, permanent.
func PermanentIfType[E error]() Rule {
	return Rule{Name: fmt.Sprintf("%T", *new(E)), Class: deadletter.ClassPermanent, Match: hasType[E]}
}

func is(targets ...error) func(error) bool {
	return func(err error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
}

func hasType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

var builtInRules = []Rule{
	{"bad payload", deadletter.ClassPermanent, hasType[*badPayloadError]},
	{"panic", deadletter.ClassPermanent, hasType[*PanicError]},
	{"timeout", deadletter.ClassTransient, isTimeout},
	{"connection", deadletter.ClassTransient, is(syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE)},
	{"nack", deadletter.ClassTransient, is(errNacked)},
}

func withBuiltIn(rules []Rule) iter.Seq[Rule] {
	return func(yield func(Rule) bool) {
		for _, list := range [...][]Rule{rules, builtInRules} {
			for _, rule := range list {
				if !yield(rule) {
					return
				}
			}
		}
	}
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

func validateRules(rules []Rule) error {
	for i, rule := range rules {
		if rule.Match == nil {
			return fmt.Errorf("Rules[%d].Match is nil", i)
		}
		if rule.Class != deadletter.ClassPermanent && rule.Class != deadletter.ClassTransient {
			return fmt.Errorf("Rules[%d].Class is %q; it must be permanent or transient", i, rule.Class)
		}
	}
	return nil
}

// Classify decides whether an error can heal. The first of these decides: the
// outermost mark, the given rules in order, the built-in rules. Anything else
// is transient. A joined error is permanent only if all its parts are.
func Classify(err error, rules ...Rule) Verdict {
	verdict, _ := classify(err, rules)
	return verdict
}

func classify(err error, rules []Rule) (verdict Verdict, marked bool) {
	for link := err; link != nil; link = errors.Unwrap(link) {
		switch link := link.(type) { //nolint:errorlint // The loop unwraps, to find the outermost.
		case *markedError:
			return link.verdict, true
		case *backoff4.PermanentError, *backoff5.PermanentError:
			return Verdict{Class: deadletter.ClassPermanent, Rule: ruleMarked}, true
		case interface{ Unwrap() []error }:
			if parts := link.Unwrap(); len(parts) > 0 {
				return classifyJoined(err, parts, rules)
			}
		}
	}
	for rule := range withBuiltIn(rules) {
		if rule.Match(err) {
			return Verdict{Class: rule.Class, Rule: rule.Name}, false
		}
	}
	return Verdict{Class: deadletter.ClassTransient, Rule: ruleDefault}, false
}

func classifyJoined(whole error, parts []error, rules []Rule) (verdict Verdict, marked bool) {
	for i, part := range parts {
		next, nextMarked := classify(part, rules)
		marked = marked || nextMarked
		heals := next.Class == deadletter.ClassTransient && verdict.Class == deadletter.ClassPermanent
		if i == 0 || heals || next.RetryAfter > verdict.RetryAfter {
			verdict = next
		}
	}
	if marked {
		return verdict, true
	}
	for rule := range withBuiltIn(rules) {
		// A rule that matches no part has matched a wrapper, which speaks for them all.
		if rule.Match(whole) && !slices.ContainsFunc(parts, rule.Match) {
			return Verdict{Class: rule.Class, Rule: rule.Name}, false
		}
	}
	return verdict, false
}
