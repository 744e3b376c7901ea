package main

import (
	"log"
	"os"
	"strings"
)

// cellsOf returns those of a line that is one of the program's rows, or nil.
func cellsOf(line string) []string {
	cells := strings.Split(line, "|")
	if len(cells) != 6 || cells[0] != "" {
		return nil
	}
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
	}
	return cells[1:5]
}

// record puts rows in place of a page's rows with the same workload and unit, and
// draws the chart beside it from all that the page then has.
func record(rows, path string) error {
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	lines, places := strings.Split(string(page), "\n"), map[[2]string]int{}
	for i, line := range lines {
		if cells := cellsOf(line); cells != nil {
			places[[2]string(cells)] = i
		}
	}
	for row := range strings.SplitSeq(rows, "\n") {
		if cells := cellsOf(row); cells == nil {
			continue
		} else if i, found := places[[2]string(cells)]; found {
			lines[i] = row
		} else {
			log.Printf("bench: %s has no row for %q", path, cells[0])
		}
	}
	if err := publishFile(path, strings.Join(lines, "\n")); err != nil {
		return err
	}
	return publishFile(strings.TrimSuffix(path, ".md")+".svg", drawChart(barsOf(lines)))
}

func publishFile(path, content string) error {
	return os.WriteFile(path, []byte(content), 0o644) //nolint:gosec // It is part of the manual.
}
