// Package tlsfiles reads the certificate files that a broker's URL names.
package tlsfiles

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
)

// Named reports whether a URL has any of the options cacertfile, certfile and keyfile.
func Named(options url.Values) bool {
	return options.Has("cacertfile") || options.Has("certfile") || options.Has("keyfile")
}

// Load adds the files that those options name to config.
func Load(config *tls.Config, options url.Values) error {
	if options.Has("cacertfile") {
		pem, err := os.ReadFile(options.Get("cacertfile"))
		if err != nil {
			return err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%s holds no PEM certificate", options.Get("cacertfile"))
		}
	}
	if options.Has("certfile") || options.Has("keyfile") {
		certificate, err := tls.LoadX509KeyPair(options.Get("certfile"), options.Get("keyfile"))
		if err != nil {
			return err
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return nil
}

// FromOptions is for a URL whose option tls, or any certificate file, turns TLS on. It returns nil if that is off.
func FromOptions(options url.Values) (*tls.Config, error) {
	hasFiles := Named(options)
	if enabled, err := strconv.ParseBool(options.Get("tls")); options.Has("tls") && (err != nil || !enabled && hasFiles) {
		return nil, errors.New("tls must be true or false, and true if there are certificate files")
	} else if !enabled && !hasFiles {
		return nil, nil //nolint:nilnil // That is how TLS is off.
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	return config, Load(config, options)
}
