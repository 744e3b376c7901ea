// Package chaos is a test suite: it runs services in processes of their own,
// harms them and their broker, and audits what became of every message.
// `make test` runs a short round, and `make chaos` the full one.
package chaos
