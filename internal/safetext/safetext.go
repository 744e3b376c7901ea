// Package safetext prepares text from producers, handlers and URLs for headers,
// logs and terminals.
package safetext

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// CutMarker ends text that was shortened.
const CutMarker = "…[cut]"

// Fit returns s as valid UTF-8 without NUL, in at most limit bytes.
// U+FFFD marks what was cleaned, and a suffix marks a cut.
func Fit(s string, limit int) string {
	cut := len(s) > limit
	if cut {
		s = s[:max(limit, 0)]
	}
	s = strings.ReplaceAll(strings.ToValidUTF8(s, "\uFFFD"), "\x00", "\uFFFD")
	if !cut && len(s) <= limit {
		return s
	}
	end := min(len(s), limit-len(CutMarker))
	if end < 0 {
		return ""
	}
	for end < len(s) && !utf8.RuneStart(s[end]) {
		end--
	}
	return s[:end] + CutMarker
}

// Line escapes everything in s that a terminal would act on, line breaks included.
func Line(s string) string { return escape(s, "") }

// Block is Line for text that keeps its line breaks and tabs.
func Block(s string) string { return escape(s, "\n\t") }

func escape(s, keep string) string {
	var out strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		invalid := r == utf8.RuneError && size == 1
		if !invalid && (unicode.IsGraphic(r) || strings.ContainsRune(keep, r)) {
			out.WriteString(s[:size])
		} else {
			quoted := strconv.Quote(s[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[size:]
	}
	return out.String()
}

var (
	// Greedy up to the last @, because people paste passwords unescaped.
	urlPassword   = regexp.MustCompile(`(://[^\s:/@]*:)\S*@`)
	portAndPath   = regexp.MustCompile(`^://[^:]*:[0-9]+[/?]`)
	mysqlPassword = regexp.MustCompile(`([^\s:]:)\S*(@(?:tcp|unix)\()`)
	namedPassword = regexp.MustCompile(`(?i)((?:password|passwd|pwd|secret|token)"?\s*=\s*|"password"\s*:\s*)("[^"]*"|'[^']*'|[^\s&;,]+)`)
)

// WithoutPasswords masks the passwords of URLs and connection strings in s.
func WithoutPasswords(s string) string {
	if strings.Contains(s, "://") {
		s = urlPassword.ReplaceAllStringFunc(s, func(match string) string {
			if portAndPath.MatchString(match) { // The @ is in the path.
				return match
			}
			return urlPassword.ReplaceAllString(match, "${1}xxxxx@")
		})
	}
	if strings.Contains(s, "@") {
		s = mysqlPassword.ReplaceAllString(s, "${1}xxxxx${2}")
	}
	if strings.ContainsAny(s, `="`) {
		s = namedPassword.ReplaceAllString(s, "${1}xxxxx")
	}
	return s
}

// WithoutPayload masks payload where an error text quotes it, raw or as %q does.
// A quotation that is not whole ends the text, since its extent is unknown.
func WithoutPayload(s string, payload []byte) string {
	const (
		shortest = 6 // anything shorter matches by chance
		opening  = 16
		mask     = "[payload]"
	)
	if len(payload) < shortest {
		return s
	}
	raw := string(payload[:min(len(payload), max(len(s), opening))])
	quoted := strconv.Quote(raw)
	for _, form := range []string{raw, quoted[1 : len(quoted)-1]} {
		s = strings.ReplaceAll(s, form, mask)
		if at := strings.Index(s, form[:min(len(form), opening)]); at >= 0 {
			s = s[:at] + mask
		}
	}
	return s
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_.,:/@%+-][A-Za-z0-9_.,:/@%+=-]*$`)

// ShellWord quotes s as one argument of a command that a person may paste.
func ShellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(Line(s), "'", `'\''`) + "'"
}

// terminalControls are the ones that JSON lets through unescaped.
var terminalControls = regexp.MustCompile(`[\x{7f}-\x{9f}\x{202a}-\x{202e}\x{2066}-\x{2069}]`)

// JSON escapes what a terminal would act on in encoded JSON, which keeps its meaning.
func JSON(encoded []byte) []byte {
	// Each of them starts with one of these bytes.
	if bytes.IndexByte(encoded, 0x7f) < 0 && bytes.IndexByte(encoded, 0xc2) < 0 && bytes.IndexByte(encoded, 0xe2) < 0 {
		return encoded
	}
	return terminalControls.ReplaceAllFunc(encoded, func(control []byte) []byte {
		r, _ := utf8.DecodeRune(control)
		return fmt.Appendf(nil, `\u%04x`, r)
	})
}

// Command returns a line that runs one of tailrace's commands, for a POSIX shell.
func Command(name string, arguments []string, flags ...string) string {
	words := slices.Concat(arguments, flags)
	if slices.ContainsFunc(arguments, func(word string) bool { return strings.HasPrefix(word, "-") }) { // It must not pass for a flag.
		words = slices.Concat(flags, []string{"--"}, arguments)
	}
	for i, word := range words {
		words[i] = ShellWord(word)
	}
	return "tailrace " + name + " " + strings.Join(words, " ")
}
