package rabbitmq_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/triage"
)

func ExampleExamineDefinitions() {
	findings, err := rabbitmq.ExamineDefinitions(strings.NewReader(`{
		"queues": [{"name": "orders.dlq", "durable": true, "arguments": {"x-queue-type": "quorum"}}]
	}`), "shop")
	if err != nil {
		panic(err)
	}
	for _, finding := range findings {
		fmt.Println(finding.Check, finding.Subject)
		fmt.Println(finding.Fix)
	}
	// Output:
	// parking-delivery-limit orders.dlq
	// rabbitmqctl set_policy -p shop --priority=1 --apply-to queues -- tailrace-orders.dlq '^orders\.dlq$' '{"delivery-limit":2147483647}'
}

func headlines(findings []driver.Finding) (lines []string) {
	for _, f := range findings {
		lines = append(lines, f.Check+" "+f.Subject)
	}
	slices.Sort(lines)
	return lines
}

func examine(t *testing.T, broker *brokers.Broker) []driver.Finding {
	t.Helper()
	findings, err := triage.Examine(t.Context(), broker)
	rig.Must(t, err)
	return findings
}

func TestHolesAreFoundAndTheirFixesWork(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		file, err := os.ReadFile("testdata/holes.json")
		rig.Must(t, err)
		var definitions map[string]any
		rig.Must(t, json.Unmarshal(file, &definitions))
		host.API(t, http.MethodPost, "definitions/"+host.Name, definitions)
		broker := host.As(t, "^$", "^$", ".*").Tagged(t, "management").Open(t)

		// These need a queue to be declared again.
		byAdvice := []string{"argument-overrides-policy overridden", "at-most-once classic", "endless-cycle spin"}
		want := []string{
			"argument-overrides-policy overridden", "at-most-once at-most-once", "at-most-once half-asked", "dropping-cycle ring",
			"endless-cycle ring", "endless-cycle spin", "inapplicable-policy classic", "missing-dead-letter-exchange missing",
			"no-dead-letter-exchange classic", "no-dead-letter-exchange it's bare", "no-dead-letter-exchange shadowed",
			"parking-delivery-limit default.dlq", "parking-length-limit short-ttl.dlq", "parking-ttl short-ttl.dlq",
			"shadowed-policy shadowed", "unbound-dead-letter-exchange unbound",
		}
		if host.IsV3() {
			want = slices.DeleteFunc(want, func(line string) bool { return strings.HasSuffix(line, "default.dlq") })
		}
		findings := examine(t, broker)
		rig.Equal(t, "findings", headlines(findings), want)

		exported, err := rabbitmq.ExamineDefinitions(bytes.NewReader(host.API(t, http.MethodGet, "definitions/"+host.Name, nil)), host.Name)
		rig.Must(t, err)
		triage.SortFindings(exported)
		rig.Equal(t, "findings in the export", exported, findings)

		manual, err := os.ReadFile("../../docs/topology.md")
		rig.Must(t, err)
		pasted := map[string]bool{}
		for _, f := range findings {
			rig.Equal(t, f.Check+" is documented", bytes.Contains(manual, []byte("`"+f.Check+"`")), true)
			if strings.Contains(f.Fix, "rabbitmqctl") && !pasted[f.Fix] {
				host.Paste(t, f.Fix)
				pasted[f.Fix] = true
			}
		}
		var left []string
		defer func() { rig.Equal(t, "findings after the fixes", left, byAdvice) }()
		rig.Poll(t, "the imports to finish", func() bool {
			left = headlines(examine(t, broker))
			return slices.Equal(left, byAdvice)
		})

		owner := host.Dial(t)
		for queue, parking := range map[string]string{
			"it's bare": "it's bare.dlq", "missing": "gone.dlq", "unbound": "by-key.dlq", "ring": "ring.dlq", "shadowed": "dead", "classic": "dead",
		} {
			if queue == "unbound" {
				owner.Send("events", "order.placed", amqp.Publishing{MessageId: queue})
			} else {
				owner.Send("", queue, amqp.Publishing{MessageId: queue})
			}
			rig.Must(t, owner.Take(queue).Reject(false))
			rig.Equal(t, "the letter in "+parking, owner.Take(parking).MessageId, queue)
		}
	})
}

