package triage_test

import (
	"strings"
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func TestEditingAroundHiddenValues(t *testing.T) {
	redaction := triage.Redaction{Fields: []string{"pin"}}
	original := []byte(`{"users":[{"n":1,"pin":111},{"n":2,"pin":{"a":"222"}}],"inner":"{\"pin\":\"333\"}"}`)
	text, err := redaction.Editable(original)
	rig.Must(t, err)
	rig.Equal(t, "a value shows", strings.Contains(string(text), "111") || strings.Contains(string(text), "222") || strings.Contains(string(text), "333"), false)
	for edited, want := range map[string]string{
		string(text): string(original),
		`{"users":[{"n":2,"pin":"[redacted 2]"},{"n":3,"pin":5}]}`: `{"users":[{"n":2,"pin":{"a":"222"}},{"n":3,"pin":5}]}`,
	} {
		restored, err := redaction.Restore([]byte(edited), original)
		rig.Must(t, err)
		rig.Equal(t, "restored", string(restored), want)
	}
	for _, edited := range []string{`{"n":"[redacted 1]"}`, `{"pin":"[redacted 1]"}`, `{"users":[{"pin":"[redacted 9]"}]}`, `{"users":[{"pin":"[redacted 1]"}`} {
		_, err := redaction.Restore([]byte(edited), original)
		rig.ErrorHas(t, err)
	}
	_, err = redaction.Editable([]byte("pin=111"))
	rig.ErrorHas(t, err, "whole payload")
}
