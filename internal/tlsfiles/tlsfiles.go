// Package tlsfiles reads the certificate files that a broker's URL names.
package tlsfiles

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/url"
	"os"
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
