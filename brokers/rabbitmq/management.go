package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/internal/connect"
	"github.com/tailrace-go/tailrace/internal/tlsfiles"
)

// Only an operator's tools use the management API. Consuming and publishing never do.

const (
	managementOff = "off"
	// managementPortOffset leads from 5672 to 15672, and from 5671 to 15671.
	managementPortOffset = 10000
	// A guessed address gets little time to accept a connection, as a firewall may drop it, and more to answer.
	guessDialTimeout = 3 * time.Second
	guessTimeout     = 20 * time.Second
	requestTimeout   = time.Minute
	// outageMemory is how long an API that could not be used is left alone.
	outageMemory = 30 * time.Second
)

// management is a client of the management API.
type management struct {
	dialer *dialer
	// endpoint has no credentials. It is nil if the API is off.
	endpoint       *url.URL
	user, password string
	guessed        bool

	mu         sync.Mutex
	recognized bool
	failure    error
	failedAt   time.Time
}

// managementOption finds the option in a URL. Its value is a URL too, and may be written as it is.
var managementOption = regexp.MustCompile(`[?&]management=([^&]*)`)

// readManagementOption returns the rest of a URL, without the option's value.
func (c *Config) readManagementOption(afterHost string) string {
	for _, match := range managementOption.FindAllStringSubmatch(afterHost, -1) {
		c.Management = cmp.Or(match[1], "?")
		if decoded, err := url.QueryUnescape(match[1]); err == nil && decoded != "" && !strings.Contains(match[1], "://") {
			c.Management = decoded
		}
	}
	return managementOption.ReplaceAllString(afterHost, "")
}

func newManagement(d *dialer) (*management, error) {
	m := &management{dialer: d, user: d.uri.Username, password: d.uri.Password}
	for _, auth := range d.config.Client.SASL {
		if plain, ok := auth.(*amqp.PlainAuth); ok {
			m.user, m.password = plain.Username, plain.Password
		}
	}
	switch address, port := d.config.Management, d.uri.Port+managementPortOffset; {
	case address == managementOff, address == "" && port > math.MaxUint16:
		return m, nil
	case address == "":
		m.guessed = true
		m.endpoint = &url.URL{Scheme: strings.Replace(d.uri.Scheme, "amqp", "http", 1), Host: net.JoinHostPort(d.uri.Host, strconv.Itoa(port))}
		return m, nil
	}
	given, err := url.Parse(d.config.Management)
	switch {
	case err != nil || given.Scheme != "http" && given.Scheme != "https" || given.Host == "" ||
		given.RawQuery != "" || given.Fragment != "" || strings.Contains(given.Path, "@"):
		return nil, errors.New(`the RabbitMQ option "management" must be off, or look like https://user:password@host:15671; ` +
			"percent-encode any of / ? # % @ & and space in the user name or password")
	case given.User != nil:
		m.user = given.User.Username()
		m.password, _ = given.User.Password()
	case given.Scheme == "http" && d.uri.Scheme == "amqps":
		return nil, errors.New(`the RabbitMQ option "management" would send the password of an amqps:// URL unencrypted; ` +
			"use https://, or give it a user and password of its own")
	}
	m.endpoint = &url.URL{Scheme: given.Scheme, Host: given.Host, Path: strings.TrimSuffix(strings.TrimSuffix(given.Path, "/"), "/api")}
	return m, nil
}

// errNoManagement marks the failures that mean that there is no API to use.
var errNoManagement = errors.New("RabbitMQ's management API is needed")

func (m *management) unavailable(cause string) error {
	scheme, port := "http", 15672
	if m.dialer.uri.Scheme == "amqps" || m.endpoint != nil && m.endpoint.Scheme == "https" {
		scheme, port = "https", 15671
	}
	return fmt.Errorf("%w, but %s; add management=%s://user:password@host:%d to the broker's URL, for a user with the management tag",
		errNoManagement, cause, scheme, port)
}