func TestCyclesDoAsTheDoctorSays(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Exchange("out", amqp.ExchangeFanout)
		owner.Queue("work", amqp.Table{"x-dead-letter-exchange": "out", "x-message-ttl": 3_600_000})
		owner.Queue("work.wait", amqp.Table{"x-dead-letter-exchange": "back", "x-message-ttl": 1})
		owner.Exchange("back", amqp.ExchangeFanout)
		owner.Queue("witness", nil)
		owner.Bind("work.wait", "", "out")
		owner.Bind("work", "", "back")
		owner.Bind("witness", "", "back")
		cycles := slices.DeleteFunc(headlines(examine(t, host.Open(t))), func(line string) bool { return !strings.Contains(line, "cycle") })
		rig.Equal(t, "cycles", cycles, []string{"dropping-cycle work", "endless-cycle work"})

		owner.Send("", "work", amqp.Publishing{MessageId: "expires", Expiration: "0"})
		rig.Equal(t, "what was sent back", owner.Take("witness").MessageId, "expires")
		owner.Send("", "work", amqp.Publishing{MessageId: "rejected"})
		for range 30 { // The one that expired would be first.
			delivery := owner.Take("work")
			rig.Equal(t, "what came back", delivery.MessageId, "rejected")
			rig.Must(t, delivery.Reject(false))
		}
	})
}

func TestOwnTopologyIsSoundUntilSomeoneMeddles(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, owner := host.Open(t), host.Dial(t)
		s := rig.Start(t, broker, orders, rig.Fail(errDown))
		rig.Publish(t, broker, "orders", "m")
		s.AwaitParked(1)
		bounded := brokers.Subscription{Topic: "orders", Group: "bounded", DeadLetterQueue: "kept", Limits: driver.Limits{MaxLength: 5, Deliveries: 3}}
		rig.Must(t, broker.Declare(t.Context(), bounded))
		_, err := triage.ApplyTopology(t.Context(), broker, triage.Operator{}, brokers.Subscription{
			Topic: "orders", Group: "planned", RetryWaits: middleware.RetryPolicy{MaxAttempts: 2, NoJitter: true}.Ranges(),
		})
		rig.Must(t, err)
		rig.Equal(t, "findings", headlines(examine(t, broker)), nil)

		_, err = owner.Consume("kept", "", false, false, false, false, nil)
		rig.Must(t, err)
		host.SetPolicy(t, "operator-policies", "short", `^orders(\.dlq|\.pause)?$`, map[string]any{"message-ttl": 3_600_000})
		findings := examine(t, broker)
		rig.Equal(t, "findings", headlines(findings), []string{"parking-consumer kept", "parking-ttl orders.dlq", "pause-expires orders.pause"})
		host.Paste(t, findings[0].Fix)
		rig.Equal(t, "findings", headlines(examine(t, broker)), []string{"parking-consumer kept"})
		if queue := host.API(t, http.MethodGet, "queues/"+host.Name+"/orders?disable_stats=true", nil); !host.IsV3() && !bytes.Contains(queue, []byte(`"short"`)) {
			t.Errorf("the operator policy has left the work queue too: %s", queue)
		}
	})
}

