package nats_test

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nkeys"

	"github.com/tailrace-go/tailrace/brokers"
	adapter "github.com/tailrace-go/tailrace/brokers/nats"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/natstest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

func TestBadURLsAreRefused(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	base := "nats://app:hunter2@" + server.Address
	for url, cause := range map[string]string{
		"nats://app:hunter#2@" + server.Address: "must look like",
		"nats://":                               "must look like",
		base + "?colour=red":                    "unknown",
		base + "?replicas=9":                    "from 1 to 5",
		base + "?replicas=many":                 "replicas",
		base + "?ack_wait=1ms":                  "at least 1s",
		base + "?start=soon":                    "earliest or end",
		base + "?domain=a.b":                    "no valid name",
		base + "?domain=elsewhere":              "jetstream not enabled",
		base + "?creds=missing.creds":           "missing.creds",
		base + "?cacertfile=missing.pem":        "missing.pem",
		base + "?tls=true":                      "secure connection not available",
	} {
		rig.Refused(t, url, cause)
	}
	server.Kill()
	rig.Refused(t, base, "cannot connect to "+server.URL)
}

func writeFile(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	rig.Must(t, os.WriteFile(path, content, 0o600))
	return path
}

func TestTLSAndCredentials(t *testing.T) {
	t.Parallel()
	server, web := natstest.Start(t), httptest.NewTLSServer(nil) // for its certificate
	web.Close()
	key, err := x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey)
	rig.Must(t, err)
	certificate := writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw}))
	user, err := nkeys.CreateUser()
	rig.Must(t, err)
	public, _ := user.PublicKey()
	seed, _ := user.Seed()
	server.Configure(fmt.Sprintf(`tls { cert_file: %q, key_file: %q }
authorization { users: [{user: app, password: "hunter/2"}, {nkey: %s}] }`,
		certificate, writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})), public))

	secure := server.Address + "?cacertfile=" + certificate
	broker := rig.Open(t, "nats://app:hunter%2F2@"+secure)
	rig.Equal(t, "name", broker.String(), server.URL)
	s := rig.Start(t, broker, orders, rig.Succeed)
	rig.Publish(t, rig.Open(t, "nats://"+secure+"&nkey="+writeFile(t, fmt.Appendf(nil, "\uFEFF%s\r\n", seed))), "orders", "m")
	s.AwaitHandled(1)
	rig.Refused(t, "nats://app:hunter3@"+secure, "Authorization Violation")
	rig.Refused(t, "nats://app:hunter%2F2@"+server.Address, "certificate")
}

func TestTokenAndDomain(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	server.Configure(`authorization { token: hunter2 }
jetstream { store_dir: data, domain: hub }`)
	broker := rig.Open(t, "nats://hunter2@"+server.Address+"?domain=hub")
	s := rig.Start(t, broker, orders, rig.Fail(errDown))
	rig.Publish(t, broker, "orders", "m")
	s.AwaitParked(1)
	rig.Equal(t, "letter", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "m")

	own, _ := dial(t, "nats://hunter2@"+server.Address, adapter.Config{Domain: "hub"})
	rig.Equal(t, "the name of a caller's connection", own.String(), server.URL)
}

func TestMissingRightsFailAtStartUp(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	denied := []string{"$JS.API.STREAM.CREATE", "$JS.API.CONSUMER.MSG.NEXT", "$JS.ACK", "_tailrace.wait", "_tailrace.parked", "_tailrace.journal"}
	// The first has what docs/nats.md lists.
	users := `{user: app, password: p, permissions: {publish: ["orders", "$JS.API.>", "$JS.ACK.>", "_tailrace.>"],
		subscribe: ["_INBOX.>", "_tailrace.census.*", "$JS.EVENT.ADVISORY.CONSUMER.DELETED.>"], allow_responses: true}}`
	for i, prefix := range denied {
		users += fmt.Sprintf(`, {user: u%d, password: p, permissions: {publish: {deny: "%s.>"}}}`, i, prefix)
	}
	server.Configure("authorization { users: [" + users + "] }")
	for i, prefix := range denied {
		s := rig.New(t, rig.Open(t, fmt.Sprintf("nats://u%d:p@%s", i, server.Address)), router.Config{})
		rig.Must(t, s.Router.Handle(orders, rig.Succeed))
		rig.ErrorHas(t, s.Run(), "Permissions Violation", prefix)
	}
	broker := rig.Open(t, "nats://app:p@"+server.Address)
	s := rig.Start(t, broker, orders, func(msg *message.Message) error {
		if msg.UUID == "slow" {
			return hold(t)(msg)
		}
		return failUntilReplayed(msg)
	})
	rig.Publish(t, broker, "orders", "m", "slow")
	s.AwaitParked(1)
	rig.Replay(t, broker, "orders.dlq", deadletter.Exhausted, 1)
	s.AwaitHandled(1)
	rig.AwaitStats(t, broker, "orders", rig.Quick, brokers.Stats{})
}

func TestCloseLeavesTheCallersConnectionOpen(t *testing.T) {
	t.Parallel()
	conn := natstest.Dial(t, natstest.URL(t)).Conn
	broker, err := adapter.New(t.Context(), conn, adapter.Config{})
	rig.Must(t, err)
	s := rig.Start(t, broker, orders, rig.Succeed)
	rig.Publish(t, broker, "orders", "m")
	s.AwaitHandled(1)
	s.Stop()
	rig.Must(t, broker.Close())
	rig.Must(t, conn.Flush())
	rig.Equal(t, "subscriptions left, of which one is the client's own", conn.NumSubscriptions(), 1)
}
