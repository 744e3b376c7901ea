package console_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage/console"
)

const token = "0123456789abcdef"

var (
	everyPage   = []string{"", "queue?queue=orders.dlq", "letter?queue=orders.dlq&id=order-1", "find?q=order-1", "audit", "doctor", "export?queue=orders.dlq"}
	everyChange = []string{"plan", "run", "cancel", "pause", "copy"}
)

func TestInvalidConfig(t *testing.T) {
	broker := ordersInMemory(t, 0)
	for cause, config := range map[string]console.Config{
		"neither Authorize nor Token": {},
		"both set":                    {Authorize: console.Anyone, Token: token},
		"at least 16":                 {Token: "secret"},
		"must start with http":        {Token: token, TraceURL: "javascript:alert('{trace_id}')"},
		"hold {trace_id}":             {Token: token, TraceURL: "https://jaeger.example.com/trace/"},
		`"ops.example.com:443"`:       {Token: token, Hosts: []string{"ops.example.com:443"}},
		`"https://ops.example.com"`:   {Token: token, Hosts: []string{"https://ops.example.com"}},
		"MaxSnapshotBytes":            {Token: token, MaxSnapshotBytes: -1},
	} {
		_, err := console.New(broker, config)
		rig.ErrorHas(t, err, cause)
	}
}

func TestToken(t *testing.T) {
	broker := observe(ordersInMemory(t, 2))
	v := visit(t, broker.broker(), console.Config{Token: token})
	for _, stranger := range []*visitor{v, v.with("Authorization", "Bearer "+token[1:]), v.with("Cookie", "tailrace="+token)} {
		for _, page := range append(everyPage, "?token=", "?token=wrong") {
			stranger.get(page).is(http.StatusUnauthorized).lacks("order", "memory:")
		}
		for _, page := range everyChange {
			stranger.post(page, "queue", "orders.dlq", "action", "replay").is(http.StatusUnauthorized)
		}
	}
	rig.Equal(t, "scans for strangers", broker.scans.Load(), 0)

	cookie, err := http.ParseSetCookie(v.get("?token=" + token).is(http.StatusOK).lacks(token).Header().Get("Set-Cookie"))
	rig.Must(t, err)
	rig.Equal(t, "HttpOnly, and kept to the link's folder", cookie.HttpOnly && cookie.Path == "", true)
	v.with("Cookie", cookie.Name+"="+cookie.Value).letters().says("order-1")
	v.with("Cookie", cookie.Name+"=0").get("").is(http.StatusUnauthorized)
	v.with("Authorization", "Bearer "+token).letters().says("order-1")
}

func byHeader(r *http.Request) (console.User, error) {
	name := r.Header.Get("User")
	if name == "" {
		return console.User{}, errors.New("the session store at 10.0.0.9 knows no such session")
	}
	return console.User{Name: name, ReadOnly: name == "guest"}, nil
}

func TestAuthorize(t *testing.T) {
	broker := ordersInMemory(t, 2)
	v := visit(t, broker, console.Config{Authorize: byHeader})
	for _, page := range everyPage {
		v.get(page).is(http.StatusForbidden).lacks("order", "10.0.0.9")
	}
	id, _ := v.with("User", "first").plan("replay")
	v.with("User", "second").post("run", "id", id).is(http.StatusForbidden)
	v.with("User", "guest").post("cancel", "id", id).is(http.StatusForbidden)
	rig.Equal(t, "parked", parked(t, broker), 2)
	v.with("User", "first").run(id).says("Replayed 2 letters")
	v.with("User", "guest").open("audit").says("replayed 2, left 0 first")
}

func TestReadOnly(t *testing.T) {
	broker := ordersInMemory(t, 2)
	v := visit(t, broker, console.Config{ReadOnly: true})
	for _, page := range everyPage {
		v.open(page).is(http.StatusOK).lacks("Replay…", "Discard…", "Edit…", `action="pause"`, `type="checkbox"`)
	}
	for _, page := range everyChange {
		v.post(page, "queue", "orders.dlq", "action", "discard", "subscription", "orders", "paused", "true").is(http.StatusForbidden).says("Read-only")
	}
	v.get("edit?queue=orders.dlq&id=order-1").is(http.StatusForbidden)
	v.post("refresh", "queue", "orders.dlq").is(http.StatusSeeOther)
}

