package main

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

// The queues here are a plain application's: RabbitMQ dead-letters what overflows a limit that only a policy sets.
func TestReplayToAPlainBoundedQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		host.API(t, http.MethodPut, "policies/"+host.Name+"/bounded", map[string]any{
			"pattern": "^jobs$", "definition": map[string]any{"max-length": 5, "dead-letter-exchange": "", "dead-letter-routing-key": "jobs.dlq"},
		})
		client, ids := host.Dial(t), rig.IDs("m", 35)
		client.Queue("jobs.dlq", nil)
		client.Queue("jobs", nil)
		broker := host.Open(t)
		for _, id := range ids {
			rig.Must(t, broker.Send(t.Context(), "jobs", deadletter.Envelope{Payload: []byte(id)}))
		}
		client.AwaitDepth("jobs.dlq", 30)
		var taken []string
		take := func(n int) {
			for range n {
				taken = append(taken, string(client.Take("jobs").Body))
			}
		}
		take(5)

		// With nobody consuming it fills no more than the room, whether or not it can see the limit.
		for url, room := range map[string]int{host.URL: 4, host.With("management=off").URL: 1} {
			output, err := command(t, url, "replay", "jobs.dlq", "--yes", "--patience", "500ms").CombinedOutput()
			if err == nil || !strings.Contains(string(output), "is not falling") {
				t.Errorf("got %v:\n%s", err, output)
			}
			rig.Equal(t, "backlog", client.Depth("jobs"), room)
			take(room)
		}

		var output strings.Builder
		replay := command(t, host.URL, "replay", "jobs.dlq", "--yes", "--canary", "--settle", "200ms")
		replay.Stdout, replay.Stderr = &output, t.Output()
		rig.Must(t, replay.Start())
		take(25)
		rig.Must(t, replay.Wait())
		if text := output.String(); !strings.Contains(text, "sent 25 of 25; not seen again") || strings.Contains(text, "passed") {
			t.Errorf("replay printed:\n%s", text)
		}
		rig.Equal(t, "taken", slices.Sorted(slices.Values(taken)), ids)
		rig.Equal(t, "queues", host.Names(t, "queues"), []string{"jobs", "jobs.audit-trail", "jobs.dlq"})
	})
}

// AMQP does not count the letters that a scan holds.
func TestAQueueThatIsBeingReadDoesNotPassForEmpty(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.Open(t)
		parkMany(t, broker, "orders", rig.IDs("m", 3), exhaustedIn("orders"))
		for _, err := range triage.Scan(t.Context(), broker, "orders.dlq", triage.Filter{Limit: 1}) {
			rig.Must(t, err)
			if output, err := command(t, host.URL, "check", "--max-depth", "2").CombinedOutput(); err == nil || !strings.Contains(string(output), "cannot be counted") {
				t.Errorf("check gave %v:\n%s", err, output)
			}
			rig.Equal(t, "queues says so", strings.Contains(succeed(t, host.URL, "queues"), "0+ (being read)"), true)
		}
		succeed(t, host.URL, "check", "--max-depth", "3")
	})
}
