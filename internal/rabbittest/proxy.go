package rabbittest

import (
	"net/url"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// Proxy returns the host as it is seen through a proxy that can fail.
func (h *Host) Proxy(t *testing.T) (*rig.Proxy, *Host) {
	t.Helper()
	parsed, err := url.Parse(h.URL)
	rig.Must(t, err)
	proxy := rig.NewProxy(t, parsed.Host)
	parsed.Host = proxy.Address
	through := *h
	through.URL = parsed.String()
	return proxy, &through
}
