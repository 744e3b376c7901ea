package nats

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// slowestReclaim is the longest that a dead replica's messages should wait.
const slowestReclaim = 30 * time.Second

// Examine looks at the streams and consumers of Tailrace's subscriptions, and at every parking queue.
func (c *client) Examine(ctx context.Context) (findings []driver.Finding, err error) {
	err = c.do(ctx, func(ctx context.Context, l *link) error {
		streams, err := l.streams(ctx)
		if err != nil {
			return err
		}
		used := map[string]bool{}
		for _, info := range streams {
			if len(parkingNames(info)) > 0 {
				findings, used[info.Config.Name] = append(findings, examineParking(info)...), true
			}
			if sub := (subscription{info}); roleOf(info) == roleRetry {
				more, err := l.examineSubscription(ctx, sub, used)
				if findings = append(findings, more...); err != nil {
					return err
				}
			}
		}
		findings = append(findings, examineCopies(slices.DeleteFunc(streams, func(info *jetstream.StreamInfo) bool { return !used[info.Config.Name] }))...)
		return nil
	})
	// Subscriptions share streams.
	seen := map[driver.Finding]bool{}
	return slices.DeleteFunc(findings, func(f driver.Finding) (repeated bool) {
		repeated, seen[f] = seen[f], true
		return repeated
	}), err
}

// examineSubscription adds its streams to used.
func (l *link) examineSubscription(ctx context.Context, sub subscription, used map[string]bool) ([]driver.Finding, error) {
	used[sub.Config.Name], used[sub.topicStream()] = true, true
	consumer, due, err := l.consumers(ctx, sub)
	if errors.Is(err, driver.ErrQueueNotFound) {
		return []driver.Finding{{
			Check: "missing-consumer", Severity: driver.SeverityError, Subject: sub.queue(),
			Problem: "a consumer of the subscription is gone, so nothing is kept for it",
			Fix:     "start the route again, or if it is retired: nats stream rm " + safetext.ShellWord(sub.Config.Name),
		}}, nil
	} else if err != nil {
		return nil, err
	}
	topic, err := l.js.Stream(ctx, sub.topicStream())
	if err != nil {
		return nil, err
	}
	findings := slices.Concat(examineStream(topic.CachedInfo()), examineStream(sub.StreamInfo), examineConsumer(consumer), examineConsumer(due))
	parking, err := l.findParking(ctx, sub.parksIn())
	if errors.Is(err, jetstream.ErrStreamNotFound) { // The next letter brings it back.
		return findings, nil
	} else if err != nil {
		return nil, err
	}
	used[parking.name()] = true
	return slices.Concat(findings, examineParking(parking.info()), examineSizes(topic.CachedInfo(), parking.info())), nil
}

// report collects the findings about one subject.
type report struct {
	subject  string
	findings []driver.Finding
}

func (r *report) add(applies bool, check string, severity driver.Severity, problem, fix string) {
	if applies {
		r.findings = append(r.findings, driver.Finding{Check: check, Severity: severity, Subject: r.subject, Problem: problem, Fix: fix})
	}
}

func editStream(info *jetstream.StreamInfo, flag string) string {
	return "nats stream edit " + safetext.ShellWord(info.Config.Name) + " " + flag
}

// examineStream rates dropping as a warning in a log, where it is how storage is freed, and takes a lagging consumer to lose anything.
func examineStream(info *jetstream.StreamInfo) []driver.Finding {
	if roleOf(info) == roleRetry {
		return examineLimits(info, "retries", driver.SeverityError)
	}
	return examineLimits(info, "unhandled messages", driver.SeverityWarning)
}

func examineParking(info *jetstream.StreamInfo) []driver.Finding {
	r := report{info.Config.Name, examineLimits(info, "letters", driver.SeverityError)}
	r.add(info.Config.Retention == jetstream.InterestPolicy && info.State.Consumers == 0, "retention", driver.SeverityError,
		"the stream keeps letters only for a consumer, and has none", editStream(info, "--retention=limits"))
	r.add(info.Config.DenyDelete || info.Config.Sealed, "deny-delete", driver.SeverityWarning,
		"the stream does not allow deleting messages, so its letters cannot be replayed", "park in another queue")
	return r.findings
}

