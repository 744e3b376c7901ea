package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) discardCommand() *cobra.Command {
	var options triage.DiscardOptions
	command := &cobra.Command{
		Use:   "discard QUEUE [ID...]",
		Short: "Remove letters, keeping a copy in a file",
		Long: `Remove letters from a parking queue. Each is on disk in the --save file before it
is removed, and 'tailrace import' brings it back. It shows its plan and asks, unless --yes.`,
		Example: `  tailrace discard orders.dlq --reason expired --save expired.jsonl
  tailrace discard orders.dlq --before 30d --no-save --yes`,
		Args:              positional(true, "QUEUE"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters, flags := addFilterFlags(command), addChangeFlags(command)
	command.Flags().StringVar(&options.SavedAs, "save", "", "write the letters to this new `FILE` first")
	command.Flags().BoolVar(&options.NoSave, "no-save", false, "keep no copy: the letters are gone for good")
	command.RunE = func(command *cobra.Command, args []string) error {
		filter, err := filters.parse(command, args[1:])
		switch {
		case err != nil:
			return err
		case options.NoSave == (options.SavedAs != "") && (options.NoSave || !flags.dryRun):
			return usagef("pass either --save FILE, or --no-save to lose the letters for good")
		case options.SavedAs == "-":
			return usagef("--save needs a file, which can be flushed to disk before each letter is removed")
		}
		where := ", with no copy"
		if !options.NoSave {
			where = ", saved in " + safetext.Line(cmp.Or(options.SavedAs, "a file"))
		}
		if _, err := os.Lstat(options.SavedAs); err == nil {
			return errExists(options.SavedAs)
		}
		ctx := command.Context()
		if err := a.connect(ctx); err != nil {
			return err
		}
		return a.remove(ctx, args[0], filter, flags, removal{"discard", "discarded", where, func(s *triage.Selection) (triage.Tally, error) {
			if options.Operator = *flags.operator; !options.NoSave {
				file, err := createNew(options.SavedAs)
				if err != nil {
					return triage.Tally{}, err
				}
				defer file.Close() // Everything was synced before.
				options.Save = file
			}
			return s.Discard(ctx, options)
		}})
	}
	return command
}

func errExists(path string) error {
	return fmt.Errorf("%s exists, and may hold the only copy of other letters; name a new file", path)
}

// createNew makes a file for letters, which only its owner can read.
func createNew(path string) (*os.File, error) {
	file, err := os.OpenFile(filepath.Clean(path), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil, errExists(path)
	}
	return file, err
}
