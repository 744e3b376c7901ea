// Package rabbittest gives tests a private virtual host on each of the real
// RabbitMQ nodes that `make test` starts.
package rabbittest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/rabbitmq" // for Host.Open
	"github.com/tailrace-go/tailrace/internal/rig"
)

// Host is a virtual host that is deleted when its test ends.
type Host struct {
	// Node is "rabbitmq" or "rabbitmq3", as scripts/broker names it.
	Node string
	// Dir is the node's folder.
	Dir  string
	Name string
	URL  string
}

// Require skips a test that needs RabbitMQ unless the nodes were started, and returns their folder.
func Require(t *testing.T) string {
	t.Helper()
	return rig.Brokers(t, "RabbitMQ 4.2.5 and 3.10.8")
}

// Each runs a test on each version of RabbitMQ, in parallel with other such tests.
func Each(t *testing.T, test func(t *testing.T, host *Host)) {
	t.Helper()
	dir := Require(t)
	t.Parallel()
	for _, node := range []string{"rabbitmq", "rabbitmq3"} {
		t.Run(node, func(t *testing.T) {
			t.Parallel()
			test(t, NewHost(t, dir, node))
		})
	}
}

// NewHost creates a virtual host on a node.
func NewHost(t *testing.T, dir, node string) *Host {
	t.Helper()
	h := &Host{Node: node, Dir: filepath.Join(dir, node), Name: rig.Topic()}
	h.URL = h.File(t, "url") + h.Name
	h.API(t, http.MethodPut, "vhosts/"+h.Name, nil)
	t.Cleanup(func() { h.API(t, http.MethodDelete, "vhosts/"+h.Name, nil) })
	h.Permit(t, "guest", ".*", ".*", ".*")
	return h
}

// IsV3 reports whether the node is RabbitMQ 3.10.
func (h *Host) IsV3() bool { return h.Node == "rabbitmq3" }

// File returns one of the files that scripts/broker wrote about the node.
func (h *Host) File(t *testing.T, name string) string {
	t.Helper()
	return rig.ReadLine(t, filepath.Join(h.Dir, name))
}

var client = http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: rig.Patience}

// API calls the management API.
func (h *Host) API(t *testing.T, method, path string, body map[string]any) []byte {
	t.Helper()
	var encoded []byte
	var err error
	if body != nil {
		encoded, err = json.Marshal(body)
		rig.Must(t, err)
	}
	request, err := http.NewRequestWithContext(context.Background(), method, h.File(t, "management-url")+"/api/"+path, bytes.NewReader(encoded))
	rig.Must(t, err)
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	rig.Must(t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	rig.Must(t, err)
	if response.StatusCode >= http.StatusBadRequest {
		t.Fatalf("%s %s: %s %s", method, path, response.Status, answer)
	}
	return answer
}

// Names lists the host's "queues", or its "exchanges" other than the built-in ones.
func (h *Host) Names(t *testing.T, kind string) (names []string) {
	t.Helper()
	var items []struct {
		Name string `json:"name"`
	}
	rig.Must(t, json.Unmarshal(h.API(t, http.MethodGet, kind+"/"+h.Name+"?columns=name&sort=name&disable_stats=true", nil), &items))
	for _, item := range items {
		if item.Name != "" && !strings.HasPrefix(item.Name, "amq.") {
			names = append(names, item.Name)
		}
	}
	return names
}

// Permit sets a user's permissions on the host.
func (h *Host) Permit(t *testing.T, user, configure, write, read string) {
	t.Helper()
	h.API(t, http.MethodPut, "permissions/"+h.Name+"/"+user, map[string]any{"configure": configure, "write": write, "read": read})
}

// As returns the host as a new user with these permissions sees it.
func (h *Host) As(t *testing.T, configure, write, read string) *Host {
	t.Helper()
	user := rig.Topic()
	h.API(t, http.MethodPut, "users/"+user, map[string]any{"password": "secret", "tags": ""})
	t.Cleanup(func() { h.API(t, http.MethodDelete, "users/"+user, nil) })
	h.Permit(t, user, configure, write, read)
	parsed, err := url.Parse(h.URL)
	rig.Must(t, err)
	parsed.User = url.UserPassword(user, "secret")
	restricted := *h
	restricted.URL = parsed.String()
	return &restricted
}

// With returns the host with options on its URL.
func (h *Host) With(query string) *Host {
	changed := *h
	if strings.Contains(h.URL, "?") {
		changed.URL += "&" + query
	} else {
		changed.URL += "?" + query
	}
	return &changed
}

// Open connects Tailrace.
func (h *Host) Open(t *testing.T) *brokers.Broker {
	t.Helper()
	broker, err := brokers.Open(t.Context(), h.URL)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, broker.Close()) })
	return broker
}

