package triage

import (
	"cmp"
	"context"
	"slices"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
)

// Finding is a hole in a failure path, with its fix.
type Finding = driver.Finding

// Examine checks a broker's settings for ways to lose or loop a message, and changes
// nothing. A broker that has no such settings has no findings.
func Examine(ctx context.Context, broker *brokers.Broker) ([]Finding, error) {
	examiner, ok := broker.Driver().(driver.Examiner)
	if !ok {
		return nil, nil
	}
	findings, err := examiner.Examine(ctx)
	SortFindings(findings)
	return findings, err
}

// SortFindings puts errors first, then warnings, then notes, and each in the order of their subjects.
func SortFindings(findings []Finding) {
	rank := map[driver.Severity]int{driver.SeverityWarning: 1, driver.SeverityNote: 2}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(rank[a.Severity], rank[b.Severity]), cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Check, b.Check))
	})
}
