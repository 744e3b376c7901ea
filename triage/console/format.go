package console

import (
	"cmp"
	"fmt"
	"html/template"
	"net/url"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// helpers are the templates' functions. None returns markup, so html/template escapes everything.
// What producers wrote also goes through line, lines or short, which show invisible characters.
var helpers = template.FuncMap{
	"asset":   func(name string) string { return name + "?v=" + assets()[name].version },
	"link":    link,
	"line":    safetext.Line,
	"lines":   safetext.Block,
	"short":   func(limit int, text string) string { return safetext.Line(safetext.Fit(text, limit)) },
	"count":   count,
	"many":    many,
	"ago":     ago,
	"age":     func(t time.Time) string { return span(max(time.Since(t), 0)) },
	"span":    span,
	"clock":   func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") },
	"stamp":   stamp,
	"share":   share,
	"mishap":  func(reason deadletter.Reason) string { return cmp.Or(mishaps[reason], "No error was recorded") },
	"terms":   terms,
	"payload": viewPayload,
}

// field is a row of a table of names and values.
type field struct{ Name, Value string }

// reasons is the order of legends and of a chart's layers.
var reasons = deadletter.Reasons()

// mishaps stand in for the error of a letter that the broker parked.
var mishaps = map[deadletter.Reason]string{
	deadletter.Rejected:      "A consumer declined it",
	deadletter.Expired:       "Nobody picked it up in time",
	deadletter.MaxLen:        "The queue was full",
	deadletter.DeliveryLimit: "Delivered again and again, and never settled",
}

func ago(t time.Time) string {
	if time.Since(t).Abs() < 5*time.Second {
		return "just now"
	}
	return humanize.Time(t)
}

// link addresses a page, with a query of names and values.
func link(page string, query ...string) string {
	values := url.Values{}
	for i := 0; i+1 < len(query); i += 2 {
		values.Add(query[i], query[i+1])
	}
	return page + "?" + values.Encode()
}

func count(n int) string { return humanize.Comma(int64(n)) }

func many(n int, thing string) string { return count(n) + " " + english.PluralWord(n, thing, "") }

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// share is a length in an SVG.
func share(part, whole int) string {
	return strconv.FormatFloat(100*float64(part)/float64(max(whole, 1)), 'f', 2, 64) + "%"
}

// span gives a length of time in one unit.
func span(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case d < 10*time.Second:
		return humanize.FtoaWithDigits(d.Seconds(), 1) + " s"
	case d < time.Minute:
		return fmt.Sprintf("%d s", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 2*day:
		return fmt.Sprintf("%d h", d/time.Hour)
	default:
		return many(int(d/day), "day")
	}
}
