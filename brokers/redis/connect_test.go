package redis_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/redis"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/redistest"
	"github.com/tailrace-go/tailrace/internal/rig"
)

// deafConn loses one reply when told to.
type deafConn struct {
	net.Conn
	deaf *atomic.Bool
}

func (c deafConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if n > 0 && c.deaf.Swap(false) {
		return 0, io.EOF
	}
	return n, err
}

func deafDialer(deaf *atomic.Bool) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return deafConn{conn, deaf}, err
	}
}

func freePort(t *testing.T) int {
	t.Helper()
	listener := rig.Listen(t)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestBadURLsAreRefused(t *testing.T) {
	host := fmt.Sprint("127.0.0.1:", freePort(t))
	for url, cause := range map[string]string{
		"redis://:hunter2@" + host:                          "connection refused",
		"redis://app:hunter/2@" + host:                      "percent-encode",
		"redis://" + host + "/hunter2@" + host:              "percent-encode",
		"redis://" + host + "#hunter2@" + host:              "percent-encode",
		"redis://":                                          "must look like",
		"redis://:hunter2@" + host + "/orders":              "database number",
		"redis://" + host + "?password=hunter2":             "unexpected option: password",
		"redis://:hunter2@" + host + "?keep=0":              "positive duration",
		"redis://:hunter2@" + host + "?prefix=%00":          "control character",
		"redis://:hunter2@" + host + "?addr=" + host:        "Redis Cluster is not supported",
		"redis://:hunter2@" + host + "?cacertfile=ca.pem":   "rediss://",
		"rediss://:hunter2@" + host + "?cacertfile=missing": "no such file",
	} {
		rig.Refused(t, url, cause)
	}
}

// printed counts what go-redis would print about one address.
type printed struct {
	about string
	lines atomic.Int32
}

func (p *printed) Printf(_ context.Context, format string, args ...any) {
	if strings.Contains(fmt.Sprintf(format, args...), p.about) {
		p.lines.Add(1)
	}
}

func TestAnOutageIsReportedAndNotPrinted(t *testing.T) {
	e, nodes := privateEnv(t)
	standardError := &printed{about: e.Address + ": connect"}
	goredis.SetLogger(standardError)
	s := rig.Start(t, e.broker, orders, rig.Succeed)
	nodes.Run("kill", "redis")
	s.AwaitLog("connection refused", 3)
	rig.Refused(t, e.URL, "connection refused")
	rig.Equal(t, "lines that go-redis printed", standardError.lines.Load(), 0)
	nodes.Run("start", "redis")
	rig.Publish(t, rig.Open(t, e.URL), "orders", "m")
	s.AwaitHandled(1)
}

func TestTLS(t *testing.T) {
	space := redistest.Require(t)
	t.Parallel()
	url := rig.ReadLine(t, filepath.Join(space.Dir, "tls-url")) + "?prefix=" + space.Prefix
	rig.Refused(t, url, "certificate")
	broker := rig.Open(t, url+"&cacertfile="+filepath.Join(space.Dir, "cert.pem"))
	s := rig.Start(t, broker, orders, rig.Fail(errDown))
	rig.Publish(t, broker, "orders", "m")
	s.AwaitParked(1)
}

// startInMode runs the tests' redis-server with other settings, and returns its address.
func startInMode(t *testing.T, space *redistest.Space, settings string, flags ...string) string {
	t.Helper()
	dir, port := t.TempDir(), freePort(t)
	config := filepath.Join(dir, "redis.conf")
	rig.Must(t, os.WriteFile(config, fmt.Appendf(nil, "bind 127.0.0.1\nport %d\ndir %s\n%s\n", port, dir, settings), 0o600))
	program := space.Client.InfoMap(t.Context(), "server").Item("Server", "executable")
	server := exec.CommandContext(t.Context(), program, append([]string{config}, flags...)...)
	rig.Must(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	address := fmt.Sprint("127.0.0.1:", port)
	rig.Poll(t, "the server to listen", func() bool {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address
}

func TestClusterIsRefusedByName(t *testing.T) {
	space := redistest.Require(t)
	t.Parallel()
	address := startInMode(t, space, fmt.Sprint("cluster-enabled yes\ncluster-port ", freePort(t)))
	rig.Refused(t, "redis://"+address, "Redis Cluster is not supported")
	for cause, client := range map[string]goredis.UniversalClient{
		"Redis Cluster is not supported": goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: []string{address}}),
		"Ring is not supported":          goredis.NewRing(&goredis.RingOptions{}),
	} {
		_, err := redis.New(t.Context(), client, redis.Config{})
		rig.ErrorHas(t, errors.Join(err, client.Close()), cause)
	}
	_, err := redis.New(t.Context(), nil, redis.Config{})
	rig.ErrorHas(t, err, "nil")
}

func TestAFailoverClientFollowsThePrimary(t *testing.T) {
	e, _ := privateEnv(t)
	sentinel := startInMode(t, e.Space, "sentinel monitor main "+strings.Replace(e.Address, ":", " ", 1)+" 1", "--sentinel")
	rig.Refused(t, "redis://"+sentinel, "NewFailoverClient")
	client := goredis.NewFailoverClient(&goredis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{sentinel}})
	defer client.Close()
	broker, err := redis.New(t.Context(), client, redis.Config{Prefix: e.Prefix})
	rig.Must(t, err)
	defer broker.Close()
	s := rig.Start(t, broker, orders, rig.Fail(errDown))
	e.publish("m")
	s.AwaitParked(1)

	// The old primary stays up and writable, as it does for a while after a planned failover.
	next, _ := redistest.Private(t, "redis")
	host, port, _ := strings.Cut(next.Address, ":")
	admin := goredis.NewSentinelClient(&goredis.Options{Addr: sentinel, ReadTimeout: rig.Patience})
	defer admin.Close()
	rig.Must(t, errors.Join(admin.Remove(t.Context(), "main").Err(), admin.Monitor(t.Context(), "main", host, port, "1").Err()))
	rig.Poll(t, "the route to declare its queue on the new primary", func() bool { return next.Do(t, "EXISTS", e.Key("orders")).Val() == int64(1) })
	rig.Publish(t, broker, "orders", "after")
	s.Await("its letter", func(r rig.Record) bool { return r.Parked[len(r.Parked)-1].MessageID == "after" })
	rig.Equal(t, "letters on the new primary", next.Do(t, "XLEN", e.Key("orders.dlq")).Val(), any(int64(1)))
	s.Stop()
}

func TestRightsAreCheckedAtStartUp(t *testing.T) {
	e, _ := privateEnv(t)
	user := func(name string, rules ...any) *brokers.Broker {
		e.do(append([]any{"ACL", "SETUSER", name, "on", ">hunter2", "~" + e.Key("orders*"), "~" + e.Key("tailrace:*"), "&" + e.Key("tailrace:*"),
			"+@all", "-@dangerous"}, rules...)...)
		return rig.Open(t, e.Via(name+":hunter2@"+e.Address))
	}
	for cause, broker := range map[string]*brokers.Broker{
		"ZADD":       user("no-retries", "-zadd"),
		"orders.dlq": user("no-letters", "resetkeys", "~"+e.Key("orders"), "~"+e.Key("tailrace:*")),
	} {
		_, err := broker.Subscribe(t.Context(), "orders")
		rig.ErrorHas(t, err, "NOPERM", cause)
	}

	broker := user("app", "resetchannels")
	rig.Refused(t, e.Via("app:hunter3@"+e.Address), "WRONGPASS")
	s := rig.Start(t, broker, orders, rig.Fail(errDown))
	rig.Publish(t, broker, "orders", "m")
	s.AwaitParked(1)
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	rig.Equal(t, "warnings", strings.Count(s.AwaitParked(2).Log, "weakens"), 0)
	rig.Equal(t, "findings", checks(t, broker), []string{"unseen-settings"})
}

func checks(t *testing.T, broker *brokers.Broker) (names []string) {
	t.Helper()
	findings, err := broker.Driver().(driver.Examiner).Examine(t.Context())
	rig.Must(t, err)
	for _, finding := range findings {
		names = append(names, finding.Check)
	}
	slices.Sort(names)
	return names
}

func TestSettingsThatLoseMessagesAreFound(t *testing.T) {
	e, _ := privateEnv(t)
	expect := func(warned int, want ...string) {
		t.Helper()
		rig.Equal(t, "findings", checks(t, e.broker), want)
		warnings, err := e.broker.Driver().Declare(t.Context(), ordersQueue)
		rig.Must(t, err)
		rig.Equal(t, "warnings", len(warnings), warned)
	}
	e.do("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
	expect(0)
	e.do("CONFIG", "SET", "maxmemory", "1gb", "appendfsync", "everysec")
	expect(2, "eviction", "fsync")
	e.do("CONFIG", "SET", "maxmemory-policy", "noeviction", "appendonly", "no")
	e.do("EXPIRE", e.Key("orders.dlq"), 3600)
	expect(2, "expiry", "persistence")

	e.do("XADD", e.Key("orders"), "1000-0", "payload", "unread since 1970")
	expect(2, "abandoned-group", "expiry", "persistence")
	stream, held := hold(t, e.broker, 1)
	rig.Must(t, stream.Resize(t.Context(), 0))
	stream.Ack(held[0].Tag)
	rig.Must(t, stream.Close())
	e.publish("a", "b", "c")
	expect(2, "expiry", "persistence")
	e.do("XTRIM", e.Key("orders"), "MAXLEN", 1)
	expect(2, "expiry", "persistence", "trimmed-unread")
	e.awaitStats(brokers.Stats{Ready: 1})
}

func TestNamesThatWouldCollideAreRefused(t *testing.T) {
	e := newEnv(t)
	e.do("SET", e.Key("cache"), "x")
	for cause, sub := range map[string]brokers.Subscription{
		"holds a string":      {Topic: "cache"},
		"Tailrace's own keys": {Topic: "tailrace:v1:paused"},
		"would loop":          {Topic: "orders", Group: "billing", DeadLetterQueue: "orders"},
		"already the group":   {Topic: "payments", Queue: "orders"},
		"cannot enforce":      {Topic: "limited", Limits: brokers.Limits{MaxLength: 1}},
	} {
		rig.ErrorHas(t, e.broker.Declare(t.Context(), sub), cause)
	}
	rig.ErrorHas(t, e.broker.Publish("orders", message.NewMessage("huge", make([]byte, 129<<20))), "the limit is")
}