func TestOtherSitesAreRefused(t *testing.T) {
	broker := ordersInMemory(t, 2)
	v := visit(t, broker, console.Config{Hosts: []string{"Ops.example.com"}})
	for _, host := range []string{"other.example", "localhost.other.example", "127.0.0.1.other.example:80", "ops.example.com.other.example"} {
		v.with("Host", host).get("").is(http.StatusMisdirectedRequest).lacks("orders")
	}
	for _, host := range []string{"ops.example.com", "OPS.example.com:8443", "localhost:7433", "127.0.0.1:1", "[::1]:7433"} {
		v.with("Host", host).get("").is(http.StatusOK)
	}

	id, _ := v.plan("replay")
	for _, other := range []*visitor{
		v.with("Sec-Fetch-Site", "cross-site"), v.with("Sec-Fetch-Site", "same-site"),
		v.with("Origin", "https://other.example"), v.with("Origin", "http://localhost:3000"), v.with("Origin", "null"),
	} {
		for _, page := range append(everyChange, "refresh") {
			other.post(page, "id", id).is(http.StatusForbidden).says("another site")
		}
	}
	for _, page := range everyChange { // A link can be followed from anywhere.
		v.get(page + "?id=" + id).is(http.StatusNotFound)
	}
	rig.Equal(t, "parked", parked(t, broker), 2)
	v.with("Origin", "http://localhost").run(id).says("Replayed 2 letters")
}

func TestEveryResponseHasAStrictPolicy(t *testing.T) {
	v := visit(t, ordersInMemory(t, 2), console.Config{})
	for _, page := range append(everyPage, "nowhere", "console.js", "logo.svg") {
		header := v.open(page).Header()
		policy := header.Get("Content-Security-Policy")
		if !strings.HasPrefix(policy, "default-src 'none'") || !strings.Contains(policy, "frame-ancestors 'none'") || strings.Contains(policy, "unsafe") {
			t.Errorf("%q has the policy %q", page, policy)
		}
		rig.Equal(t, "sniffing", header.Get("X-Content-Type-Options"), "nosniff")
	}
	rig.Equal(t, "caching", v.letters().Header().Get("Cache-Control"), "no-store")
}

func TestMounting(t *testing.T) {
	v := visit(t, ordersInMemory(t, 2), console.Config{})
	mux := http.NewServeMux()
	mux.Handle("/whole/path/", v.handler)
	mux.Handle("/stripped/", http.StripPrefix("/stripped", v.handler))
	mux.Handle("/stripped", http.StripPrefix("/stripped", v.handler))
	mux.Handle("/slash/", http.StripPrefix("/slash/", v.handler))
	v.handler = mux
	for _, folder := range []string{"whole/path/", "stripped/", "slash/"} {
		v.open(folder).says("2 parked").lacks(`href="/`, `src="/`, `action="/`, `hx-get="/`)
		v.open(folder+"queue?queue=orders.dlq").says("order-1").lacks(`href="/`, `action="/`, `hx-get="/`)
		v.get(folder + "base.css").is(http.StatusOK)
	}
	rig.Equal(t, "without the slash", v.get("stripped").Header().Get("Location"), "./stripped/")
	rig.Equal(t, "with a token", v.get("stripped?token=x").Header().Get("Location"), "./stripped/?token=x")
}

func TestOnlyListedQueuesAreOpened(t *testing.T) {
	broker := ordersInMemory(t, 2)
	rig.Park(t, broker, "payroll", order(7))
	all := visit(t, broker, console.Config{})
	id, _ := all.plan("replay", "id", "order-0")
	all.run(id)
	for _, queue := range []string{"orders", "orders.audit-trail", "missing.dlq", ""} {
		all.get("queue?queue=" + queue).is(http.StatusNotFound)
		all.post("plan", "queue", queue, "action", "discard").is(http.StatusNotFound)
	}
	all.open("find?q=order-7").says("payroll.dlq")

	some := visit(t, broker, console.Config{Queues: []string{"orders.dlq"}})
	some.open("").says("orders.dlq").lacks("payroll")
	some.open("find?q=order-7").says("No letter or change")
	some.open("audit").says("replayed 1")
	for _, page := range []string{"queue", "letter", "export", "audit", "edit"} {
		some.get(page + "?queue=payroll.dlq&id=order-7").is(http.StatusNotFound)
	}
}