// call runs requests, which end with ctx.
func (m *management) call(ctx context.Context, requests func(*rabbithole.Client) error) error {
	if m.endpoint == nil {
		return m.unavailable("it is off")
	}
	m.mu.Lock()
	recognized, failure := m.recognized || !m.guessed, m.failure
	if time.Since(m.failedAt) > outageMemory {
		failure = nil
	}
	m.mu.Unlock()
	if failure != nil {
		return failure
	}
	transport, err := m.transport(ctx)
	if err != nil {
		return err
	}
	if !recognized {
		err = m.recognize(ctx, transport)
	}
	if err == nil {
		client, _ := rabbithole.NewTLSClient(m.endpoint.String(), m.user, m.password, transport) // The endpoint was parsed before.
		client.SetTimeout(requestTimeout)
		err = requests(client)
	}
	lost, isLost := errors.AsType[*url.Error](err)
	if !isLost || ctx.Err() != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recognized, m.failedAt = false, time.Now()
	m.failure = m.unavailable(fmt.Sprintf("%s cannot be used (%v)", m.endpoint, lost.Err))
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		m.failure = fmt.Errorf("%w, but %s is not trusted (%w); add cacertfile=FILE to the broker's URL, with its CA's certificate, "+
			"and use a host name that its own certificate has", errNoManagement, m.endpoint, lost.Err)
	}
	return m.failure
}

// recognize keeps the password from whatever else may listen at a guessed address.
func (m *management) recognize(ctx context.Context, transport apiTransport) error {
	ctx, cancel := context.WithTimeout(ctx, guessTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.endpoint.String()+"/api/whoami", nil)
	if err != nil {
		return err
	}
	response, err := transport.base.RoundTrip(request)
	if err != nil {
		return &url.Error{Err: err}
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusUnauthorized || !strings.Contains(response.Header.Get("WWW-Authenticate"), "RabbitMQ Management") {
		return &url.Error{Err: errors.New("it does not answer as RabbitMQ does")}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recognized = true
	return nil
}

// apiTransport gives the client's requests a context, and refuses redirects.
type apiTransport struct {
	ctx  context.Context //nolint:containedctx // The client's calls take none.
	base *http.Transport
	user string
}

func (t apiTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(request.Context())
	stop := context.AfterFunc(t.ctx, cancel)
	context.AfterFunc(ctx, func() { stop() })
	response, err := t.base.RoundTrip(request.WithContext(ctx))
	switch {
	case err != nil:
		return nil, cmp.Or(t.ctx.Err(), err)
	case response.StatusCode/100 == 3:
		err = errors.New("it answers with a redirect")
	case response.StatusCode == http.StatusUnauthorized && request.Method == http.MethodGet:
		err = fmt.Errorf("it refuses user %q", t.user)
	default:
		return response, nil
	}
	return nil, errors.Join(err, response.Body.Close())
}

func (m *management) transport(ctx context.Context) (apiTransport, error) {
	dialer := &net.Dialer{Timeout: connect.Timeout}
	if m.guessed {
		dialer.Timeout = guessDialTimeout
	}
	base := &http.Transport{DisableKeepAlives: true, DialContext: dialer.DialContext}
	if custom := m.dialer.config.Client.Dial; custom != nil {
		base.DialContext = func(_ context.Context, network, address string) (net.Conn, error) { return custom(network, address) }
	} else if !m.guessed {
		base.Proxy = http.ProxyFromEnvironment
	}
	var err error
	if m.endpoint.Scheme == "https" {
		if base.TLSClientConfig, err = m.dialer.tlsSettings(); err == nil && m.endpoint.Hostname() != m.dialer.uri.Host {
			base.TLSClientConfig.ServerName = ""
		}
	}
	return apiTransport{ctx: ctx, base: base, user: m.user}, err
}

// tlsSettings returns a copy of those that the AMQP client uses, which it does not share.
func (d *dialer) tlsSettings() (*tls.Config, error) {
	if given := cmp.Or(d.config.TLS, d.config.Client.TLSClientConfig); given != nil {
		return given.Clone(), nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: d.uri.ServerName}
	parsed, _ := url.Parse(d.config.URL) // It was checked on opening.
	return config, tlsfiles.Load(config, parsed.Query())
}

func isAbsent(err error) bool {
	refusal, ok := errors.AsType[rabbithole.ErrorResponse](err)
	return ok && refusal.StatusCode == http.StatusNotFound
}
