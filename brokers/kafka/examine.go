package kafka

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const (
	keepingSettings = "retention.ms=-1,retention.bytes=-1,cleanup.policy=delete"
	controlSettings = "cleanup.policy=compact"
)

// alterCommand returns the command that changes a topic's settings.
func (k *kafka) alterCommand(name, settings string) string {
	return fmt.Sprintf("kafka-configs.sh --bootstrap-server %s --alter --topic %s --add-config %s",
		safetext.ShellWord(k.config.Seeds[0]), safetext.ShellWord(name), settings)
}

// duty is what a topic on a failure path is there for.
type duty struct {
	// holds names its records, in the plural.
	holds     string
	isControl bool
	// sources are the topics whose records it gets copies of.
	sources []string
}

func (c *catalog) duties() map[string]duty {
	duties := map[string]duty{}
	for name := range c.parking {
		duties[name], duties[removalsTopic(name)] = duty{holds: "letters"}, duty{holds: "the records of which letters were replayed"}
	}
	for _, sub := range c.subscriptions {
		copies := func(name, holds string) {
			duties[name] = duty{holds: holds, sources: append(duties[name].sources, escape(sub.Topic))}
		}
		copies(parkingTopic(sub), "letters")
		copies(replayTopic(sub.Queue), "replays")
		for _, name := range retryTopics(sub) {
			copies(name, "retries")
		}
		duties[controlTopic(sub.Queue)] = duty{holds: "the subscription's names and its pause switch", isControl: true}
	}
	maps.DeleteFunc(duties, func(name string, _ duty) bool { return !c.has(name) })
	return duties
}

func (k *kafka) Examine(ctx context.Context) (findings []driver.Finding, _ error) {
	c, err := k.catalog(ctx)
	if err != nil {
		return nil, err
	}
	duties := c.duties()
	wanted := slices.Collect(maps.Keys(duties))
	for _, sub := range c.subscriptions {
		wanted = append(wanted, escape(sub.Topic))
	}
	slices.Sort(wanted)
	described, err := k.admin.DescribeTopicConfigs(ctx,
		slices.DeleteFunc(slices.Compact(wanted), func(name string) bool { return !c.has(name) || c.forbids(name, kadm.OpDescribeConfigs) })...)
	if err != nil {
		return nil, k.orClosed(err)
	}
	topics := map[string]topic{}
	for _, config := range described {
		if isMissing(config.Err) {
			delete(duties, config.Name)
		}
		t := topic{maxBytes: defaultRecordBytes}
		t.configure(config)
		topics[config.Name] = t
	}

	if c.brokers == 1 && len(duties) > 0 { // Saying so of each topic would bury the rest.
		findings = append(findings, driver.Finding{
			Check: "replication", Severity: driver.SeverityWarning, Subject: k.String(),
			Problem: "The cluster has one broker, so every retry and letter is lost with its disk.",
			Fix:     "Run three brokers, with default.replication.factor=3 and min.insync.replicas=2.",
		})
	}
	for _, name := range slices.Sorted(maps.Keys(duties)) {
		e := examination{kafka: k, name: name, duty: duties[name], topic: topics[name]}
		if e.settings == nil {
			e.report("unreadable-settings", driver.SeverityWarning, "This user may not read the topic's settings, so they were not checked.",
				"Allow this user DescribeConfigs on the topic.")
		} else {
			e.checkRetention()
			e.checkSize(topics)
		}
		if c.brokers > 1 {
			e.checkReplicas(c.topics[name].Partitions)
		}
		findings = append(findings, e.findings...)
	}
	return findings, nil
}

// examination is that of one topic.
type examination struct {
	duty
	topic
	kafka    *kafka
	name     string
	findings []driver.Finding
}

func (e *examination) report(check string, severity driver.Severity, problem, fix string) {
	e.findings = append(e.findings, driver.Finding{Check: check, Severity: severity, Subject: e.name, Problem: problem, Fix: fix})
}

func (e *examination) alter(settings string) string { return e.kafka.alterCommand(e.name, settings) }

func (e *examination) checkRetention() {
	fix := "retention.ms=-1,retention.bytes=-1"
	if e.isControl {
		fix = controlSettings
	}
	if e.expires() {
		e.report("retention", driver.SeverityError, fmt.Sprintf("Kafka deletes %s by their age or size (retention.ms=%s, retention.bytes=%s).",
			e.holds, e.settings["retention.ms"], e.settings["retention.bytes"]), e.alter(fix))
	}
	if e.settings["cleanup.policy"] != "delete" && !e.isControl {
		e.report("compaction", driver.SeverityError,
			fmt.Sprintf("The topic is compacted, so of %s it keeps only the last with each key, and refuses those without one.", e.holds), e.alter(keepingSettings))
	}
}

func (e *examination) checkSize(topics map[string]topic) {
	sources := slices.DeleteFunc(e.sources, func(name string) bool { return topics[name].settings == nil })
	if len(sources) == 0 {
		return
	}
	widest := slices.MaxFunc(sources, func(a, b string) int { return cmp.Compare(topics[a].maxBytes, topics[b].maxBytes) })
	if needed := topics[widest].maxBytes; e.maxBytes < needed {
		const headerRoom = 1 << 20
		e.report("size-limit", driver.SeverityError,
			fmt.Sprintf("The topic takes records of %d bytes, but %q takes %d. A larger message that fails cannot be copied here.", e.maxBytes, widest, needed),
			e.alter(fmt.Sprint("max.message.bytes=", needed+headerRoom)))
	}
}

func (e *examination) checkReplicas(partitions kadm.PartitionDetails) {
	replicas := 0
	for _, p := range partitions {
		replicas = min(cmp.Or(replicas, len(p.Replicas)), len(p.Replicas))
	}
	if replicas == 1 {
		e.report("replication", driver.SeverityWarning, fmt.Sprintf("A partition has one replica, so %s are lost with one broker's disk.", e.holds),
			"Give each partition three replicas with kafka-reassign-partitions.sh, and then run: "+e.alter("min.insync.replicas=2"))
		return
	}
	if inSync, err := strconv.Atoi(e.settings["min.insync.replicas"]); err == nil && inSync < 2 {
		e.report("min-insync-replicas", driver.SeverityWarning,
			fmt.Sprintf("While its followers are behind, the leader confirms %s that only it has.", e.holds), e.alter("min.insync.replicas=2"))
	}
	if e.settings["unclean.leader.election.enable"] == "true" {
		e.report("unclean-election", driver.SeverityWarning,
			fmt.Sprintf("A replica that is behind can become the leader, and drop %s that were confirmed.", e.holds), e.alter("unclean.leader.election.enable=false"))
	}
}
