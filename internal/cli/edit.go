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
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

type editFlags struct {
	inEditor    bool
	payloadFile string
	set, unset  []string
	// draft is what the editor saved, in draftDir.
	draft, draftDir string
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
	}
	message := letters[0].Message
	if message.Headers, err = flags.editHeaders(message.Headers); err != nil {
		return nil, err
	}
	path := flags.payloadFile
	if !flags.inEditor && path == "" {
		return &message, nil
	}
	shown, err := a.redaction.Editable(message.Payload)
	if err == nil && flags.inEditor {
		path, err = flags.runEditor(ctx, shown)
	}
	if err == nil {
		message.Payload, err = a.readEdit(message.Payload, path)
	}
	if err == nil && flags.inEditor && bytes.Equal(message.Payload, letters[0].Message.Payload) { // That is how one backs out of an editor.
		flags.draft, err = "", errors.New("the payload is unchanged")
	}
	if err != nil {
		return nil, fmt.Errorf("nothing was replayed: %w", err)
	}
	return &message, nil
}

func (a *app) readEdit(original []byte, path string) ([]byte, error) {
	saved, err := readPayload(path)
	if err != nil {
		return nil, err
	}
	if hidden := []byte(triage.Redacted); bytes.Count(saved, hidden) > bytes.Count(original, hidden) {
		return nil, fmt.Errorf("the edit has %s in place of a value; --edit keeps hidden values", hidden)
	}
	edited, err := editedPayload(original, saved)
	if err != nil {
		return nil, err
	}
	return a.redaction.Restore(edited, original)
}

// finish removes the editor's files, unless they hold work that was not replayed.
func (f *editFlags) finish(err error) error {
	if f.draft != "" && err != nil {
		return fmt.Errorf("%w; your edit is kept for --payload %s", err, safetext.ShellWord(f.draft))
	}
	if f.draftDir != "" {
		_ = os.RemoveAll(f.draftDir) // It is only the owner's to read.
	}
	return err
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

// runEditor returns the file that the editor saved.
func (f *editFlags) runEditor(ctx context.Context, payload []byte) (path string, err error) {
	editor := cmp.Or(os.Getenv("VISUAL"), os.Getenv("EDITOR"))
	if editor == "" {
		return "", usagef("--edit needs $VISUAL or $EDITOR; or pass --payload FILE")
	}
	if f.draftDir, err = os.MkdirTemp("", "tailrace-edit-"); err != nil {
		return "", err
	}
	path = filepath.Join(f.draftDir, "payload.txt")
	if bytes.HasPrefix(payload, []byte("{")) || bytes.HasPrefix(payload, []byte("[")) {
		path = filepath.Join(f.draftDir, "payload.json")
	}
	if err := os.WriteFile(path, payload, 0o600); err != nil {
		return "", err
	}
	// As for git, the variable is a shell command, such as "code --wait".
	words := []string{"sh", "-c", editor + ` "$1"`, editor, path}
	if runtime.GOOS == "windows" {
		words = []string{"cmd", "/C", editor, path}
	}
	command := exec.CommandContext(ctx, words[0], words[1:]...) //nolint:gosec // It is the user's own editor.
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stderr, os.Stderr
	if err := command.Run(); err != nil {
		return "", fmt.Errorf("the editor failed: %w", err)
	}
	f.draft = path
	return path, nil
}
