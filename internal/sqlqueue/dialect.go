// Package sqlqueue is the driver for brokers that are SQL databases. A Dialect
// supplies what differs between them.
//
// A message is a small row that changes as it is lent and returned, and a body
// that never does. A consumer owns the rows that it has claimed for as long as
// its lease exists, so deleting a lease frees them all. All times come from the
// database's clock.
package sqlqueue

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// ErrNoDatabase is what a Connector returns when it may not create one.
var ErrNoDatabase = errors.New("the database does not exist")

// Connector returns a connection whose commits are durable. Unless create is set, it changes nothing in the database.
type Connector func(ctx context.Context, create bool) (Conn, error)

// Dialect adapts the driver to one database.
type Dialect struct {
	// Name names the database for people, without credentials.
	Name    string
	Connect Connector
	// ConnectToCount, if set, gives counting a connection of its own, since that reads whole queues.
	ConnectToCount Connector
	// Close releases what the connectors hold.
	Close func() error
	// Busy reports whether an error only means that another connection was in the way.
	Busy func(error) bool
	// WriteLock is set if the database has one writer at a time. The driver then
	// writes on one connection, and otherwise on one for each kind of work.
	WriteLock *WriteLock
	// CloseTimeout bounds the wait for a stream's last commit.
	CloseTimeout time.Duration

	// Migrations take the schema from version i to version i+1.
	Migrations []string
	// SchemaExists selects whether the table tailrace_schema exists.
	SchemaExists string
	// Begin starts a transaction that will write, and BeginRead, if set, one that will not.
	Begin, BeginRead []Statement
	// Serialize, if set, waits for every other transaction that has run it to end.
	Serialize string
	// Macros expands these in every statement:
	//
	//	{now}          the time in Unix milliseconds
	//	{in $1}        tests for being among the numbers in $1, an []int64
	//	{skip locked}  locks the selected rows, and passes over those that are locked
	Macros *strings.Replacer
	// Insert returns statements that store each body in each of the queues that
	// targets selects, as (name, kind), for $1 = name. They pass those queues' names to stored.
	Insert func(targets, name string, bodies []Body, stored func(Row) error) []Statement
	// Claim returns statements that lend messages, and pass each to read as
	// (id, earlier deliveries, envelope, payload, whether that is null), in order.
	Claim func(claim Claim, read func(Row) error) []Statement

	// Changes, if set, selects a number that changes when another connection commits.
	Changes string
	// Notify, if set, tells every Watch that the queue $1 has messages, as Insert does.
	Notify string
	// Watch, if set, runs from the first lease until ctx ends. It passes on
	// notifications, and "" when it may have missed some.
	Watch func(ctx context.Context, filled func(queue string))
	// Removed, if set, is told how many messages a commit has removed. It must not block.
	Removed func(messages int)

	Checks []Check
}

func (d *Dialect) isFile() bool { return d.WriteLock != nil }

// Runner runs statements in order, in as few round trips as it can, up to the first that fails.
type Runner interface {
	Run(ctx context.Context, statements []Statement) error
}

// Conn is one connection. Closing it rolls back its transaction.
type Conn interface {
	Runner
	Close()
}

// Statement is SQL with its arguments.
type Statement struct {
	SQL  string
	Args []any
	// Read, if set, is called for each row.
	Read func(Row) error
	// Script marks several statements, without arguments or rows.
	Script bool
}

// Row is one row of a result.
type Row interface {
	Scan(destinations ...any) error
}

// Body is a message as it is stored: the payload, and JSON for the rest.
type Body struct {
	Envelope, Payload []byte
	// Delay is in milliseconds. Without one a letter is due at 0, which keeps a parking queue in the order of its ids.
	Delay int64
}

// Size is what a body counts towards [PageBytes].
func (b Body) Size() int { return len(b.Envelope) + len(b.Payload) }

// PageBytes ends a page of large messages early: the one that passes it is the last.
const PageBytes = 16 << 20

// Claim asks for the first messages of a queue that are [Free]. It gets none if its lease is gone.
type Claim struct {
	Queue string
	Lease int64
	Limit int
	// Ahead is how many milliseconds before it is due a message may be taken.
	Ahead int64
}

// Check is a finding, made for each subject that its query selects.
type Check struct {
	Query   string
	Finding driver.Finding
}
