package kafka

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/tailrace-go/tailrace/internal/hostlist"
	"github.com/tailrace-go/tailrace/internal/tlsfiles"
)

// ParseURL reads kafka://[user:password@]host:port[,host:port…][?options].
// docs/kafka.md lists the options. Its errors hold no password.
func ParseURL(rawURL string) (config Config, err error) {
	address, wellFormed := hostlist.Parse(rawURL, "kafka", "9092")
	if !wellFormed {
		return config, errors.New("the Kafka URL must look like kafka://user:password@host:9092,host:9092; " + hostlist.Advice)
	}
	options := address.Options
	config.Seeds = address.Hosts
	for name := range options {
		if err := config.setOption(name, options); err != nil {
			return config, fmt.Errorf("the Kafka URL's option %q: %w", name, err)
		}
	}
	return config, config.setSASL(address.User, options.Get("sasl"))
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
		c.TLS, err = tlsfiles.FromOptions(options)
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
