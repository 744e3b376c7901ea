package vhost

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/tailrace-go/tailrace/brokers/driver"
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

// throughTopics binds a queue by one pattern, and its parking queue by another.
func throughTopics(in, out string) string {
	return queues(queue("q", `"x-dead-letter-exchange":"dlx"`), queue("dlq", "")) + `,"exchanges":[{"name":"dlx","type":"topic"}],` +
		fmt.Sprintf(`"bindings":[{"source":"amq.topic","destination":"q","routing_key":%q},{"source":"dlx","destination":"dlq","routing_key":%q}]`, in, out)
}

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
		"a wider pattern than the dead-letter exchange has": {throughTopics("order.#", "order.*"), []string{"warning unbound-dead-letter-exchange /q"}},
		"another pattern than it has":                       {throughTopics("order.*", "payment.#"), []string{"warning unbound-dead-letter-exchange /q"}},
		"a pattern that it covers":                          {throughTopics("order.*.eu", "order.#"), nil},
		"an internal exchange, which rabbitmqctl leaves out": {queues(queue("q", `"x-dead-letter-exchange":"inner"`), queue("dlq", "")) +
			`,"bindings":[{"source":"inner","destination":"dlq"}]`, nil},
		"an alternate for a built-in exchange": {queues(queue("q", `"x-dead-letter-exchange":"amq.direct"`), queue("dlq", "")) +
			`,"bindings":[{"source":"amq.fanout","destination":"dlq"}],` +
			`"policies":[{"name":"p","pattern":"direct","definition":{"alternate-exchange":"amq.fanout"}}]`, nil},
		"durable by default":           {`"queues":[{"name":"dlq"}]`, nil},
		"not durable":                  {`"queues":[{"name":"dlq","durable":false}]`, []string{"error vanishing-queue /dlq"}},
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

func TestFixes(t *testing.T) {
	const quorum = `"x-queue-type":"quorum"`
	operator := func(keys string) string {
		return `,"parameters":[{"component":"operator_policy","name":"cap","value":{"pattern":"","definition":` + keys + `}}]`
	}
	var many []string
	for _, name := range rig.IDs("q", 300) {
		many = append(many, queue(name+".dlq", ""))
	}
	for name, c := range map[string]struct{ file, vhost, check, has, lacks string }{
		"a name that the broker chose": {queues(queue("amq.gen-1", "")), "", "no-dead-letter-exchange", `"name":"gen-1.dlq"`, "amq.gen-1.dl"},
		"the longest name":             {queues(queue(strings.Repeat("q", 255), "")), "", "no-dead-letter-exchange", ".dlq", strings.Repeat("q", 248) + ".dl"},
		"a parking queue that lacks only its binding": {queues(queue("q", `"x-dead-letter-exchange":"amq.direct","x-dead-letter-routing-key":"q.dlq"`), queue("q.dlq", "")),
			"", "unbound-dead-letter-exchange", `"destination":"q.dlq"`, `"queues"`},
		"an exchange of that name that serves another queue": {queues(queue("q", ""), queue("other", "")) +
			`,"exchanges":[{"name":"q.dlx","type":"fanout"}],"bindings":[{"source":"q.dlx","destination":"other"}]`, "", "no-dead-letter-exchange", "q.parking", "q.dlx"},
		"a plugin's exchange": {queues(queue("q", "")) + `,"exchanges":[{"name":"hash","type":"x-consistent-hash"}],` +
			`"policies":[{"name":"p","pattern":"^q","definition":{"dead-letter-exchange":"hash"}}]`, "", "unbound-dead-letter-exchange", `"source":"q.dlx"`, "hash"},
		"a policy of that name that serves other queues": {queues(queue("dlq", quorum)) +
			`,"policies":[{"name":"tailrace-dlq","pattern":"dl","definition":{"queue-leader-locator":"balanced"}}]`, "", "parking-delivery-limit", " tailrace-dlq-2 ", " tailrace-dlq "},
		"a policy that serves an exchange too": {queues(queue("dlq", quorum)) +
			`,"policies":[{"name":"p","pattern":"^dlq$","apply-to":"all","definition":{"alternate-exchange":"x"}}]`, "", "parking-delivery-limit", "--apply-to all -- p ", "queues"},
		"keys that rule each other out": {queues(queue("q", "")) + `,"policies":[{"name":"a","pattern":"","priority":1,"definition":{"ha-mode":"all"}},` +
			`{"name":"b","pattern":"","definition":{"ha-mode":"exactly","ha-params":2,"max-length":1}}]`, "", "shadowed-policy", "max-length", "ha-params"},
		"a delivery limit by argument": {queues(queue("dlq", quorum+`,"x-delivery-limit":5`)), "", "parking-delivery-limit", "with x-delivery-limit 2147483647", "without"},
		"an operator policy's overflow": {queues(queue("q", quorum+","+to("dlq")), queue("dlq", "")) + operator(`{"overflow":"drop-head"}`),
			"", "at-most-once", `operator policy "cap"`, "rabbitmqctl"},
		"an operator policy on hundreds": {queues(many...) + operator(`[["max-length",9]]`), "", "parking-length-limit", "300 in all", "q-000001"},
		"a virtual host like an option":  {queues(queue("dlq", quorum)), "-n", "parking-delivery-limit", "--vhost=-n ", "-p "},
		"a control in a virtual host":    {queues(queue("dlq", quorum)), "a\tb", "parking-delivery-limit", `"vhost":"a\tb"`, "set_policy"},
	} {
		hosts, err := Read(strings.NewReader("{"+c.file+"}"), c.vhost)
		rig.Must(t, err)
		findings := hosts[0].Examine()
		at := slices.IndexFunc(findings, func(f driver.Finding) bool { return f.Check == c.check })
		if at < 0 || !strings.Contains(findings[at].Fix, c.has) || strings.Contains(findings[at].Fix, c.lacks) {
			t.Errorf("%s: want a fix for %s with %q and without %q, got %.600q", name, c.check, c.has, c.lacks, findings[:min(3, len(findings))])
		}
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
