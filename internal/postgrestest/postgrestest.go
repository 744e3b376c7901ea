// Package postgrestest gives tests their own databases on a real PostgreSQL.
package postgrestest

import (
	"context"
	"database/sql"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // The driver "pgx".

	"github.com/tailrace-go/tailrace/internal/rig"
)

// URL returns a new, empty database on the server that `make test` starts, and drops it when the test ends.
func URL(t *testing.T) string {
	t.Helper()
	server := ServerIn(t, rig.Brokers(t, "PostgreSQL"))
	name := strings.ReplaceAll(rig.Topic(), "-", "_")
	Exec(t, server, `CREATE DATABASE `+name)
	t.Cleanup(func() { Exec(t, server, `DROP DATABASE `+name+` WITH (FORCE)`) })
	return Edit(t, server, func(u *url.URL) { u.Path = name })
}

// ServerIn returns the URL of the server in a folder of scripts/broker.
func ServerIn(t *testing.T, dir string) string {
	t.Helper()
	return rig.ReadLine(t, filepath.Join(dir, "postgres", "url"))
}

// Edit returns a changed URL.
func Edit(t *testing.T, database string, change func(*url.URL)) string {
	t.Helper()
	u, err := url.Parse(database)
	rig.Must(t, err)
	change(u)
	return u.String()
}

// Proxy returns a proxy to a database, and the URL that goes through it.
func Proxy(t *testing.T, database string) (proxy *rig.Proxy, proxied string) {
	t.Helper()
	proxied = Edit(t, database, func(u *url.URL) {
		proxy = rig.NewProxy(t, u.Host)
		u.Host = proxy.Address
	})
	return proxy, proxied
}

// DB opens a database until the test ends.
func DB(t *testing.T, database string) *sql.DB {
	t.Helper()
	db, err := sql.Open("pgx", database)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, db.Close()) })
	return db
}

// Exec runs one statement with arguments, or several without, on a connection of its own.
func Exec(t *testing.T, database, script string, args ...any) {
	t.Helper()
	db, err := sql.Open("pgx", database)
	rig.Must(t, err)
	defer db.Close()
	_, err = db.ExecContext(context.WithoutCancel(t.Context()), script, args...)
	rig.Must(t, err)
}
