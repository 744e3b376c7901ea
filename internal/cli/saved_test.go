package cli

import (
	"testing"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestEditedPayload(t *testing.T) {
	for _, c := range [][3]string{
		{`{"a":1}`, "\uFEFF{\r\n\"a\":2}\r\n", "{\n\"a\":2}"},
		{"text\r\n", "\xff\xfeo\x00k\x00\r\x00\n\x00", "ok\r\n"},
		{"\x00binary", "\xff\xfe\r\n", "\xff\xfe\r\n"},
		{`{"broken`, `{"still broken`, `{"still broken`},
	} {
		got, err := editedPayload([]byte(c[0]), []byte(c[1]))
		rig.Must(t, err)
		rig.Equal(t, c[0], string(got), c[2])
	}
	_, err := editedPayload([]byte("café"), []byte("caf\xe9"))
	rig.ErrorHas(t, err, "UTF-8")
}
