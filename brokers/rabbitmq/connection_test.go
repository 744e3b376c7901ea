package rabbitmq_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func TestBadURLsAndUnreachableBrokers(t *testing.T) {
	t.Parallel()
	silent, gone := rig.Listen(t), rig.Listen(t)
	rig.Must(t, gone.Close())
	at := "amqp://app:hunter2@" + gone.Addr().String()
	for url, cause := range map[string]string{
		at:                               "connection refused",
		at + "/?queue_type=stream":       "classic or quorum",
		at + "/?declare=never":           "true or false",
		at + "/?hearbeat=5":              `"hearbeat" is unknown`,
		at + "/?cacertfile=ca.pem":       "needs amqps://",
		"amqp:app:hunter2@127.0.0.1":     "must look like",
		"amqp://app:hunter2@127.0.0.1:x": "malformed",
		"amqp://app:hunter/2@127.0.0.1":  "percent-encode",
		"amqp://app:12#hunter@127.0.0.1": "percent-encode",
		"amqp://app:12?hunter@127.0.0.1": "percent-encode",
		"amqp://app:hunter%zz@127.0.0.1": "percent-encode",
		"amqp://app:hunter 2@127.0.0.1":  "percent-encode",
		"rabbit://app:hunter2@127.0.0.1": `unknown broker URL scheme "rabbit"`,
		"hunter:hunter2@127.0.0.1":       "known scheme",
		"amqp://app:hunter2@" + silent.Addr().String() + "/?connection_timeout=100": "no answer within 100ms",
	} {
		rig.Refused(t, url, cause)
	}
	_, err := rabbitmq.Open(t.Context(), rabbitmq.Config{URL: at, TLS: &tls.Config{MinVersion: tls.VersionTLS12}})
	rig.ErrorHas(t, err, "not encrypted")
}

func TestRefusalsNameTheirCause(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		management, err := url.Parse(host.File(t, "management-url"))
		rig.Must(t, err)
		rig.Refused(t, strings.Replace(host.URL, ":guest@", ":hunter2@", 1), "password")
		rig.Refused(t, host.URL+"-missing", "virtual host")
		rig.Refused(t, "amqp://guest:hunter2@"+management.Host, "does not answer in AMQP")
		rig.Refused(t, host.File(t, "tls-url"), "certificate")
		rig.Equal(t, "queues", host.Names(t, "queues"), nil)
	})
}

func TestTLS(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		secure, roots := host.File(t, "tls-url")+host.Name, x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(host.File(t, "cert.pem")))
		for i, config := range []rabbitmq.Config{
			{URL: secure + "?management=off&connection_timeout=90000&cacertfile=" + url.QueryEscape(filepath.Join(host.Dir, "cert.pem"))},
			{
				URL: secure + "?connection_timeout=90000", Management: "off", TLS: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12},
				Client: amqp.Config{SASL: []amqp.Authentication{&amqp.PlainAuth{Username: "guest", Password: "guest"}}},
			},
		} {
			broker, err := rabbitmq.Open(t.Context(), config)
			rig.Must(t, err)
			s := rig.Start(t, broker, orders, rig.Fail(errDown))
			rig.Publish(t, broker, "orders", "m")
			s.AwaitParked(1)
			s.Stop()
			rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), i+1)
			rig.Must(t, broker.Close())
		}
	})
}

func TestManagementOverHTTPSWithAPrivateCA(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		api, err := url.Parse(host.File(t, "management-url"))
		rig.Must(t, err)
		authority := filepath.Join(host.Dir, "cert.pem")
		certificate, err := tls.LoadX509KeyPair(authority, filepath.Join(host.Dir, "key.pem"))
		rig.Must(t, err)
		forward := httputil.NewSingleHostReverseProxy(api)
		forward.Transport = &http.Transport{DisableKeepAlives: true}
		front := httptest.NewUnstartedServer(forward)
		front.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
		front.Config.ErrorLog = log.New(io.Discard, "", 0)
		front.StartTLS()
		defer front.Close()

		for _, address := range []string{host.URL, host.File(t, "tls-url") + host.Name} {
			_, err := triage.Examine(t.Context(), rig.Open(t, address+"?connection_timeout=90000&cacertfile="+url.QueryEscape(authority)+"&management="+front.URL))
			rig.Must(t, err)
		}
		_, err = triage.Examine(t.Context(), host.With("management="+front.URL).Open(t))
		rig.ErrorHas(t, err, "not trusted", "cacertfile=")
	})
}

func TestReconnectsAfterCutConnections(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		proxy, through := host.Proxy(t)
		broker := through.Open(t)
		s := rig.Start(t, broker, orders, func(msg *message.Message) error {
			if strings.HasSuffix(msg.UUID, "0") {
				return errDown
			}
			return nil
		})
		const rounds, each = 4, 500
		for round := range rounds {
			batch := make([]*message.Message, each)
			for i, id := range rig.IDs(string(rune('a'+round)), each) {
				batch[i] = message.NewMessage(id, []byte("x"))
			}
			rig.Poll(t, "publishing to work again", func() bool { return broker.Publish("orders", batch...) == nil })
			proxy.Cut()
			s.AwaitLog("reconnected", round+1)
		}
		record := s.Await("every message to end", func(r rig.Record) bool {
			ended := map[string]bool{}
			for _, id := range r.Handled {
				ended[id] = true
			}
			for _, letter := range r.Parked {
				ended[letter.MessageID] = true
			}
			return len(ended) == rounds*each
		})
		for _, letter := range record.Parked {
			if !strings.HasSuffix(letter.MessageID, "0") || letter.Attempts != 3 {
				t.Errorf("%s was parked after %d attempts", letter.MessageID, letter.Attempts)
			}
		}
	})
}
