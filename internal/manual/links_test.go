package manual_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/internal/manual"
)

var (
	link        = regexp.MustCompile(`\]\(([^)\s]+)|(?:src|srcset|href)="([^"]+)"|^\[[^]]+\]: (\S+)`)
	heading     = regexp.MustCompile(`^#+ +(.+)`)
	notInAnchor = regexp.MustCompile(`\]\([^)]*\)|[^\pL\pN _-]`)
)

// anchors names a page's headings as GitHub does.
func anchors(page manual.Page) (names []string) {
	seen := map[string]int{}
	for _, line := range page.Prose {
		if match := heading.FindStringSubmatch(line); match != nil {
			name := strings.ReplaceAll(strings.ToLower(notInAnchor.ReplaceAllString(match[1], "")), " ", "-")
			if seen[name]++; seen[name] > 1 {
				name = fmt.Sprintf("%s-%d", name, seen[name]-1)
			}
			names = append(names, name)
		}
	}
	return names
}

func brokenLinks(pages []manual.Page) (problems []string) {
	headings := map[string][]string{}
	for _, page := range pages {
		headings[page.Path] = anchors(page)
	}
	for _, page := range pages {
		for i, line := range page.Prose {
			for _, match := range link.FindAllStringSubmatch(manual.CodeSpan.ReplaceAllString(line, "code"), -1) {
				target := cmp.Or(match[1:]...)
				if strings.Contains(target, "://") {
					continue
				}
				file, anchor, _ := strings.Cut(target, "#")
				file = filepath.Join(filepath.Dir(page.Path), cmp.Or(file, filepath.Base(page.Path)))
				if _, err := os.Stat(file); err != nil || anchor != "" && !slices.Contains(headings[file], anchor) {
					problems = append(problems, fmt.Sprintf("%s:%d: %s leads nowhere", page.Path, i+1, target))
				}
			}
		}
	}
	return problems
}

func TestLinksResolve(t *testing.T) {
	for _, problem := range brokenLinks(manual.Pages(t)) {
		t.Error(problem)
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	page := manual.Parse("manual.go", "\uFEFF# What `it` does, now\r\n[a](#what-it-does-now) [b](testdata) `f[0](x)`\n[c](#gone)\n![d](gone.png)\n")
	want := []string{"manual.go:3: #gone leads nowhere", "manual.go:4: gone.png leads nowhere"}
	if got := brokenLinks([]manual.Page{page}); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