// Client is a plain AMQP client, which fails its test on any error.
type Client struct {
	*amqp.Channel
	t *testing.T
}

// Dial connects a plain AMQP client.
func (h *Host) Dial(t *testing.T) *Client {
	t.Helper()
	conn, err := amqp.Dial(h.URL)
	rig.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	rig.Must(t, err)
	rig.Must(t, channel.Confirm(false))
	return &Client{channel, t}
}

// Queue declares a durable queue.
func (c *Client) Queue(name string, args amqp.Table) {
	c.t.Helper()
	_, err := c.QueueDeclare(name, true, false, false, false, args)
	rig.Must(c.t, err)
}

// Exchange declares a durable exchange.
func (c *Client) Exchange(name, kind string) {
	c.t.Helper()
	rig.Must(c.t, c.ExchangeDeclare(name, kind, true, false, false, false, nil))
}

// Bind binds a queue.
func (c *Client) Bind(queue, key, exchange string) {
	c.t.Helper()
	rig.Must(c.t, c.QueueBind(queue, key, exchange, false, nil))
}

// Delete deletes a queue, and returns how many messages it had.
func (c *Client) Delete(queue string) int {
	c.t.Helper()
	n, err := c.QueueDelete(queue, false, false, false)
	rig.Must(c.t, err)
	return n
}

// Send publishes a message, and waits for its confirm.
func (c *Client) Send(exchange, key string, message amqp.Publishing) {
	c.t.Helper()
	confirm, err := c.PublishWithDeferredConfirm(exchange, key, false, false, message)
	rig.Must(c.t, err)
	if !confirm.Wait() {
		c.t.Fatalf("RabbitMQ refused a message for %q %q", exchange, key)
	}
}

// Take waits for a message, and leaves it unsettled.
func (c *Client) Take(queue string) (delivery amqp.Delivery) {
	c.t.Helper()
	rig.Poll(c.t, "a message in "+queue, func() (found bool) {
		var err error
		delivery, found, err = c.Get(queue, false)
		rig.Must(c.t, err)
		return found
	})
	return delivery
}

// Depth counts a queue's ready messages.
func (c *Client) Depth(queue string) (depth int) {
	c.t.Helper()
	rig.Poll(c.t, queue+" to answer", func() bool {
		asked := time.Now()
		state, err := c.QueueDeclarePassive(queue, true, false, false, false, nil)
		rig.Must(c.t, err)
		depth = state.Messages
		return depth > 0 || time.Since(asked) < 240*time.Millisecond // After 250 ms, RabbitMQ gives up on a quorum queue and says 0.
	})
	return depth
}

// AwaitDepth waits until a queue has exactly so many ready messages.
func (c *Client) AwaitDepth(queue string, depth int) {
	c.t.Helper()
	rig.Poll(c.t, fmt.Sprintf("%s to hold %d", queue, depth), func() bool { return c.Depth(queue) == depth })
}

// DeadLetterEachWay has the broker itself park one message in a queue for each
// of its four reasons. A message's id is its reason, and so is its queue's name.
func (c *Client) DeadLetterEachWay(parkingQueue string) {
	c.t.Helper()
	before := c.Depth(parkingQueue)
	for reason, args := range map[string]amqp.Table{
		"rejected":       {},
		"expired":        {},
		"maxlen":         {"x-max-length": int64(1)},
		"delivery_limit": {"x-queue-type": "quorum", "x-delivery-limit": int64(1)},
	} {
		args["x-dead-letter-exchange"], args["x-dead-letter-routing-key"] = "", parkingQueue
		c.Queue(reason, args)
		message := amqp.Publishing{MessageId: reason, Body: []byte(reason), DeliveryMode: amqp.Persistent}
		if reason == "expired" {
			message.Expiration = "1"
		}
		c.Send("", reason, message)
	}
	rig.Must(c.t, c.Take("rejected").Reject(false))
	c.Send("", "maxlen", amqp.Publishing{Body: []byte("pushes the first one out")})
	rig.Must(c.t, c.Take("maxlen").Ack(false))
	for range 2 {
		rig.Must(c.t, c.Take("delivery_limit").Reject(true))
	}
	c.AwaitDepth(parkingQueue, before+4)
}
