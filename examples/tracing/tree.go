package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

// treePrinter stands in for a tracing backend. It prints every trace at shutdown.
type treePrinter struct{ spans []sdktrace.ReadOnlySpan }

func (p *treePrinter) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	p.spans = append(p.spans, spans...)
	return nil
}

func (p *treePrinter) Shutdown(context.Context) error {
	slices.SortFunc(p.spans, func(a, b sdktrace.ReadOnlySpan) int { return a.StartTime().Compare(b.StartTime()) })
	for _, root := range p.childrenOf(trace.SpanID{}) {
		fmt.Printf("\ntrace %s", root.SpanContext().TraceID())
		for _, link := range root.Links() {
			fmt.Printf(", linked to trace %s", link.SpanContext.TraceID())
		}
		fmt.Println()
		p.print(root, root.StartTime(), "", "")
	}
	return nil
}

func (p *treePrinter) childrenOf(parent trace.SpanID) []sdktrace.ReadOnlySpan {
	return slices.DeleteFunc(slices.Clone(p.spans), func(span sdktrace.ReadOnlySpan) bool { return span.Parent().SpanID() != parent })
}

func (p *treePrinter) print(span sdktrace.ReadOnlySpan, began time.Time, branch, trunk string) {
	var line strings.Builder
	fmt.Fprintf(&line, "%5dms  %s%s ", span.StartTime().Sub(began).Milliseconds(), branch, span.Name())
	for _, attribute := range span.Attributes() {
		switch name := strings.TrimPrefix(string(attribute.Key), "tailrace."); name {
		case "attempt", "outcome", "reason", "business_id":
			fmt.Fprintf(&line, " %s=%s", name, attribute.Value.String())
		case "retry.wait":
			fmt.Fprintf(&line, " wait=%.2fs", attribute.Value.AsFloat64())
		}
	}
	if failure := span.Status().Description; failure != "" {
		fmt.Fprint(&line, "  ✗ ", failure)
	}
	fmt.Println(strings.TrimRight(line.String(), " "))

	children := p.childrenOf(span.SpanContext().SpanID())
	for i, child := range children {
		if i < len(children)-1 {
			p.print(child, began, trunk+"├─ ", trunk+"│  ")
		} else {
			p.print(child, began, trunk+"└─ ", trunk+"   ")
		}
	}
}
