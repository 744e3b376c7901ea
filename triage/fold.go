package triage

import (
	"bytes"
	"strings"
)

// maxPatternBytes is where errors stop being told apart.
const maxPatternBytes = 300

// appendFolded appends an error's text with * in place of what varies from one
// message to the next: quoted values, and words with a digit or an @, which covers
// ids, numbers, times and addresses. It runs for every letter, so it is no regexp.
func appendFolded(out []byte, text string) []byte {
	start := len(out)
	for at := 0; at < len(text) && len(out)-start < maxPatternBytes; {
		if n := quotedLength(text, at); n > 0 {
			out, at = appendStar(out, start), at+n
		} else if n, varies := wordLength(text[at:]); varies {
			out, at = appendStar(out, start), at+n
		} else {
			n = max(n, 1)
			out, at = append(out, text[at:at+n]...), at+n
		}
	}
	return out[:min(len(out), start+maxPatternBytes)]
}

// appendStar makes one star of a list, whose length varies too.
func appendStar(out []byte, start int) []byte {
	if trimmed := bytes.TrimRight(out[start:], ", "); bytes.HasSuffix(trimmed, []byte("*")) {
		return out[:start+len(trimmed)]
	}
	return append(out, '*')
}

// quotedLength returns the length of the quotation that starts there, or 0.
func quotedLength(text string, at int) int {
	quote := text[at]
	if quote != '"' && quote != '`' && (quote != '\'' || at > 0 && isAlphanumeric(text[at-1])) { // not an apostrophe
		return 0
	}
	for end := at + 1; end < len(text); end++ {
		switch text[end] {
		case '\\':
			end++
		case quote:
			return end + 1 - at
		}
	}
	return 0
}

func wordLength(text string) (length int, varies bool) {
	const joiners = "-_.:@+%>"
	if strings.HasPrefix(text, "[") { // an IPv6 address, or an index
		if inner := len(text) - len(strings.TrimLeft(text[1:], "0123456789abcdef:.")); inner > 1 && strings.HasPrefix(text[inner:], "]:") {
			port, _ := wordLength(text[inner+2:])
			return inner + 2 + port, port > 0
		}
	}
	for at := range len(text) {
		c := text[at]
		if isAlphanumeric(c) {
			length, varies = at+1, varies || c <= '9' || at > 0 && text[at-1] == '@'
		} else if strings.IndexByte(joiners, c) < 0 || at == 0 && c != '-' {
			break
		}
	}
	return length, varies
}

func isAlphanumeric(c byte) bool {
	const firstNonASCII = 0x80
	return '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || c >= firstNonASCII
}
