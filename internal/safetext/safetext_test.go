package safetext_test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

func TestFitAndLineTameAnyBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.String().Draw(t, "valid") + string(rapid.SliceOf(rapid.Byte()).Draw(t, "bytes"))
		limit := rapid.IntRange(-5, 60).Draw(t, "limit")
		if fit := safetext.Fit(text, limit); len(fit) > max(limit, 0) || !utf8.ValidString(fit) || strings.Contains(fit, "\x00") {
			t.Fatalf("Fit gave %q", fit)
		}
		if line := safetext.Line(text); !utf8.ValidString(line) || strings.ContainsFunc(line, unicode.IsControl) {
			t.Fatalf("Line gave %q", line)
		}
	})
}

func TestTextThatIsSafeIsKept(t *testing.T) {
	const text = `naïve "日本" \ ok`
	rig.Equal(t, "Fit", safetext.Fit(text, len(text)), text)
	rig.Equal(t, "Line", safetext.Line(text+"\x1b[2J\u202e\n"), text+`\x1b[2J\u202e\n`)
	rig.Equal(t, "Block", safetext.Block("a\n\tb\r"), "a\n\tb\\r")
}

func TestWithoutPasswords(t *testing.T) {
	for text, want := range map[string]string{
		"dial postgres://app:s3cret@db/x failed":   "dial postgres://app:xxxxx@db/x failed",
		"amqp://app:p@ss/w#rd@host":                "amqp://app:xxxxx@host",
		"open app:s3cret@tcp(db:3306)/shop":        "open app:xxxxx@tcp(db:3306)/shop",
		"http://users:8080/bob@example.com":        "http://users:8080/bob@example.com",
		"redis://:s3cret@host":                     "redis://:xxxxx@host",
		"host=db password='a b' user=app":          "host=db password=xxxxx user=app",
		"GET /x?access_token=abc&y=1":              "GET /x?access_token=xxxxx&y=1",
		`bad login {"password": "s3cret"}`:         `bad login {"password": xxxxx}`,
		"GET http://host:8080/a: mail bob@example": "GET http://host:8080/a: mail bob@example",
	} {
		rig.Equal(t, text, safetext.WithoutPasswords(text), want)
	}
}

func TestWithoutPayload(t *testing.T) {
	payload := []byte(`{"card":"4111111111111111","name":"A. Customer"}`)
	for text, want := range map[string]string{
		fmt.Sprintf("bad order %s: oops", payload):    "bad order [payload]: oops",
		fmt.Sprintf("bad order %q: oops", payload):    `bad order "[payload]": oops`,
		fmt.Sprintf("bad order %.30s: oops", payload): "bad order [payload]",
		"card declined": "card declined",
	} {
		rig.Equal(t, text, safetext.WithoutPayload(text, payload), want)
	}
}

func TestShellWordStaysOneWord(t *testing.T) {
	for _, word := range []string{"orders.dlq", "", "a b", "it's", "$(echo no)`echo no`;*", `^a\.b$`} {
		echoed, err := exec.CommandContext(t.Context(), "sh", "-c", "printf %s "+safetext.ShellWord(word)).Output()
		rig.Must(t, err)
		rig.Equal(t, "the shell's argument", string(echoed), word)
	}
}
