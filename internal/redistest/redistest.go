// Package redistest gives tests the real Redis that `make test` starts.
package redistest

import (
	"context"
	"path/filepath"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	_ "github.com/tailrace-go/tailrace/brokers/redis" // for Open
	"github.com/tailrace-go/tailrace/internal/rig"
)

// Space is one test's keys on a Redis. They are deleted when the test ends.
type Space struct {
	// Dir is the server's folder, and Address its plain port.
	Dir, Address string
	Prefix       string
	URL          string
	// Client is for going behind Tailrace's back. It adds no prefix.
	Client *goredis.Client
}

// URL opens a broker on which the test's names collide with no other's. It skips the test unless Redis was started.
func URL(t *testing.T) string {
	t.Helper()
	return Require(t).URL
}

// Require returns a space on the Redis that tests share. It skips the test unless that was started.
func Require(t *testing.T) *Space {
	t.Helper()
	return In(t, filepath.Join(rig.Brokers(t, "Redis"), "redis"))
}

// Private starts a server by its name in scripts/broker, for a test that harms it or changes its settings.
func Private(t *testing.T, name string) (*Space, *rig.Nodes) {
	t.Helper()
	rig.Brokers(t, "Redis")
	nodes := rig.StartNodes(t, name)
	return connect(t, filepath.Join(nodes.Dir, name)), nodes
}

// In returns a space on the server that scripts/broker started in a folder.
func In(t *testing.T, dir string) *Space {
	t.Helper()
	s := connect(t, dir)
	t.Cleanup(func() {
		ctx := context.Background()
		keys, err := s.Client.Keys(ctx, s.Prefix+"*").Result()
		if rig.Must(t, err); len(keys) > 0 {
			rig.Must(t, s.Client.Unlink(ctx, keys...).Err())
		}
	})
	return s
}

func connect(t *testing.T, dir string) *Space {
	t.Helper()
	s := &Space{Dir: dir, Address: "127.0.0.1:" + rig.ReadLine(t, filepath.Join(dir, "port")), Prefix: rig.Topic() + "."}
	s.URL, s.Client = s.Via(s.Address), s.Dial()
	t.Cleanup(func() { _ = s.Client.Close() })
	return s
}

// Dial returns a client for the caller to close.
func (s *Space) Dial() *goredis.Client {
	return goredis.NewClient(&goredis.Options{Addr: s.Address, Protocol: 2, ReadTimeout: rig.Patience})
}

// Via returns the space's URL with another address, such as a proxy's. Options can follow, after an &.
func (s *Space) Via(address string) string { return "redis://" + address + "?prefix=" + s.Prefix }

// Key returns the key of a topic or a parking queue.
func (s *Space) Key(name string) string { return s.Prefix + name }

// Do runs a command that must not fail.
func (s *Space) Do(t *testing.T, args ...any) *goredis.Cmd {
	t.Helper()
	result := s.Client.Do(context.Background(), args...)
	rig.Must(t, result.Err())
	return result
}
