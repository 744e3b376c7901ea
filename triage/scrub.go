package triage

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

// shortestSecret is the least that is looked for in other texts. Anything shorter matches by chance.
const shortestSecret = 3

// scrubber returns what hides the noted values in other texts, or nil if there are none.
func (r *redactor) scrubber() func(string) string {
	secrets := slices.DeleteFunc(r.secrets, func(secret string) bool { return len(secret) < shortestSecret })
	if len(secrets) == 0 {
		return nil
	}
	// An error may quote a value, and a header quotes the error.
	secrets = withEscapes(withEscapes(secrets))
	pairs := make([]string, 0, 2*len(secrets))
	for _, secret := range secrets {
		pairs = append(pairs, secret, Redacted)
	}
	replacer := strings.NewReplacer(pairs...)
	return func(text string) string {
		parts := strings.Split(text, safetext.CutMarker)
		for i, part := range parts {
			if i < len(parts)-1 {
				part = withoutCutSecret(part, secrets)
			}
			parts[i] = replacer.Replace(part)
		}
		return strings.Join(parts, safetext.CutMarker)
	}
}

// withEscapes adds the texts as %q and JSON write them, and puts the longest first.
func withEscapes(texts []string) []string {
	const longestQuoted = 16 << 10 // An error that is kept has no room for more.
	for _, text := range texts {
		text = text[:min(len(text), longestQuoted)]
		if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' || strings.ContainsRune(`"\<>&`, r) }) {
			continue
		}
		var plain strings.Builder
		encoder := json.NewEncoder(&plain)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(text) // A string always encodes.
		for _, form := range []string{strconv.Quote(text), string(quoted(text)), strings.TrimSuffix(plain.String(), "\n")} {
			texts = append(texts, form[1:len(form)-1])
		}
	}
	slices.SortFunc(texts, func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), cmp.Compare(a, b)) })
	return slices.Compact(texts)
}

// withoutCutSecret hides the start of a secret at the end of a text that was cut short.
func withoutCutSecret(text string, secrets []string) string {
	start := len(text)
	for _, secret := range secrets {
		for at := max(0, len(text)-len(secret)); at < min(start, len(text)-shortestSecret+1); at++ {
			if strings.HasPrefix(secret, text[at:]) {
				start = at
			}
		}
	}
	if start == len(text) {
		return text
	}
	return text[:start] + Redacted
}

func scrubMessage(message *deadletter.Envelope, scrub func(string) string) {
	if len(message.Key) > 0 {
		message.Key = []byte(scrub(string(message.Key)))
	}
	p := &message.Properties
	for _, text := range []*string{&p.CorrelationID, &p.ReplyTo, &p.Type, &p.AppID, &p.UserID, &p.RoutingKey} {
		*text = scrub(*text)
	}
	scrubHeaders(message.Headers, scrub)
}

func scrubHeaders(headers deadletter.Headers, scrub func(string) string) {
	for i, header := range headers {
		if text := header.Text(); text != Redacted && scrub(text) != text {
			headers[i].Value = scrub(text)
		}
	}
}
