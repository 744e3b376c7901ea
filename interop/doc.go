// Package interop checks the tailrace command against dead letters that real
// Java frameworks write. `make interop` builds the programs and runs the test.
package interop
