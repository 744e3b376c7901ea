// Package postgres is the adapter for PostgreSQL, opened with a postgres:// or
// postgresql:// URL, which takes pgx's options. It keeps queues in tables.
//
// The first subscription creates the tables, in the first schema of the search
// path. With [InTx] or [InSQLTx] a message is published together with the
// caller's own changes, or not at all. docs/postgres.md has the schema, the
// permissions that it needs, and the limits.
package postgres

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

func init() {
	brokers.Register("postgres", Open)
	brokers.Register("postgresql", Open)
}

// Open connects to the database at a URL. ctx covers only connecting.
func Open(ctx context.Context, url string) (*brokers.Broker, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	return open(ctx, config)
}

// New returns a broker in the database of the caller's pool, which stays the
// caller's to close. The broker opens up to five connections with the pool's
// settings and hooks, beside the pool's own: handlers that use all of those must
// not keep it from renewing its leases.
func New(ctx context.Context, pool *pgxpool.Pool) (*brokers.Broker, error) {
	return open(ctx, pool.Config())
}

func open(ctx context.Context, config *pgxpool.Config) (*brokers.Broker, error) {
	server := &server{config}
	tidy := newVacuum(server)
	database := dialect
	database.Name, database.Connect, database.Watch = nameOf(config.ConnConfig), server.connect, server.listen
	database.Removed, database.Close = tidy.removed, tidy.close
	d, err := sqlqueue.Open(ctx, database)
	if err != nil {
		return nil, err
	}
	return brokers.New(d), nil
}

func nameOf(config *pgx.ConnConfig) string {
	return "postgres://" + net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port))) + "/" + url.PathEscape(config.Database)
}

// spilledPassword matches a password with a bare delimiter, whose rest would be taken for a host or a database, and be shown.
var spilledPassword = regexp.MustCompile(`^[^:@/?]*:[^@/?]*(@[^/?]*|/[^?]*|\?[^=]*)@`)

// parseURL quotes nothing of a URL that is malformed, since any part of that may be the password.
func parseURL(text string) (*pgxpool.Config, error) {
	const hint = "percent-encode any of @ : / ? # % in its password"
	_, rest, isURL := strings.Cut(text, "://")
	if !isURL {
		return nil, errors.New("a PostgreSQL URL starts with postgres://, as in postgres://user:password@host/database")
	}
	if spilledPassword.MatchString(rest) {
		return nil, errors.New("the PostgreSQL URL is malformed; " + hint)
	}
	config, err := pgxpool.ParseConfig(text)
	if failure, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		failure.ConnString = ""
		_, cause, _ := strings.Cut(failure.Error(), ": ")
		if strings.Contains(cause, "failed to parse as URL") {
			cause = "it is malformed; check its port, and " + hint
		}
		return nil, fmt.Errorf("the PostgreSQL URL is not usable: %s", cause)
	}
	return config, err
}

// InTx returns a publisher whose messages are delivered if tx commits, and
// otherwise never. tx must be on the broker's database, with its search path.
// After [brokers.ErrNoSubscription] the transaction is still usable.
func InTx(broker *brokers.Broker, tx pgx.Tx) brokers.TxPublisher {
	return sqlqueue.InTx(broker, "postgres", batcher{tx})
}

// InSQLTx is [InTx] for database/sql, with the driver github.com/jackc/pgx/v5/stdlib.
func InSQLTx(broker *brokers.Broker, tx *sql.Tx) brokers.TxPublisher {
	return sqlqueue.InTx(broker, "postgres", sqlqueue.Tx{Tx: tx})
}
