package nats

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"unicode"
)

const (
	// ownSubjects starts every subject of Tailrace's own, so that no stream's wildcard, such as orders.>, takes them in.
	ownSubjects = "_tailrace."
	// journalStream holds every subscription's journal, and the holds on parking queues.
	journalStream = "tailrace+journal"
	// maxTokenBytes leaves room for a suffix inside the 255 bytes of a stream's name.
	maxTokenBytes = 240
)

// token turns a name into that of a stream or consumer, which is also one token of a subject.
// Different names give different tokens, and none has a plus sign.
func token(name string) string {
	var out strings.Builder
	for _, r := range name {
		switch {
		case r == '.':
			out.WriteByte('~')
		case strings.ContainsRune(`~%+*>/\`, r) || unicode.IsSpace(r) || unicode.IsControl(r):
			for _, b := range []byte(string(r)) {
				fmt.Fprintf(&out, "%%%02X", b)
			}
		default:
			out.WriteRune(r)
		}
	}
	if out.Len() <= maxTokenBytes {
		return out.String()
	}
	hash := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s%%%%%x", strings.ToValidUTF8(out.String()[:maxTokenBytes-34], ""), hash[:16])
}

// topicSubject is the topic itself, wildcards and all, unless NATS forbids or reserves that subject.
func topicSubject(topic string) string {
	tokens := strings.Split(topic, ".")
	strayArrow := strings.Contains(strings.TrimSuffix("."+topic, ".>"), ">")
	if slices.Contains(tokens, "") || strayArrow || strings.ContainsFunc(topic, unicode.IsSpace) ||
		topic[0] == '$' || tokens[0] == "_INBOX" || tokens[0]+"." == ownSubjects {
		return ownSubjects + "topic." + token(topic)
	}
	return topic
}

func hasWildcard(subject string) bool {
	tokens := strings.Split(subject, ".")
	return slices.Contains(tokens, "*") || slices.Contains(tokens, ">")
}

// covers reports whether a filter matches everything that a subject does.
func covers(filter, subject string) bool {
	wanted, got := strings.Split(filter, "."), strings.Split(subject, ".")
	for i, want := range wanted {
		switch {
		case i == len(got):
			return false
		case want == ">":
			return true
		case want != got[i] && (want != "*" || got[i] == ">"):
			return false
		}
	}
	return len(wanted) == len(got)
}

func anyCovers(filters []string, subject string) bool {
	return slices.ContainsFunc(filters, func(filter string) bool { return covers(filter, subject) })
}

// retryStream holds a subscription's retries and replays, and its metadata describes the subscription.
func retryStream(queue string) string { return token(queue) + "+retry" }

// dueSubject has the retries and replays that may run.
func dueSubject(queue string) string { return ownSubjects + "due." + token(queue) }

// waitSubject has one retry that is not yet due, since a subject holds only one schedule.
func waitSubject(queue, id string) string { return ownSubjects + "wait." + token(queue) + "." + id }

func parkedSubject(queue string) string  { return ownSubjects + "parked." + token(queue) }
func journalSubject(queue string) string { return ownSubjects + "journal." + token(queue) }
func holdSubject(queue string) string    { return ownSubjects + "hold." + token(queue) }

// censusSubject is where a subscription's live replicas answer. No stream stores it.
func censusSubject(queue string) string { return ownSubjects + "census." + token(queue) }
