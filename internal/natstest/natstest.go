// Package natstest gives tests NATS servers of their own, and a plain client to look behind Tailrace's back.
package natstest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	_ "github.com/tailrace-go/tailrace/brokers/nats" // nats://
	"github.com/tailrace-go/tailrace/internal/rig"
)

// URL starts a server that only this test uses, so that no name can collide.
func URL(t *testing.T) string {
	t.Helper()
	return Start(t).URL
}

// Server is one test's server.
type Server struct {
	URL, Address string

	t     *testing.T
	nodes *rig.Nodes
}

// Start starts a server, which stops when the test ends.
func Start(t *testing.T) *Server {
	t.Helper()
	rig.Brokers(t, "NATS")
	nodes := rig.StartNodes(t, "nats")
	url := rig.ReadLine(t, filepath.Join(nodes.Dir, "nats", "url"))
	return &Server{URL: url, Address: strings.TrimPrefix(url, "nats://"), t: t, nodes: nodes}
}

// StartCluster starts three servers that share their streams.
func StartCluster(t *testing.T) []*Server {
	t.Helper()
	servers := []*Server{Start(t), Start(t), Start(t)}
	var routes []string
	for _, s := range servers {
		host, port, err := net.SplitHostPort(s.Address)
		rig.Must(t, err)
		number, err := strconv.Atoi(port)
		rig.Must(t, err)
		routes = append(routes, net.JoinHostPort(host, strconv.Itoa(number+1)))
	}
	for i, s := range servers {
		s.Configure(fmt.Sprintf(`server_name: n%d
cluster { name: test, listen: %q, no_advertise: true, routes: ["nats://%s"] }`, i, routes[i], strings.Join(routes, `", "nats://`)))
	}
	client := Dial(t, servers[0].URL)
	defer client.Conn.Close()
	rig.Poll(t, "the cluster to have all its members", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second) // Without a leader there is no answer.
		defer cancel()
		_, err := client.CreateStream(ctx, jetstream.StreamConfig{Name: "ready", Replicas: len(servers)})
		return err == nil
	})
	return servers
}

// Configure adds to the server's configuration, and starts it again.
func (s *Server) Configure(lines string) {
	s.t.Helper()
	s.Kill()
	path := filepath.Join(s.nodes.Dir, "nats", "server.conf")
	rig.Must(s.t, os.WriteFile(path, []byte(rig.ReadLine(s.t, path)+"\n"+lines+"\n"), 0o600))
	s.Revive()
}

// Kill is kill -9.
func (s *Server) Kill() {
	s.t.Helper()
	s.nodes.Run("kill", "nats")
}

// Revive starts a server that was killed.
func (s *Server) Revive() {
	s.t.Helper()
	s.nodes.Run("start", "nats")
}

// Client is a plain connection.
type Client struct {
	jetstream.JetStream
	Conn *nats.Conn

	t *testing.T
}

// Dial connects until the test ends.
func Dial(t *testing.T, url string) *Client {
	t.Helper()
	conn, err := nats.Connect(url, nats.Timeout(rig.Patience))
	rig.Must(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(rig.Patience))
	rig.Must(t, err)
	return &Client{js, conn, t}
}

// DeleteQueue deletes the consumer of a route without a group, or else a parking queue's stream if it is there.
func (c *Client) DeleteQueue(queue string) {
	c.t.Helper()
	name := strings.ReplaceAll(queue, ".", "~")
	err := c.DeleteConsumer(c.t.Context(), name, name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		err = c.DeleteStream(c.t.Context(), name)
	}
	if !errors.Is(err, jetstream.ErrStreamNotFound) {
		rig.Must(c.t, err)
	}
}

// Create makes a stream.
func (c *Client) Create(config jetstream.StreamConfig) jetstream.Stream {
	c.t.Helper()
	stream, err := c.CreateStream(c.t.Context(), config)
	rig.Must(c.t, err)
	return stream
}

// Info describes a stream.
func (c *Client) Info(name string) *jetstream.StreamInfo {
	c.t.Helper()
	stream, err := c.Stream(c.t.Context(), name)
	rig.Must(c.t, err)
	return stream.CachedInfo()
}

// Store publishes as a plain producer does.
func (c *Client) Store(subject string, header nats.Header, payload []byte) {
	c.t.Helper()
	_, err := c.PublishMsg(c.t.Context(), &nats.Msg{Subject: subject, Header: header, Data: payload})
	rig.Must(c.t, err)
}
