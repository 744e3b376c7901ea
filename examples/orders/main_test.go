package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/kafkatest"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestMain(m *testing.M) {
	if os.Getenv("ORDERS_AS_COMMAND") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestOnSQLite(t *testing.T) { testStory(t, "sqlite:"+filepath.Join(t.TempDir(), "tailrace.db")) }

func TestOnRabbitMQ(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) { testStory(t, host.URL) })
}

func TestOnKafka(t *testing.T) {
	rig.Brokers(t, "Kafka")
	t.Parallel()
	// Its topics have fixed names, so it gets a Kafka of its own.
	testStory(t, kafkatest.In(t, rig.StartNodes(t, "kafka").Dir).URL)
}

func testStory(t *testing.T, url string) {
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

	broker, err := brokers.Open(t.Context(), url)
	rig.Must(t, err)
	defer broker.Close()
	var fates []string
	for _, letter := range rig.Letters(t, broker, "orders.dlq") {
		fates = append(fates, fmt.Sprintf("%s %s after %d, by %s", letter.MessageID, letter.Reason, letter.Attempts, letter.Error.Rule))
	}
	slices.Sort(fates)
	rig.Equal(t, "letters", fates, []string{
		"order-3 exhausted after 4, by default", "order-4 permanent after 1, by unknown customer", "order-5 permanent after 1, by bad payload",
	})

	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	prints([]string{"-recovered"}, "order-3  handled   on attempt 1")
}
