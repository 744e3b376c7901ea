package rabbittest

import (
	"net/url"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// Proxy returns the host as it is seen through a proxy that can fail, and that
// balances between it and the other nodes of its cluster.
func (h *Host) Proxy(t *testing.T, others ...*Host) (*rig.Proxy, *Host) {
	t.Helper()
	var parsed *url.URL
	var upstreams []string
	for _, node := range append(others, h) {
		var err error
		parsed, err = url.Parse(node.URL)
		rig.Must(t, err)
		upstreams = append(upstreams, parsed.Host)
	}
	proxy := rig.NewProxy(t, upstreams...)
	parsed.Host = proxy.Address
	through := *h
	through.URL = parsed.String()
	return proxy, through.With("management=off") // The default address would be 10000 above the proxy's port.
}
