package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestRecordReplacesRowsAndDrawsTheFastestPeer(t *testing.T) {
	const kept = "| Kafka poison | messages/s | 10.0 | bare 90.0 (0.11×); peer 20.0 (0.50×) |"
	clean := contest{"RabbitMQ clean", "messages/s", []entrant{{name: "Tailrace"}, {name: "bare"}, {name: "tuned"}, {name: "tuned with 4 subscribers"}}}
	row := clean.row([]float64{60_040, 70_000, 20_000, 40_000})
	path := filepath.Join(t.TempDir(), "page.md")
	must(publishFile(path, "Prose.\n| RabbitMQ clean | messages/s | | |\n| RabbitMQ list | letters/s | | |\n"+kept+"\n"))

	must(record(row+"\n", path))
	want := "Prose.\n| RabbitMQ clean | messages/s | 60,000 | bare 70,000 (0.86×); tuned 20,000 (3.00×); tuned with 4 subscribers 40,000 (1.50×) |\n" +
		"| RabbitMQ list | letters/s | | |\n" + kept + "\n"
	if got := string(get(os.ReadFile(path))); got != want {
		t.Errorf("the page is\n%s\nwant\n%s", got, want)
	}
	var chart struct {
		Texts []string `xml:"text"`
	}
	must(xml.Unmarshal(get(os.ReadFile(strings.TrimSuffix(path, ".md")+".svg")), &chart))
	if got, want := chart.Texts[len(chart.Texts)-6:], []string{"RabbitMQ", "clean", "1.50×", "Kafka", "poison", "0.50×"}; !slices.Equal(got, want) {
		t.Errorf("the chart says %q, want %q", got, want)
	}
}
