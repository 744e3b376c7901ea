package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/everybroker"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestMain(m *testing.M) {
	if os.Getenv("ORDERS_AS_COMMAND") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// TestEveryBrokerTellsTheSameStory runs one binary on each, and compares what it parks with what it does on SQLite.
func TestEveryBrokerTellsTheSameStory(t *testing.T) {
	want := testStory(t, everybroker.SQLite(t))
	everybroker.Run(t, func(t *testing.T, url string) { rig.Equal(t, "letters", testStory(t, url), want) })
}

// normalized drops what depends on the moment, or names the broker.
func normalized(letter deadletter.Letter) deadletter.Letter {
	letter.ID, letter.FirstFailedAt, letter.LastFailedAt = "", time.Time{}, time.Time{}
	origin := &letter.Origin
	origin.Broker, origin.Exchange, origin.Partition, origin.Offset = "", "", nil, nil
	for i := range letter.History {
		letter.History[i].At, letter.History[i].RetryAt = time.Time{}, time.Time{}
	}
	properties := &letter.Message.Properties
	properties.Timestamp, properties.Exchange, properties.DeliveryMode = time.Time{}, "", 0
	return letter
}

func testStory(t *testing.T, url string) map[string]deadletter.Letter {
	t.Helper()
	prints := func(args []string, lines ...string) {
		t.Helper()
		self, err := os.Executable()
		rig.Must(t, err)
		command := exec.CommandContext(t.Context(), self, args...)
		command.Env = append(os.Environ(), "ORDERS_AS_COMMAND=1", "TAILRACE_BROKER="+url)
		output, err := command.CombinedOutput()
		if err != nil || slices.ContainsFunc(lines, func(line string) bool { return !strings.Contains(string(output), line) }) {
			t.Fatalf("want %q, got %v:\n%s", lines, err, output)
		}
	}
	prints(nil, "order-1  handled   on attempt 1", "order-2  handled   on attempt 3", "order-3  retrying", "tailrace list orders.dlq")

	broker, letters := rig.Open(t, url), map[string]deadletter.Letter{}
	var fates []string
	for _, letter := range rig.Letters(t, broker, "orders.dlq") {
		letters[letter.MessageID] = normalized(letter)
		fates = append(fates, fmt.Sprintf("%s %s after %d, by %s", letter.MessageID, letter.Reason, letter.Attempts, letter.Error.Rule))
	}
	slices.Sort(fates)
	rig.Equal(t, "letters", fates, []string{
		"order-3 exhausted after 4, by default", "order-4 permanent after 1, by unknown customer", "order-5 permanent after 1, by bad payload",
	})

	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	prints([]string{"-recovered"}, "order-3  handled   on attempt 1")
	return letters
}
