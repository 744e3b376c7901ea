package console

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// User is someone who may use the console.
type User struct {
	// Name goes into the audit trail. It defaults to user@host of this process.
	Name string
	// ReadOnly users see and export letters, and change nothing.
	ReadOnly bool
}

// Anyone is a [Config.Authorize] that admits every request. Use it only behind a login of your own.
func Anyone(*http.Request) (User, error) { return User{}, nil }

// contentPolicy allows the console's own files, and nothing inline.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// guard keeps other sites from using a visitor's browser against the console.
func (c *Console) guard(r *request) error {
	header := r.w.Header()
	header.Set("Content-Security-Policy", contentPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	// With no-referrer, a form's Origin would be "null", which is all that there is to go by over plain HTTP.
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	if !c.servesHost(r.Host) { // Another site's name can be pointed at this address.
		return refuse(http.StatusMisdirectedRequest, "Unknown host",
			"The console does not answer to this host name. Add it with --allow-host, or to Config.Hosts.")
	}
	if err := c.origins.Check(r.Request); err != nil {
		return refuse(http.StatusForbidden, "Sent by another site", "The console takes changes only from its own pages.")
	}
	return nil
}

func hostname(host string) string { return strings.ToLower((&url.URL{Host: host}).Hostname()) }

func (c *Console) servesHost(host string) bool {
	name := hostname(host)
	address, _ := netip.ParseAddr(name) // The zero address is not loopback.
	return name == "localhost" || address.IsLoopback() ||
		slices.ContainsFunc(c.config.Hosts, func(allowed string) bool { return strings.EqualFold(strings.Trim(allowed, "[]"), name) })
}

func (c *Console) admit(r *request) error {
	if c.config.Authorize != nil {
		user, err := c.config.Authorize(r.Request)
		if err != nil {
			return refuse(http.StatusForbidden, "No access", "You are not signed in, or may not use this console.")
		}
		r.user = user
	} else if !c.hasToken(r) {
		r.w.Header().Set("WWW-Authenticate", "Bearer")
		return refuse(http.StatusUnauthorized, "Open the start-up link",
			"This console needs its token. Open the whole link that was printed when it started; each start has a new one.")
	}
	r.admitted, r.user.ReadOnly = true, r.user.ReadOnly || c.config.ReadOnly
	return nil
}

// hasToken trades a link's token for a cookie. The cookie has no Path, so the browser
// sends it only within the link's folder, wherever the console is mounted.
func (c *Console) hasToken(r *request) bool {
	digest := sha256.Sum256([]byte(c.config.Token))
	equal := func(a, b []byte) bool { return subtle.ConstantTimeCompare(a, b) == 1 }
	isToken := func(text string) bool {
		other := sha256.Sum256([]byte(text))
		return equal(other[:], digest[:])
	}
	// Consoles on one host share their cookies, whatever their ports, so each has a name of its own.
	name, value := "tailrace-"+hex.EncodeToString(digest[:4]), hex.EncodeToString(digest[4:])
	if isToken(r.URL.Query().Get("token")) {
		//nolint:gosec // On loopback there is no TLS, and some browsers would drop a secure cookie.
		http.SetCookie(r.w, &http.Cookie{Name: name, Value: value, HttpOnly: true, SameSite: http.SameSiteLaxMode, Secure: r.TLS != nil})
		return true
	}
	bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	return isToken(bearer) ||
		slices.ContainsFunc(r.CookiesNamed(name), func(cookie *http.Cookie) bool { return equal([]byte(cookie.Value), []byte(value)) })
}
