// Package sqlqueue is the driver for brokers that are SQL databases. A Dialect
// supplies the little that differs between them.
//
// A message is a small row that changes as it is lent and returned, and a body
// that never does. A consumer owns the rows that it has claimed for as long as
// it renews its lease. All times come from the database's clock.
package sqlqueue

import (
	"context"
	"database/sql"
	"errors"
)

// ErrNoDatabase is what Dialect.Connect returns when it may not create one.
var ErrNoDatabase = errors.New("the database does not exist")

// Dialect adapts the driver to one database.
type Dialect struct {
	// Name names the database for people, without credentials.
	Name string
	// Connect returns a connection whose commits are durable. Unless create is
	// set, it changes nothing in the database.
	Connect func(ctx context.Context, create bool) (*sql.Conn, error)
	// Close releases what Connect holds.
	Close func() error
	// Busy reports whether an error only means that another process has the lock.
	Busy func(error) bool

	// Migrations take the schema from version i to version i+1.
	Migrations []string
	// SchemaExists selects whether the table tailrace_schema exists.
	SchemaExists string
	// Begin starts a transaction that will write.
	Begin string
	// Now selects the time in Unix milliseconds.
	Now string
	// Changes selects a number that changes when another connection commits.
	Changes string
	// IDs is a subquery that yields the numbers in $1, a JSON array.
	IDs string
}
