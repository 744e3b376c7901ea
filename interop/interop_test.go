package interop

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
)

var (
	java    = flag.Bool("java", false, "run the Java programs, which must be built, on the brokers in $TAILRACE_TEST_BROKERS")
	capture = flag.Bool("capture", false, "write the frameworks' letters to deadletter/testdata")
)

// consumer is one framework's consumer. It processes order-1, and parks order-2.
type consumer struct {
	name     string
	program  *program
	broker   string
	parkedIn string

	dialect  deadletter.Dialect
	reason   deadletter.Reason
	attempts deadletter.Count
	// origin is the column of that name in a list.
	origin string
	fanOut bool
}

func TestFrameworks(t *testing.T) {
	if !*java {
		t.Skip("`make interop` builds the Java programs, starts their brokers and runs this")
	}
	const p = "orders" // the start of every topic's and queue's name
	dir := rig.Brokers(t, "Kafka and RabbitMQ")
	kafka, rabbit := rig.ReadLine(t, filepath.Join(dir, "kafka", "url")), rig.ReadLine(t, filepath.Join(dir, "rabbitmq", "url"))
	servers := strings.TrimPrefix(kafka, "kafka://")
	spring := startJava(t, "spring", "SpringConsumers", "--prefix="+p, "--spring.kafka.bootstrap-servers="+servers,
		"--spring.rabbitmq.addresses="+strings.TrimSuffix(rabbit, "/"))
	apache := startJava(t, "apache", "ApacheConsumers", p, servers)

	binary := filepath.Join(t.TempDir(), "tailrace")
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-o", binary, "../cmd/tailrace").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	const rejected, exhausted = deadletter.Rejected, deadletter.Exhausted
	for _, c := range []consumer{
		{"spring-amqp", spring, rabbit, p + "-errors", deadletter.DialectSpringAMQP, rejected, 0, p + "-amqp", true},
		{"spring-cloud-stream-rabbit", spring, rabbit, p + "-stream.billing.dlq", deadletter.DialectSpringCloudStream, rejected, 1, p + "-stream.billing", false},
		{"spring-kafka", spring, kafka, p + "-plain-dlt", deadletter.DialectSpringKafka, rejected, 0, p + "-plain[0]@1", true},
		{"spring-kafka-retryable", spring, kafka, p + "-retryable-dlt", deadletter.DialectSpringKafka, exhausted, 3, p + "-retryable[0]@1", true},
		{"spring-cloud-stream-kafka", spring, kafka, "error." + p + "-stream.billing", deadletter.DialectSpringCloudStream, rejected, 0, p + "-stream[0]@1", true},
		{"kafka-connect", apache, kafka, p + "-connect-failures", deadletter.DialectKafkaConnect, rejected, 0, p + "-connect[0]@1", true},
		{"kafka-streams", apache, kafka, p + "-streams-failures", deadletter.DialectKafkaStreams, rejected, 0, p + "-streams[0]@1", true},
	} {
		t.Run(c.name, func(t *testing.T) { c.check(t, command{t, binary, c.broker}) })
	}
}

func (c *consumer) check(t *testing.T, tailrace command) {
	c.program.await(t, "processed "+c.name+" order-1")
	c.checkLetter(t, tailrace.awaitLetter(c.parkedIn, 0))
	tailrace.expect(true, "  "+c.origin+"  ", "list", c.parkedIn)
	if *capture {
		c.capture(t)
	}

	replay := []string{"replay", c.parkedIn, "--reason", string(c.reason), "--yes"}
	if c.fanOut {
		tailrace.expect(false, "reaches every group; pass --fan-out", replay...)
		replay = append(replay, "--fan-out")
	}
	// These parking queues are not named after their origins.
	if strings.HasSuffix(c.parkedIn, "-errors") || strings.HasSuffix(c.parkedIn, "-failures") {
		tailrace.expect(false, "name it with --origin", replay...)
		origin, _, _ := strings.Cut(c.origin, "[")
		replay = append(replay, "--origin", origin)
	}
	// The same number of attempts shows that the framework took the copy for a new message.
	tailrace.expect(true, "replayed 1 letter", replay...)
	c.checkLetter(t, tailrace.awaitLetter(c.parkedIn, 1))

	c.program.repair(t, c.name)
	tailrace.expect(true, "replayed 1 letter", replay...)
	c.program.await(t, "processed "+c.name+" order-2")
	tailrace.expect(true, "0 letters", "list", c.parkedIn)
}

func (c *consumer) checkLetter(t *testing.T, letter deadletter.Letter) {
	t.Helper()
	rig.Equal(t, "letter",
		[]any{letter.Dialect, letter.Reason, letter.Attempts, letter.Error.Type, letter.Error.Message, string(letter.Message.Payload)},
		[]any{c.dialect, c.reason, c.attempts, "java.lang.IllegalStateException", "the bank is down", "order-2"})
}

func (c *consumer) capture(t *testing.T) {
	t.Helper()
	broker, err := brokers.Open(t.Context(), c.broker)
	rig.Must(t, err)
	defer broker.Close()
	rig.Must(t, broker.Driver().Scan(t.Context(), c.parkedIn, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		encoded, err := json.MarshalIndent(page[0], "", "  ")
		if err != nil {
			return nil, err
		}
		return nil, os.WriteFile(filepath.Join("..", "deadletter", "testdata", "captured", c.name+".json"), append(encoded, '\n'), 0o600)
	}))
}

// command runs tailrace on one broker.
type command struct {
	t      *testing.T
	binary string
	broker string
}

func (c command) with(args ...string) *exec.Cmd {
	return exec.CommandContext(c.t.Context(), c.binary, append(args, "--broker", c.broker)...)
}

func (c command) expect(success bool, text string, args ...string) {
	c.t.Helper()
	output, err := c.with(args...).CombinedOutput()
	if (err == nil) != success || !strings.Contains(string(output), text) {
		c.t.Fatalf("tailrace %s: want %q and success %v, got %v:\n%s", args, text, success, err, output)
	}
}

// awaitLetter waits until a queue exists and lists one letter, which was replayed so often.
func (c command) awaitLetter(queue string, replays int) (letter deadletter.Letter) {
	c.t.Helper()
	rig.Poll(c.t, fmt.Sprintf("a letter with %d replays in %s", replays, queue), func() bool {
		output, err := c.with("list", queue, "--json").Output()
		letter = deadletter.Letter{}
		return err == nil && json.Unmarshal(output, &letter) == nil && letter.Replays == replays
	})
	return letter
}
