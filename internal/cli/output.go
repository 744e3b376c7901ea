package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const unknown = "unknown"

// terminalControls are the ones that JSON lets through unescaped.
var terminalControls = regexp.MustCompile(`[\x{7f}-\x{9f}\x{202a}-\x{202e}\x{2066}-\x{2069}]`)

func (a *app) printJSON(value any) error {
	line, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if !isPlainASCII(line) {
		line = terminalControls.ReplaceAllFunc(line, func(control []byte) []byte {
			r, _ := utf8.DecodeRune(control)
			return fmt.Appendf(nil, `\u%04x`, r)
		})
	}
	_, err = a.out.Write(append(line, '\n'))
	return err
}

func isPlainASCII(text []byte) bool {
	for _, b := range text {
		if b >= 0x7f {
			return false
		}
	}
	return true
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

func countLetters(n int) string {
	if n == 1 {
		return "1 letter"
	}
	return strconv.Itoa(n) + " letters"
}

func indent(text string) string {
	return "  " + strings.ReplaceAll(strings.TrimRight(text, "\n"), "\n", "\n  ") + "\n"
}
