package brokers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// Opener connects to the broker at a URL. Its errors hold no password.
type Opener func(ctx context.Context, url string) (*Broker, error)

var registry = struct {
	sync.RWMutex
	openers map[string]Opener
}{openers: map[string]Opener{}}

// Register makes a URL scheme available to Open. Adapters call it from init.
// It panics if the scheme is taken.
func Register(scheme string, open Opener) {
	registry.Lock()
	defer registry.Unlock()
	if _, taken := registry.openers[scheme]; taken {
		panic(fmt.Sprintf("brokers: scheme %q is registered twice", scheme))
	}
	registry.openers[scheme] = open
}

// adapters tells a program that forgot an import which one it needs.
var adapters = map[string]string{
	"amqp": "rabbitmq", "amqps": "rabbitmq", "kafka": "kafka", "nats": "nats", "redis": "redis", "rediss": "redis",
	"postgres": "postgres", "postgresql": "postgres", "sqlite": "sqlite", "memory": "memory",
}

var urlScheme = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*):(//)?`)

// Open connects to the broker at url, such as amqp://user:password@host/vhost,
// sqlite:tailrace.db or memory:. The program must import that broker's adapter,
// or brokers/all. ctx covers only connecting.
func Open(ctx context.Context, url string) (*Broker, error) {
	url = strings.TrimSpace(url) // Secrets read from files end in a newline.
	if url == "" {
		return nil, errors.New("the broker URL is empty; try sqlite:tailrace.db or amqp://user:password@host")
	}
	var scheme, slashes string
	if match := urlScheme.FindStringSubmatch(url); match != nil {
		scheme, slashes = strings.ToLower(match[1]), match[2]
	}
	registry.RLock()
	open, known := registry.openers[scheme], strings.Join(slices.Sorted(maps.Keys(registry.openers)), ", ")
	registry.RUnlock()

	switch {
	case open != nil:
		return open(ctx, scheme+url[len(scheme):])
	case adapters[scheme] != "":
		return nil, fmt.Errorf(`no adapter for %s URLs is linked; add: import _ "github.com/tailrace-go/tailrace/brokers/%s"`,
			scheme, adapters[scheme])
	case slashes == "": // What precedes a colon may then be a user name.
		return nil, fmt.Errorf("the broker URL does not start with a known scheme (%s)", known)
	default:
		return nil, fmt.Errorf("unknown broker URL scheme %q (known: %s)", scheme, known)
	}
}
