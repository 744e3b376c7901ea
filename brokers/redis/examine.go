package redis

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// checkUnseen is for settings that the user may not read. Routes do not warn of it.
const checkUnseen = "unseen-settings"

func (r *redis) Examine(ctx context.Context) ([]driver.Finding, error) {
	records, err := r.do(ctx, "HGETALL", r.keys.subscriptions()).Slice()
	if err != nil {
		return nil, err
	}
	topics := map[string]bool{}
	for queue, record := range pairs(records) {
		sub, err := readSubscription(queue, record)
		if err != nil {
			return nil, err
		}
		topics[sub.Topic] = true
	}
	parking, err := r.parkingQueues(ctx)
	if err != nil {
		return nil, err
	}
	streams := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(parking, maps.Keys(topics)))))
	findings, err := r.examine(ctx, streams)
	for _, topic := range slices.Sorted(maps.Keys(topics)) {
		if err != nil {
			break
		}
		findings, err = r.examineGroups(ctx, topic, findings)
	}
	return findings, err
}

// abandonedAfter is the age of an unread entry at which its group counts as abandoned.
const abandonedAfter = 24 * time.Hour

func (r *redis) examineGroups(ctx context.Context, topic string, findings []driver.Finding) ([]driver.Finding, error) {
	groups, err := r.one(ctx, groupsScript.call([]string{r.keys.stream(topic)})).Slice()
	for _, item := range groups {
		report, _ := item.([]any)
		group, _ := report[0].(string)
		if missed, _ := report[1].(int64); missed > 0 {
			findings = append(findings, driver.Finding{
				Check: "trimmed-unread", Severity: driver.SeverityError, Subject: topic,
				Problem: fmt.Sprintf("%d entries of %q were trimmed before the group %q read them", missed, topic, group),
				Fix:     "Remove MAXLEN and MINID from the stream's producers. With the option keep, Tailrace trims what every group has finished.",
			})
		}
		if seconds, _ := report[2].(int64); seconds > int64(abandonedAfter.Seconds()) {
			findings = append(findings, driver.Finding{
				Check: "abandoned-group", Severity: driver.SeverityWarning, Subject: topic,
				Problem: fmt.Sprintf("the group %q has left an entry of %q unread for %d hours, and nothing after it can be freed", group, topic, seconds/3600),
				Fix: fmt.Sprintf("Start its consumer, or if nobody needs it: redis-cli -n %d XGROUP DESTROY %s %s",
					r.options.DB, safetext.ShellWord(r.keys.stream(topic)), safetext.ShellWord(group)),
			})
		}
	}
	return findings, err
}

// examine checks the server, and the named streams.
func (r *redis) examine(ctx context.Context, streams []string) ([]driver.Finding, error) {
	info := command("INFO", "persistence", "memory", "replication")
	config := command("CONFIG", "GET", "appendfsync", "no-appendfsync-on-rewrite")
	commands := []*goredis.Cmd{info, config}
	for _, name := range streams {
		commands = append(commands, command("TTL", r.keys.stream(name)))
	}
	if err := r.exec(ctx, commands...); err != nil {
		return nil, err
	}
	// Hosted services commonly refuse CONFIG, and a user's rights may exclude INFO too.
	for _, c := range commands {
		if err := c.Err(); err != nil && !isRefusal(err) {
			return nil, err
		}
	}
	reply, _ := config.Slice()
	settings := pairs(reply)
	text, _ := info.Text()
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		settings[name] = value
	}
	findings := judge(settings)
	for i, name := range streams {
		if seconds, err := commands[2+i].Int(); err == nil && seconds >= 0 {
			findings = append(findings, driver.Finding{
				Check: "expiry", Severity: driver.SeverityError, Subject: name,
				Problem: fmt.Sprintf("the stream %q expires in %d s, with every message in it", name, seconds),
				Fix:     fmt.Sprintf("redis-cli -n %d PERSIST %s", r.options.DB, safetext.ShellWord(r.keys.stream(name))),
			})
		}
	}
	return findings, nil
}

func judge(settings map[string]string) (findings []driver.Finding) {
	report := func(check string, severity driver.Severity, subject, problem, fix string) {
		findings = append(findings, driver.Finding{Check: check, Severity: severity, Subject: subject, Problem: problem, Fix: fix})
	}
	set := func(setting string) string { return "redis-cli CONFIG SET " + setting + " && redis-cli CONFIG REWRITE" }

	switch fsync := settings["appendfsync"]; {
	case settings["aof_enabled"] == "0":
		report("persistence", driver.SeverityError, "appendonly",
			"appendonly is off, so a crash of Redis loses every message and letter since its last snapshot", set("appendonly yes appendfsync always"))
	case fsync == "":
		report(checkUnseen, driver.SeverityNote, "appendfsync", "the user may not read the settings that decide whether Redis keeps a confirmed message",
			"Check for appendonly yes, appendfsync always and maxmemory-policy noeviction where the server is managed.")
	case fsync != "always":
		report("fsync", driver.SeverityWarning, "appendfsync",
			"appendfsync is "+fsync+", so a crash can lose the latest confirmed messages and letters", set("appendfsync always"))
	case settings["no-appendfsync-on-rewrite"] == "yes":
		report("fsync", driver.SeverityWarning, "no-appendfsync-on-rewrite",
			"no-appendfsync-on-rewrite is on, so a power cut during a rewrite loses confirmed messages and letters", set("no-appendfsync-on-rewrite no"))
	}

	switch policy := settings["maxmemory_policy"]; {
	case settings["maxmemory"] == "0":
	case strings.HasPrefix(policy, "allkeys"):
		report("eviction", driver.SeverityError, "maxmemory-policy",
			"maxmemory-policy is "+policy+", so a full Redis deletes whole topics and parking queues", set("maxmemory-policy noeviction"))
	case strings.HasPrefix(policy, "volatile"):
		report("eviction", driver.SeverityWarning, "maxmemory-policy",
			"maxmemory-policy is "+policy+", so a full Redis deletes leases, journals and Once's marks, and messages run again", set("maxmemory-policy noeviction"))
	}

	if replicas := settings["connected_slaves"]; replicas != "" && replicas != "0" {
		report("replication", driver.SeverityNote, "replicas", "Redis replicates after it has answered, so a failover can lose the latest confirmed messages and letters",
			"Restart a failed primary from its append-only file instead of promoting a replica.")
	}
	return findings
}
