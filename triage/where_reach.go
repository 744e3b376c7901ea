package triage

import (
	"bytes"
	"encoding/json"
	"strings"
	"unicode/utf8"

	"github.com/expr-lang/expr/ast"
	"github.com/expr-lang/expr/parser"
	"github.com/tidwall/gjson"

	"github.com/tailrace-go/tailrace/deadletter"
)

// reach is the part of a value that a condition can see: all of it, or some of its
// fields. Preparing values is what a condition costs, so the rest is left out. nil is nothing.
type reach struct {
	whole  bool
	fields map[string]*reach
}

// reachOf takes a condition that compiles.
func reachOf(condition string) *reach {
	finder := reachFinder{scope: &reach{}, ends: map[ast.Node]*reach{}}
	tree, err := parser.Parse(condition)
	if err != nil {
		return &reach{whole: true}
	}
	ast.Walk(&tree.Node, finder)
	for _, end := range finder.ends {
		end.whole = true
	}
	finder.scope.whole = finder.scope.fields["$env"] != nil
	return finder.scope
}

// reachFinder follows chains such as payload.customer.id, which it meets from the inside out.
type reachFinder struct {
	scope *reach
	ends  map[ast.Node]*reach
}

func (f reachFinder) Visit(node *ast.Node) {
	switch n := (*node).(type) {
	case *ast.IdentifierNode:
		f.ends[n] = f.scope.add(n.Value)
	case *ast.MemberNode:
		if name, isFixed := n.Property.(*ast.StringNode); isFixed && !n.Method && f.ends[n.Node] != nil {
			f.ends[n] = f.ends[n.Node].add(name.Value)
			delete(f.ends, n.Node)
		}
	}
}

func (r *reach) add(name string) *reach {
	if r.fields == nil {
		r.fields = map[string]*reach{}
	}
	if r.fields[name] == nil {
		r.fields[name] = &reach{}
	}
	return r.fields[name]
}

func (r *reach) field(name string) *reach {
	if r.whole {
		return r
	}
	return r.fields[name]
}

func (r *reach) ofHeaders(lists ...deadletter.Headers) map[string]any {
	plain := map[string]any{}
	for _, headers := range lists {
		for _, header := range headers {
			if r.field(header.Name) != nil {
				plain[header.Name] = plainValue(header.Value)
			}
		}
	}
	return plain
}

// ofPayload returns nil unless it is JSON.
func (r *reach) ofPayload(payload []byte) any {
	// gjson recurses without a limit, and keeps invalid UTF-8 that the decoder replaces.
	const shallow = 10_000
	text := bytes.TrimPrefix(payload, byteOrderMark)
	if r.whole || !utf8.Valid(text) {
		return plainValue(decodeJSON(payload))
	}
	if len(text) <= shallow && !gjson.ValidBytes(text) || len(text) > shallow && !json.Valid(text) {
		return nil
	}
	return r.ofJSON(gjson.ParseBytes(text))
}

func (r *reach) ofJSON(value gjson.Result) any {
	switch {
	case value.Type == gjson.Number:
		return plainValue(json.Number(value.Raw))
	case value.Type != gjson.JSON && !strings.Contains(value.Raw, `\`):
		return value.Value()
	case r.whole || !value.IsObject():
		return plainValue(decodeJSON([]byte(value.Raw)))
	}
	object := map[string]any{}
	value.ForEach(func(name, field gjson.Result) bool {
		if inner := r.fields[name.Str]; inner != nil {
			object[name.Str] = inner.ofJSON(field)
		}
		return true
	})
	return object
}