// A quorum queue takes its overflow from the policy, and a classic one from its argument.
func TestPrecedenceIsTheBrokers(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		host.SetPolicy(t, "policies", "refuse", "dlq", map[string]any{"overflow": "reject-publish"})
		owner, refuses := host.Dial(t), map[string]bool{}
		for _, kind := range []string{"classic", "quorum"} {
			queue := kind + ".dlq"
			owner.Queue(queue, amqp.Table{"x-queue-type": kind, "x-max-length": 1, "x-overflow": "drop-head"})
			for range 5 {
				confirm, err := owner.PublishWithDeferredConfirm("", queue, false, false, amqp.Publishing{})
				rig.Must(t, err)
				refuses[queue] = !confirm.Wait()
			}
		}
		said := map[string]bool{}
		for _, f := range examine(t, host.Open(t)) {
			if f.Check == "parking-length-limit" {
				said[f.Subject] = strings.Contains(f.Problem, "refuses")
			}
		}
		rig.Equal(t, "which queue refuses", said, refuses)
	})
}

// rabbitmqctl exports no internal exchange, and version 3 writes an operator policy's keys as pairs.
func TestRabbitmqctlsExportIsWholeAndReadsAsTheBrokerDoes(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, path := host.Open(t), filepath.Join(t.TempDir(), "all.json")
		rig.Must(t, broker.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
		_, err := triage.ApplyTopology(t.Context(), broker, triage.Operator{}, brokers.Subscription{Topic: "mail"})
		rig.Must(t, err)
		host.SetPolicy(t, "operator-policies", "cap", `^mail\.dlq$`, map[string]any{"max-length": 10})
		host.Paste(t, "rabbitmqctl export_definitions - >'"+path+"'")
		file, err := os.ReadFile(path)
		rig.Must(t, err)

		exported, err := rabbitmq.ExamineDefinitions(bytes.NewReader(file), host.Name)
		rig.Must(t, err)
		rig.Equal(t, "findings", headlines(exported), []string{"parking-length-limit mail.dlq"})
		rig.Equal(t, "findings in the export", exported, examine(t, broker))

		// An import fails at a binding whose exchange is missing.
		var backup struct {
			Exchanges []struct {
				Name  string `json:"name"`
				Vhost string `json:"vhost"`
			} `json:"exchanges"`
		}
		rig.Must(t, json.Unmarshal(file, &backup))
		var saved []string
		for _, exchange := range backup.Exchanges {
			if exchange.Vhost == host.Name {
				saved = append(saved, exchange.Name)
			}
		}
		rig.Equal(t, "exchanges in the export", slices.Sorted(slices.Values(saved)), host.Names(t, "exchanges"))
	})
}

func TestAStartUpWarningsFixWorksAndShadowsNothing(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("-orders", amqp.Table{"x-message-ttl": 3_600_000})
		sub, err := brokers.Subscription{Topic: "-orders"}.Resolve(broker.Driver())
		rig.Must(t, err)
		warnings, err := broker.Driver().Declare(t.Context(), sub)
		rig.Must(t, err)
		_, command, _ := strings.Cut(strings.Join(warnings, "\n"), "it is ")
		host.Paste(t, command)
		rig.Equal(t, "findings", headlines(examine(t, broker)), []string{"at-most-once -orders"})

		host.SetPolicy(t, "policies", "house-rule", "^-orders$", map[string]any{"max-length": 9})
		if queue := host.API(t, http.MethodGet, "queues/"+host.Name+"?disable_stats=true", nil); !bytes.Contains(queue, []byte(`"policy":"house-rule"`)) {
			t.Errorf("the other policy is not in force: %s", queue)
		}
	})
}

func TestTopologyLeavesAloneAPolicyThatHasItsName(t *testing.T) {
	plan, err := rabbitmq.PlanDefinitions(strings.NewReader(`{"policies": [{"name": "tailrace-orders", "pattern": "^old$", "definition": {"max-length": 9}}]}`),
		"", brokers.Subscription{Topic: "orders"})
	rig.Must(t, err)
	policies := slices.DeleteFunc(plan.Changes, func(change string) bool { return !strings.HasPrefix(change, "policy ") })
	rig.Equal(t, "policies", policies, []string{"policy tailrace-orders-2"})
}
