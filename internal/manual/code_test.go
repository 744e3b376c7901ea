package manual_test

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/internal/manual"
)

const assumedFile = "testdata/assumed.go"

var (
	importDecl = regexp.MustCompile(`(?ms)^import (\(.*?^\)|[^\n]*)$`)
	funcOrType = regexp.MustCompile(`(?ms)^(func|type) ([^\n]*[^{\n]|.*?^})$`)
	// A fragment may end before it uses what it declares.
	unused = regexp.MustCompile(`declared and not used|imported (as \w+ )?and not used|\((value|variable) of .*\) is not used`)
)

// checker type-checks the Go blocks of a page as one package, beside assumedFile.
type checker struct {
	files   *token.FileSet
	assumed *ast.File
	imports string
}

// parse takes a whole file, or else imports, functions and types with either statements or a Route's fields.
func (c *checker) parse(path string, block manual.Block) (*ast.File, error) {
	at := func(offset int) string {
		return fmt.Sprintf("\n//line %s:%d\n", path, block.Line+strings.Count(block.Code[:offset], "\n"))
	}
	if strings.HasPrefix(block.Code, "package ") {
		file, err := parser.ParseFile(c.files, "", at(0)+block.Code, 0)
		file.Name = c.assumed.Name
		return file, err
	}
	rest := block.Code
	hoist := func(pattern *regexp.Regexp) (hoisted string) {
		for _, span := range pattern.FindAllStringIndex(block.Code, -1) {
			hoisted += at(span[0]) + block.Code[span[0]:span[1]]
		}
		rest = pattern.ReplaceAllStringFunc(rest, func(s string) string { return strings.Repeat("\n", strings.Count(s, "\n")) })
		return hoisted
	}
	head := "package assumed" + hoist(importDecl) + "\n//line " + assumedFile + ":1\n" + c.imports + hoist(funcOrType)
	if strings.HasSuffix(strings.TrimSpace(rest), ",") {
		return parser.ParseFile(c.files, "", head+"\nvar _ = router.Route{"+at(0)+rest+"}", 0)
	}
	return parser.ParseFile(c.files, "", head+"\nfunc _() error {"+at(0)+rest+"return nil }", 0)
}

// importer compiles all that the files import, with one go command.
func (c *checker) importer(t *testing.T, files []*ast.File) types.Importer {
	t.Helper()
	args := []string{"list", "-e", "-export", "-f", "{{.ImportPath}} {{.Export}}"}
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race") // That is what the build cache holds.
	}
	for _, file := range files {
		for _, spec := range file.Imports {
			if path := strings.Trim(spec.Path.Value, `"`); !slices.Contains(args, path) {
				args = append(args, path)
			}
		}
	}
	list := exec.CommandContext(t.Context(), "go", args...)
	list.Stderr = t.Output()
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	return importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
}

// compile returns the errors of each page, and under assumedFile that file's own.
func compile(t *testing.T, pages []manual.Page) map[string][]error {
	t.Helper()
	source, err := os.ReadFile(assumedFile)
	if err != nil {
		t.Fatal(err)
	}
	c := checker{files: token.NewFileSet(), imports: importDecl.FindString(string(source))}
	if c.assumed, err = parser.ParseFile(c.files, assumedFile, source, 0); err != nil {
		t.Fatal(err)
	}
	problems, packages, all := map[string][]error{}, map[string][]*ast.File{assumedFile: nil}, []*ast.File{c.assumed}
	for _, page := range pages {
		for _, block := range page.Blocks {
			if block.Language != "go" {
				continue
			}
			if file, err := c.parse(page.Path, block); err != nil {
				problems[page.Path] = append(problems[page.Path], err)
			} else {
				packages[page.Path], all = append(packages[page.Path], file), append(all, file)
			}
		}
	}
	config := types.Config{Importer: c.importer(t, all)}
	for path, files := range packages {
		config.Error = func(err error) {
			// What a page declares or imports wins, and leaves its error in assumedFile.
			if text := err.Error(); strings.HasPrefix(text, path) && !unused.MatchString(text) && !strings.Contains(text, "other declaration of") {
				problems[path] = append(problems[path], err)
			}
		}
		_, _ = config.Check(path, c.files, append(files, c.assumed), nil) // Error has had them all.
	}
	return problems
}

func TestGoBlocksCompile(t *testing.T) {
	mistakes := []string{
		"broker.Publsh(\"orders\")",
		"router.Route{Topik: \"orders\"}",
		"Concurrency: \"many\",",
		"func f() { nobody() }",
		"import _ \"github.com/tailrace-go/tailrace/brokers/gone\"",
		"if err {",
		"package main\n\nfunc main() { router.New(nil, router.Config{}) }",
	}
	pages := manual.Pages(t)
	for i, code := range mistakes {
		pages = append(pages, manual.Parse(fmt.Sprintf("mistake%d.md", i), "```go\n"+code+"\n```\n"))
	}
	problems := compile(t, pages)
	for i, code := range mistakes {
		path := fmt.Sprintf("mistake%d.md", i)
		if len(problems[path]) == 0 {
			t.Errorf("no mistake was found in %q", code)
		}
		delete(problems, path)
	}
	for _, errs := range problems {
		for _, err := range errs {
			t.Error(err)
		}
	}
	if t.Failed() {
		t.Log("The names that a fragment may take for granted are in internal/manual/" + assumedFile)
	}
}
