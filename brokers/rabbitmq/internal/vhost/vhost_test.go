package vhost

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestTopicPatterns(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"#", ""}: true, {"*", ""}: false, {"", ""}: true, {"", "a"}: false, {"a.#", "a"}: true, {"a.*", "a"}: false,
		{"*.b", "a.b"}: true, {"#.c", "a.b.c"}: true, {"a.#.b.#", "a.x.b.b"}: true, {"a.b", "a.b.c"}: false, {"a*", "ab"}: false,
	} {
		rig.Equal(t, fmt.Sprintf("%q", pair), matchesTopic(pair[0], pair[1]), want)
	}
}

func check(t *testing.T, file string) (lines []string) {
	t.Helper()
	hosts, err := Read(strings.NewReader(file), "")
	rig.Must(t, err)
	for _, host := range hosts {
		for _, f := range host.Examine() {
			if f.Check != "at-most-once" {
				lines = append(lines, fmt.Sprint(f.Severity, " ", f.Check, " ", host.Name, f.Subject))
			}
			if f.Fix == "" || strings.ContainsAny(f.Fix, "\x1b\n\u009b\u202e") {
				t.Errorf("%s has the fix %q", f.Check, f.Fix)
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func queue(name, arguments string) string {
	return fmt.Sprintf(`{"name":"%s","durable":true,"arguments":{%s}}`, name, arguments)
}

func to(queue string) string {
	return `"x-dead-letter-exchange":"","x-dead-letter-routing-key":"` + queue + `"`
}

func queues(each ...string) string { return `"queues":[` + strings.Join(each, ",") + `]` }

func TestFindings(t *testing.T) {
	const quorum, ttl = `"x-queue-type":"quorum"`, `"x-message-ttl":5`
	for name, c := range map[string]struct {
		file string
		want []string
	}{
		"back to itself by its own key": {queues(queue("q", `"x-dead-letter-exchange":""`)), []string{"warning endless-cycle /q"}},
		"two TTLs":                      {queues(queue("a", to("b")+","+ttl), queue("b", to("a")+","+ttl)), []string{"error dropping-cycle /a"}},
		"a ring and the default limit": {queues(queue("q", to("q.retry")+","+quorum), queue("q.retry", to("q"))),
			[]string{"error dropping-cycle /q", "warning endless-cycle /q"}},
		"that ring on RabbitMQ 3": {`"rabbit_version":"3.10.8",` + queues(queue("q", to("q.retry")+","+quorum), queue("q.retry", to("q"))),
			[]string{"warning endless-cycle /q"}},
		"a delay that is no ring": {queues(queue("q", to("dead")), queue("q.retry", to("q")+","+ttl), queue("dead", "")), nil},
		"minus one on RabbitMQ 4": {queues(queue("dlq", quorum+`,"x-delivery-limit":-1`)), nil},
		"minus one on RabbitMQ 3": {`"rabbit_version":"3.10.8",` + queues(queue("dlq", quorum+`,"x-delivery-limit":-1`)),
			[]string{"error parking-delivery-limit /dlq"}},
		"a policy for every queue": {queues(queue("q", ""), queue("dead", "")) +
			`,"policies":[{"name":"all","pattern":".*","definition":{"dead-letter-exchange":"","dead-letter-routing-key":"dead"}}]`, nil},
		"a tie": {queues(queue("q", to("dlq")), queue("dlq", "")) + `,"policies":[{"name":"a","pattern":"^q","definition":{"max-length":1}},` +
			`{"name":"b","pattern":"^q","definition":{"max-length":2}}]`, []string{"warning shadowed-policy /q"}},
		"a policy for exchanges": {`"policies":[{"name":"p","pattern":"","apply-to":"exchanges","definition":{"dead-letter-exchange":"x"}}]`,
			[]string{"warning inapplicable-policy /p"}},
		"any key into a direct exchange": {queues(queue("q", `"x-dead-letter-exchange":"amq.direct"`), queue("dlq", "")) +
			`,"bindings":[{"source":"amq.fanout","destination":"q"},{"source":"amq.direct","destination":"dlq","routing_key":"dead"}]`,
			[]string{"warning unbound-dead-letter-exchange /q"}},
		"a parking queue that expires": {queues(queue("dlq", `"x-expires":1000`)), []string{"error vanishing-queue /dlq"}},
		"a reply queue":                {`"queues":[{"name":"replies","auto_delete":true,"arguments":[]}]`, nil},
		"controls in a name":           {queues(queue(`\u001b[2J\n\u009b\u202e.dlq`, quorum)), []string{"error parking-delivery-limit /\x1b[2J\n\u009b\u202e.dlq"}},
		"a whole broker": {`"vhosts":[{"name":"a:","metadata":{"default_queue_type":"quorum"}},{"name":"b:"}],` +
			`"queues":[{"name":"dlq","vhost":"a:","durable":true},{"name":"dlq","vhost":"b:","durable":true}],` +
			`"parameters":[{"component":"operator_policy","vhost":"b:","name":"cap","value":{"pattern":"","definition":{"max-length":9}}}]`,
			[]string{"error parking-delivery-limit a:dlq", "error parking-length-limit b:dlq"}},
	} {
		rig.Equal(t, name, check(t, "{"+c.file+"}"), c.want)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	plain := "{\n" + queues(queue("café.dlq", `"x-message-ttl":5`)) + "\n}\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	rig.Must(t, err)
	for _, file := range []string{plain, "\ufeff" + plain, "\n\n" + strings.ReplaceAll(plain, "\n", "\r\n"), wide} {
		rig.Equal(t, "findings", check(t, file), []string{"error parking-ttl /café.dlq"})
	}
	for file, cause := range map[string]string{
		"\r\n":                                 "empty",
		strings.Replace(plain, "é", "\xe9", 1): "line 2 is not UTF-8",
		plain + plain:                          "line 4 is not valid JSON",
		plain[:20]:                             "line 2 is not valid JSON",
		`{"name":"package.json"}`:              "not a definitions file",
		`{"queues":[{"arguments":{"x-expires":"5"}}]}`: "must be a number",
		`[]`:                                    "not a definitions file",
		"{\n" + `"queues":[{"durable":"yes"}]}`: "line 2: queues",
		`{"queues":[{"arguments":7}]}`:          "must be objects",
		`{"policies":[{"name":"p","pattern":"("}]}`: `pattern of policy "p"`,
		`{"policies":[{"name":"p","pattern":"^(a|aa)+\\1$"}],` + queues(queue(strings.Repeat("a", 200)+"!", "")) + "}": "takes too long",
	} {
		_, err := Read(strings.NewReader(file), "")
		rig.ErrorHas(t, err, cause)
	}
	_, err = Read(strings.NewReader(`{"vhosts":[{"name":"shop"}]}`), "shpo")
	rig.ErrorHas(t, err, `only "shop"`)
	_, err = Read(io.LimitReader(spaces{}, 2*maxFileBytes), "")
	rig.ErrorHas(t, err, "larger than")
}

type spaces struct{}

var blank = strings.Repeat(" ", 4096)

func (spaces) Read(p []byte) (int, error) { return copy(p, blank), nil }
