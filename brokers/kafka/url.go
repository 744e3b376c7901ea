package kafka

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/tailrace-go/tailrace/internal/tlsfiles"
)

// ParseURL reads kafka://[user:password@]host:port[,host:port…][?options].
// docs/kafka.md lists the options. Its errors hold no password.
func ParseURL(rawURL string) (config Config, err error) {
	malformed := errors.New("the Kafka URL must look like kafka://user:password@host:9092,host:9092; " +
		"percent-encode any of / ? # % @ and space in the user name or password")
	rest, hasScheme := strings.CutPrefix(rawURL, "kafka://")
	authority, rawQuery, _ := strings.Cut(rest, "?")
	at := strings.LastIndex(authority, "@")
	// A list of hosts is no URL, so they are taken out first.
	parsed, err := url.Parse("kafka://" + authority[:at+1] + "host")
	options, queryErr := url.ParseQuery(rawQuery)
	if !hasScheme || err != nil || queryErr != nil || parsed.Host != "host" || strings.Contains(rawQuery, "@") {
		return config, malformed
	}
	for seed := range strings.SplitSeq(strings.TrimSuffix(authority[at+1:], "/"), ",") {
		if seed = strings.TrimSpace(seed); !strings.Contains(seed, ":") {
			seed += ":9092"
		}
		host, port, err := net.SplitHostPort(seed)
		if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || host == "" || strings.ContainsAny(host, "/ ") {
			return config, malformed
		}
		config.Seeds = append(config.Seeds, seed)
	}
	for name := range options {
		if err := config.setOption(name, options); err != nil {
			return config, fmt.Errorf("the Kafka URL's option %q: %w", name, err)
		}
	}
	return config, config.setSASL(parsed.User, options.Get("sasl"))
}

func (c *Config) setOption(name string, options url.Values) (err error) {
	switch value := options.Get(name); name {
	case "partitioner":
		c.Partitioner = Partitioner(value)
	case "partitions":
		var n uint64
		n, err = strconv.ParseUint(value, 10, 16)
		c.Partitions = int32(n)
	case "session_timeout":
		c.SessionTimeout, err = time.ParseDuration(value)
	case "start":
		c.Start, err = parseStart(value)
	case "sasl":
	case "tls", "cacertfile", "certfile", "keyfile":
		c.TLS, err = parseTLS(options)
	default:
		err = errors.New("it is unknown")
	}
	return err
}

func parseStart(value string) (time.Time, error) {
	switch value {
	case "earliest":
		return time.Time{}, nil
	case "end":
		return time.Now(), nil
	}
	// A plus sign that was not escaped arrives as a space.
	start, err := time.Parse(time.RFC3339, strings.ReplaceAll(value, " ", "+"))
	if err != nil {
		return start, errors.New("it must be earliest, end, or an RFC 3339 time")
	}
	return start, nil
}

func parseTLS(options url.Values) (*tls.Config, error) {
	hasFiles := tlsfiles.Named(options)
	if enabled, err := strconv.ParseBool(options.Get("tls")); options.Has("tls") && (err != nil || !enabled && hasFiles) {
		return nil, errors.New("tls must be true or false, and true if there are certificate files")
	} else if !enabled && !hasFiles {
		return nil, nil //nolint:nilnil // That is how TLS is off.
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	return config, tlsfiles.Load(config, options)
}

func (c *Config) setSASL(user *url.Userinfo, mechanism string) error {
	password, _ := user.Password()
	switch mechanism = strings.ToLower(mechanism); {
	case user == nil && mechanism == "":
	case user == nil:
		return errors.New("the Kafka URL names a SASL mechanism, but no user")
	case mechanism == "" && c.TLS == nil:
		return errors.New("the Kafka URL has a password but no TLS; add tls=true, or name the mechanism, as in sasl=scram-sha-512")
	case mechanism == "" || mechanism == "plain":
		c.SASL = plain.Auth{User: user.Username(), Pass: password}.AsMechanism()
	case mechanism == "scram-sha-256":
		c.SASL = scram.Auth{User: user.Username(), Pass: password}.AsSha256Mechanism()
	case mechanism == "scram-sha-512":
		c.SASL = scram.Auth{User: user.Username(), Pass: password}.AsSha512Mechanism()
	default:
		return errors.New(`the Kafka URL's option "sasl" must be plain, scram-sha-256 or scram-sha-512`)
	}
	return nil
}
