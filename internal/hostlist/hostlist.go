// Package hostlist reads a broker's URL that may list several hosts.
package hostlist

import (
	"net"
	"net/url"
	"strconv"
	"strings"
)

// Advice ends the error for a URL that Parse refuses, which must not quote it.
const Advice = "percent-encode any of / ? # % @ and space in the user name or password"

// URL is scheme://[user:password@]host:port[,host:port…][?options].
type URL struct {
	User    *url.Userinfo
	Hosts   []string
	Options url.Values
}

// Parse gives defaultPort to each host that has none.
func Parse(rawURL, scheme, defaultPort string) (_ URL, wellFormed bool) {
	rest, hasScheme := strings.CutPrefix(rawURL, scheme+"://")
	authority, rawQuery, _ := strings.Cut(rest, "?")
	at := strings.LastIndex(authority, "@")
	// A list of hosts is no URL, so they are taken out first.
	parsed, err := url.Parse(scheme + "://" + authority[:at+1] + "host")
	options, queryErr := url.ParseQuery(rawQuery)
	if !hasScheme || err != nil || queryErr != nil || parsed.Host != "host" || strings.Contains(rawQuery, "@") {
		return URL{}, false
	}
	var hosts []string
	for address := range strings.SplitSeq(strings.TrimSuffix(authority[at+1:], "/"), ",") {
		if address = strings.TrimSpace(address); !strings.Contains(address, ":") {
			address += ":" + defaultPort
		}
		host, port, err := net.SplitHostPort(address)
		if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || host == "" || strings.ContainsAny(host, "/ ") {
			return URL{}, false
		}
		hosts = append(hosts, address)
	}
	return URL{parsed.User, hosts, options}, true
}
