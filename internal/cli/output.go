package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const unknown = "unknown"

func (a *app) printJSON(value any) error {
	line, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return a.printJSONLine(line)
}

func printEach[T any](a *app, values []T) error {
	for i := range values {
		if err := a.printJSON(&values[i]); err != nil {
			return err
		}
	}
	return nil
}

// printLetterJSON is printJSON at the speed that a whole queue needs.
func (a *app) printLetterJSON(letter *deadletter.Letter) error {
	line, err := letter.AppendJSON(a.out.AvailableBuffer())
	if err != nil {
		return err
	}
	return a.printJSONLine(line)
}

func (a *app) printJSONLine(line []byte) error {
	_, _ = a.out.Write(safetext.JSON(line)) // The next write repeats its error.
	return a.out.WriteByte('\n')
}

// cell makes text fit for one cell of a table.
func cell(text string, width int) string {
	short := fmt.Sprintf("%.*s", width, text)
	if len(short) < len(text) {
		short += "…"
	}
	return cmp.Or(safetext.Line(short), "-")
}

func formatAttempts(attempts deadletter.Count) string {
	if attempts == 0 {
		return unknown
	}
	return strconv.Itoa(int(attempts))
}

func formatTime(t time.Time, layout string) string {
	if t.IsZero() {
		return unknown
	}
	return t.UTC().Format(layout)
}

func formatQueue(queue string, inferred bool) string {
	if inferred {
		return safetext.Line(queue) + " (inferred)"
	}
	return cmp.Or(safetext.Line(queue), unknown)
}

func countLetters(n int) string { return countOf(n, "letter") }

func countOf(n int, thing string) string {
	if n != 1 {
		thing += "s"
	}
	return strconv.Itoa(n) + " " + thing
}

func newTable(out io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(out, 0, 0, 2, ' ', 0) }

func indent(text string) string {
	return "  " + strings.ReplaceAll(strings.TrimRight(text, "\n"), "\n", "\n  ") + "\n"
}

// printLink says where a server is, at once, as the command goes on running.
func (a *app) printLink(link, lead string) error {
	if a.json {
		_ = a.printJSON(map[string]string{"url": link}) // Flushing reports a failure.
	} else {
		fmt.Fprintln(a.out, lead, link)
	}
	return a.out.Flush()
}
