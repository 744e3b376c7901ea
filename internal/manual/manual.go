// Package manual reads the project's Markdown, for the tests that keep it true.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Root is the repository, as a package in internal/ sees it.
const Root = "../.."

// Page is a Markdown file.
type Page struct {
	Path   string
	Blocks []Block
	// Prose has every line of the file, with those of fenced blocks left empty.
	Prose []string
}

// Block is fenced code, without the indentation of its fence.
type Block struct {
	Language string
	// Line is the number of the code's first line.
	Line int
	Code string
}

// CodeSpan matches inline code, and captures what is between the quotes.
var CodeSpan = regexp.MustCompile("`([^`]+)`")

// Pages reads the Markdown in the repository's root and in docs.
func Pages(t *testing.T) (pages []Page) {
	t.Helper()
	for _, folder := range []string{Root, Root + "/docs"} {
		paths, err := filepath.Glob(filepath.Join(folder, "*.md"))
		if err != nil || len(paths) == 0 {
			t.Fatalf("no Markdown in %s (%v)", folder, err)
		}
		for _, path := range paths {
			text, err := os.ReadFile(path) //nolint:gosec // It is the project's own.
			if err != nil {
				t.Fatal(err)
			}
			pages = append(pages, Parse(path, string(text)))
		}
	}
	return pages
}

// Parse separates a page's code from its prose.
func Parse(path, text string) Page {
	page := Page{Path: path, Prose: strings.Split(strings.ReplaceAll(strings.TrimPrefix(text, "\uFEFF"), "\r\n", "\n"), "\n")}
	var block *Block
	var blockIndent string
	for i, line := range page.Prose {
		indent, language, fenced := strings.Cut(line, "```")
		switch fenced = fenced && strings.TrimSpace(indent) == ""; {
		case block == nil && !fenced:
			continue
		case block == nil:
			page.Blocks = append(page.Blocks, Block{Language: strings.TrimSpace(language), Line: i + 2})
			block, blockIndent = &page.Blocks[len(page.Blocks)-1], indent
		case fenced:
			block = nil
		default:
			block.Code += strings.TrimPrefix(line, blockIndent) + "\n"
		}
		page.Prose[i] = ""
	}
	return page
}
