package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

type editFlags struct {
	inEditor    bool
	payloadFile string
	set, unset  []string
}

func addEditFlags(command *cobra.Command) *editFlags {
	f := &editFlags{}
	command.Flags().BoolVar(&f.inEditor, "edit", false, "edit the one letter's payload in $VISUAL or $EDITOR first")
	command.Flags().StringVar(&f.payloadFile, "payload", "", "replace the one letter's payload with this `FILE`")
	command.Flags().StringArrayVar(&f.set, "set-header", nil, "give the one letter this `NAME=TEXT` header")
	command.Flags().StringArrayVar(&f.unset, "unset-header", nil, "remove the one letter's header with this `NAME`")
	command.MarkFlagsMutuallyExclusive("edit", "payload")
	return f
}

func (f *editFlags) wanted() bool {
	return f.inEditor || f.payloadFile != "" || len(f.set)+len(f.unset) > 0
}

// edit returns the message to replay in place of the one letter that the filter selects.
func (a *app) edit(ctx context.Context, queue string, filter triage.Filter, flags *editFlags) (*deadletter.Envelope, error) {
	filter.Limit = 2
	letters, err := triage.List(ctx, a.broker, queue, filter)
	switch {
	case err != nil:
		return nil, err
	case len(letters) == 0:
		return nil, unknownIDs(filter.IDs)
	case len(letters) > 1:
		return nil, fmt.Errorf("several letters have the message id %q; name one by its letter id", filter.IDs[0])
	case flags.inEditor && !a.redaction.IsZero():
		return nil, errors.New("an editor would show what is redacted; use --payload FILE")
	}
	message := letters[0].Message
	if message.Headers, err = flags.editHeaders(message.Headers); err != nil {
		return nil, err
	}
	var saved []byte
	switch {
	case flags.inEditor:
		saved, err = runEditor(ctx, message.Payload)
	case flags.payloadFile != "":
		saved, err = readPayload(flags.payloadFile)
	default:
		return &message, nil
	}
	if err != nil {
		return nil, err
	}
	edited, err := triage.EditedPayload(message.Payload, saved)
	if err == nil && flags.inEditor && bytes.Equal(edited, message.Payload) { // That is how one backs out of an editor.
		err = errors.New("the payload is unchanged")
	}
	if err != nil {
		return nil, fmt.Errorf("nothing was replayed: %w", err)
	}
	message.Payload = edited
	return &message, nil
}

func (f *editFlags) editHeaders(headers deadletter.Headers) (deadletter.Headers, error) {
	for _, name := range f.unset {
		if _, found := headers.Get(name); !found {
			return nil, fmt.Errorf("the letter has no header %q", name)
		}
		headers = headers.Without(func(other string) bool { return other == name })
	}
	for _, assignment := range f.set {
		name, text, assigns := strings.Cut(assignment, "=")
		if !assigns || name == "" || deadletter.IsBookkeeping(name) {
			return nil, usagef("--set-header takes NAME=TEXT, and no failure header")
		}
		headers = append(slices.Clip(headers.Without(func(other string) bool { return other == name })), deadletter.Header{Name: name, Value: text})
	}
	return headers, nil
}

func readPayload(path string) ([]byte, error) {
	const limit = 128 << 20 // No broker takes more.
	file, err := os.Open(filepath.Clean(path))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	payload, err := io.ReadAll(io.LimitReader(file, limit+1))
	if len(payload) > limit {
		return nil, fmt.Errorf("%s is larger than the limit of 128 MiB", path)
	}
	return payload, err
}

func runEditor(ctx context.Context, payload []byte) ([]byte, error) {
	editor := cmp.Or(os.Getenv("VISUAL"), os.Getenv("EDITOR"))
	if editor == "" {
		return nil, usagef("--edit needs $VISUAL or $EDITOR; or pass --payload FILE")
	}
	dir, err := os.MkdirTemp("", "tailrace-edit-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir) // with the editor's backups
	path := filepath.Join(dir, "payload.txt")
	if bytes.HasPrefix(payload, []byte("{")) || bytes.HasPrefix(payload, []byte("[")) {
		path = filepath.Join(dir, "payload.json")
	}
	if err := os.WriteFile(path, payload, 0o600); err != nil {
		return nil, err
	}
	// As for git, the variable is a shell command, such as "code --wait".
	words := []string{"sh", "-c", editor + ` "$1"`, editor, path}
	if runtime.GOOS == "windows" {
		words = []string{"cmd", "/C", editor, path}
	}
	command := exec.CommandContext(ctx, words[0], words[1:]...) //nolint:gosec // It is the user's own editor.
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stderr, os.Stderr
	if err := command.Run(); err != nil {
		return nil, fmt.Errorf("nothing was replayed: the editor failed: %w", err)
	}
	return readPayload(path)
}