func examineLimits(info *jetstream.StreamInfo, what string, severity driver.Severity) []driver.Finding {
	config, r := &info.Config, report{subject: info.Config.Name}
	dropsOld := config.Discard == jetstream.DiscardOld
	r.add(config.MaxAge > 0, "retention", severity, fmt.Sprintf("the stream drops %s after %v", what, config.MaxAge), editStream(info, "--max-age=0"))
	r.add(dropsOld && config.MaxMsgs > 0, "limits", severity,
		fmt.Sprintf("the stream drops the oldest %s past %d messages", what, config.MaxMsgs), editStream(info, "--max-msgs=-1"))
	r.add(dropsOld && config.MaxBytes > 0, "limits", severity,
		fmt.Sprintf("the stream drops the oldest %s past %d bytes", what, config.MaxBytes), editStream(info, "--max-bytes=-1"))
	r.add(config.MaxMsgsPerSubject > 0 && !config.DiscardNewPerSubject, "limits", severity,
		fmt.Sprintf("the stream drops the oldest %s past %d of one subject", what, config.MaxMsgsPerSubject), editStream(info, "--max-msgs-per-subject=-1"))
	r.add(config.Storage == jetstream.MemoryStorage, "memory-storage", driver.SeverityWarning,
		fmt.Sprintf("the stream keeps %s in memory, so a restart can lose them", what), "create the stream again with file storage")
	r.add(config.PersistMode == jetstream.AsyncPersistMode, "persist-mode", driver.SeverityWarning,
		fmt.Sprintf("the stream confirms %s before it writes them, so a crash can lose them", what), "create the stream again with the default persist mode")
	return r.findings
}

func examineSizes(topic, parking *jetstream.StreamInfo) []driver.Finding {
	r, in, out := report{subject: parking.Config.Name}, topic.Config.MaxMsgSize, parking.Config.MaxMsgSize
	r.add(out > 0 && (in <= 0 || in > out), "message-size", driver.SeverityWarning,
		fmt.Sprintf("the stream refuses letters of over %d bytes, and %q takes larger messages", out, topic.Config.Name), editStream(parking, "--max-msg-size=-1"))
	return r.findings
}

func examineConsumer(info *jetstream.ConsumerInfo) []driver.Finding {
	config, r := &info.Config, report{subject: info.Stream + "/" + info.Name}
	edit := "nats consumer edit " + safetext.ShellWord(info.Stream) + " " + safetext.ShellWord(info.Name)
	r.add(config.MaxDeliver > 0, "max-deliver", driver.SeverityError,
		fmt.Sprintf("the consumer gives a message up, unparked, after %d deliveries, and every restart counts", config.MaxDeliver), edit+" --max-deliver=-1")
	r.add(config.InactiveThreshold > 0, "inactive-threshold", driver.SeverityWarning,
		fmt.Sprintf("the server deletes the consumer once it is unused for %v", config.InactiveThreshold), edit+" --inactive-threshold=0s")
	r.add(config.AckWait > slowestReclaim, "ack-wait", driver.SeverityWarning,
		fmt.Sprintf("a dead replica's messages wait for %v", config.AckWait), edit+" --wait=10s")
	r.add(config.MemoryStorage, "memory-storage", driver.SeverityWarning,
		"the consumer keeps its position in memory, so a restart can lose it", "create the consumer again without memory storage")
	return r.findings
}

// examineCopies cannot tell how often a server syncs: only its system account may ask.
func examineCopies(streams []*jetstream.StreamInfo) (findings []driver.Finding) {
	for _, info := range streams {
		if info.Cluster == nil || info.Cluster.Name == "" {
			r := report{subject: "sync_interval"}
			r.add(true, "sync-interval", driver.SeverityNote,
				"the server keeps the only copy, and by default syncs it every 2 minutes, so a power cut can lose confirmed messages; clients cannot see the setting",
				"set jetstream { sync_interval: always } in the server's configuration, or run a cluster")
			return r.findings
		}
		r := report{subject: info.Config.Name}
		r.add(info.Config.Replicas < 3, "replicas", driver.SeverityWarning,
			fmt.Sprintf("the stream has %d of the 3 replicas that it needs to outlast a server", info.Config.Replicas), editStream(info, "--replicas=3"))
		findings = append(findings, r.findings...)
	}
	return findings
}
