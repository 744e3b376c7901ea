package vhost

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFileBytes is room for about 200,000 queues with their bindings.
const maxFileBytes = 128 << 20

// file is an export of a whole broker, or of one virtual host.
type file struct {
	Definitions
	hostInfo
	Queues     []listedQueue `json:"queues"`
	OldVersion string        `json:"rabbit_version"`
	Version    string        `json:"rabbitmq_version"`
	Original   string        `json:"original_vhost_name"`
	Vhosts     []hostInfo    `json:"vhosts"`
	Parameters []struct {
		Component string          `json:"component"`
		Name      string          `json:"name"`
		Vhost     string          `json:"vhost"`
		Value     json.RawMessage `json:"value"`
	} `json:"parameters"`
}

// listedQueue is durable unless it says otherwise, as an import takes it.
type listedQueue struct {
	Queue
	Durable *bool `json:"durable"`
}

type hostInfo struct {
	Name      string `json:"name"`
	QueueType string `json:"default_queue_type"`
	Metadata  Table  `json:"metadata"`
}

func (i hostInfo) defaultQueueType() string {
	kind, _ := i.Metadata["default_queue_type"].(string)
	return cmp.Or(kind, i.QueueType)
}

var errNotATable = errors.New("arguments, metadata and a policy's definition must be objects")

// UnmarshalJSON also takes a list of pairs, which is how rabbitmqctl 3 writes an empty table, and an operator policy's keys.
func (t *Table) UnmarshalJSON(data []byte) error {
	var pairs [][2]any
	if json.Unmarshal(data, (*map[string]any)(t)) != nil {
		if json.Unmarshal(data, &pairs) != nil {
			return errNotATable
		}
		*t = Table{}
	}
	for _, pair := range pairs {
		key, isText := pair[0].(string)
		if !isText {
			return errNotATable
		}
		(*t)[key] = pair[1]
	}
	// RabbitMQ would refuse these, and here they would hide a limit.
	for _, key := range []string{DeliveryLimit, Expires, MaxLength, MaxLengthBytes, MessageTTL} {
		for _, name := range []string{key, "x-" + key} {
			if _, isNumber := number((*t)[name]); !isNumber && (*t)[name] != nil {
				return fmt.Errorf("%s is %s; it must be a number", name, Encode((*t)[name]))
			}
		}
	}
	return nil
}

// embedded takes the names of Go's types out of the path to a field.
var embedded = strings.NewReplacer("Definitions.", "", "Queue.", "")

func decode(r io.Reader) (f file, err error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(encoding.UTF8Validator)), maxFileBytes+1))
	line := func(offset int64) int { return 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n")) }
	switch {
	case errors.Is(err, encoding.ErrInvalidUTF8):
		return f, fmt.Errorf("line %d is not UTF-8; save the file as UTF-8", line(maxFileBytes))
	case err != nil:
		return f, err
	case len(text) > maxFileBytes:
		return f, fmt.Errorf("it is larger than %d MiB; export one virtual host at a time", maxFileBytes>>20)
	case len(bytes.TrimSpace(text)) == 0:
		return f, errors.New("it is empty")
	}
	const hint = "it is not a definitions file, as rabbitmqctl export_definitions writes"
	err = json.Unmarshal(text, &f)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return f, fmt.Errorf("line %d is not valid JSON: %w", line(syntax.Offset-1), err)
	}
	switch mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); {
	case ok && mismatch.Field != "":
		return f, fmt.Errorf("line %d: %s cannot be a %s", line(mismatch.Offset), embedded.Replace(mismatch.Field), mismatch.Value)
	case ok, err == nil && f.Queues == nil && f.Exchanges == nil && f.Policies == nil && f.Bindings == nil && f.Vhosts == nil:
		return f, errors.New(hint)
	default:
		return f, err
	}
}

// part is one virtual host's share of a file.
type part struct {
	Definitions
	operatorPolicies []Policy
	queueType        string
}

// split returns at least one part. name is for what the file gives no virtual host.
func (f *file) split(name string) (map[string]*part, error) {
	parts := map[string]*part{}
	// RabbitMQ 3 names the virtual host of such an export only in its policies.
	single := f.Original != "" || slices.ContainsFunc(f.Queues, func(q listedQueue) bool { return q.Vhost == "" })
	unnamed := cmp.Or(name, f.Original)
	if len(f.Policies) > 0 {
		unnamed = cmp.Or(unnamed, f.Policies[0].Vhost)
	}
	of := func(vhost string) *part {
		if vhost == "" || single && f.Vhosts == nil {
			vhost = cmp.Or(unnamed, "/")
		}
		if parts[vhost] == nil {
			parts[vhost] = &part{queueType: f.defaultQueueType()}
		}
		return parts[vhost]
	}
	for _, info := range f.Vhosts {
		of(info.Name).queueType = info.defaultQueueType()
	}
	for _, listed := range f.Queues {
		q, p := listed.Queue, of(listed.Vhost)
		q.Durable = listed.Durable == nil || *listed.Durable
		if q.Arguments["x-queue-type"] == nil && q.Durable && !q.AutoDelete {
			q.Type = cmp.Or(q.Type, p.queueType)
		}
		p.Queues = append(p.Queues, q)
	}
	for _, e := range f.Exchanges {
		of(e.Vhost).Exchanges = append(of(e.Vhost).Exchanges, e)
	}
	for _, b := range f.Bindings {
		of(b.Vhost).Bindings = append(of(b.Vhost).Bindings, b)
	}
	for _, p := range f.Policies {
		of(p.Vhost).Policies = append(of(p.Vhost).Policies, p)
	}
	for _, parameter := range f.Parameters {
		if parameter.Component != "operator_policy" {
			continue
		}
		policy := Policy{Name: parameter.Name}
		if err := json.Unmarshal(parameter.Value, &policy); err != nil {
			return nil, fmt.Errorf("operator policy %q: %w", parameter.Name, err)
		}
		of(parameter.Vhost).operatorPolicies = append(of(parameter.Vhost).operatorPolicies, policy)
	}
	if len(parts) == 0 {
		of("")
	}
	return parts, nil
}

// Read reads a definitions file. name picks one of its virtual hosts, or names that of an
// export which does not say. If it is empty, all are returned.
func Read(r io.Reader, name string) (hosts []*Host, err error) {
	f, err := decode(r)
	if err != nil {
		return nil, err
	}
	parts, err := f.split(name)
	if err != nil {
		return nil, err
	}
	names := slices.Sorted(maps.Keys(parts))
	switch {
	case name != "" && parts[name] == nil:
		return nil, fmt.Errorf("it has no virtual host %q, only %s", name, quoteSome(names))
	case name != "":
		names = []string{name}
	}
	for _, name := range names {
		host, err := New(name, MajorVersion(cmp.Or(f.Version, f.OldVersion)), parts[name].Definitions, parts[name].operatorPolicies)
		if err != nil {
			return nil, err
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}
