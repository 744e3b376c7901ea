package redis

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/internal/tlsfiles"
)

// parseURL reads redis[s]://[[user]:password@]host[:port][/database][?options]. Its errors hold no password.
func parseURL(rawURL string) (*goredis.Options, Config, error) {
	malformed := errors.New("the Redis URL must look like redis://user:password@host:6379/0; " +
		"percent-encode any of / ? # % @ and space in the user name or password")
	parsed, err := url.Parse(rawURL)
	// With an @ after the host, part of a password has been taken for something else.
	if err != nil || parsed.Hostname() == "" || strings.Contains(parsed.Path+parsed.RawQuery, "@") || strings.Contains(rawURL, "#") {
		return nil, Config{}, malformed
	}
	query, err := url.ParseQuery(parsed.RawQuery)
	switch {
	case err != nil:
		return nil, Config{}, malformed
	case query.Has("addr") || strings.Contains(parsed.Host, ","):
		return nil, Config{}, fmt.Errorf("the Redis URL names several servers: %w", errCluster)
	case parsed.Scheme != "rediss" && tlsfiles.Named(query):
		return nil, Config{}, errors.New("the Redis URL names certificate files, so it must start with rediss://")
	}

	config := Config{Prefix: query.Get("prefix")}
	if query.Has("keep") {
		if config.Keep, err = time.ParseDuration(query.Get("keep")); err != nil || config.Keep <= 0 {
			return nil, config, errors.New(`the Redis URL's option "keep" must be a positive duration, such as 1h`)
		}
	}
	rest := parsed.Query()
	for _, own := range []string{"prefix", "keep", "cacertfile", "certfile", "keyfile"} {
		rest.Del(own)
	}
	parsed.RawQuery = rest.Encode()
	options, err := goredis.ParseURL(parsed.String())
	if err == nil && options.TLSConfig != nil {
		err = tlsfiles.Load(options.TLSConfig, query)
	}
	if err != nil {
		return nil, config, fmt.Errorf("cannot use the Redis URL: %w", err)
	}
	return options, config, nil
}
