package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/triage"
)

func (a *app) exportCommand() *cobra.Command {
	var path string
	command := &cobra.Command{
		Use:   "export QUEUE [ID...]",
		Short: "Write letters as JSON Lines, and leave them parked",
		Long: `Write letters as JSON Lines, and leave them parked. Nothing is lost: typed headers,
binary payloads and every framework's failure headers come back with 'tailrace import'.`,
		Example: `  tailrace export orders.dlq --output orders.jsonl
  tailrace export orders.dlq --reason permanent --since 2h | gzip > recent.jsonl.gz`,
		Args:              positional(true, "QUEUE"),
		ValidArgsFunction: a.completeQueue(),
	}
	filters := addFilterFlags(command)
	command.Flags().StringVarP(&path, "output", "o", "-", "write to this new `FILE`; - is standard output")
	command.RunE = func(command *cobra.Command, args []string) error {
		filter, err := filters.parse(command, args[1:])
		if err != nil {
			return err
		}
		if err := a.connect(command.Context()); err != nil {
			return err
		}
		return a.export(command.Context(), args[0], filter, path)
	}
	return command
}

func (a *app) export(ctx context.Context, queue string, filter triage.Filter, path string) (err error) {
	var n int
	if path == "-" {
		n, err = triage.Export(ctx, a.broker, queue, filter, a.redaction, a.out)
	} else {
		var file *os.File
		if file, err = createNew(path); err != nil {
			return err
		}
		n, err = triage.Export(ctx, a.broker, queue, filter, a.redaction, file)
		if err = cmp.Or(err, file.Sync(), file.Close()); err != nil && n == 0 {
			_ = os.Remove(path) // It is empty, and would be in the way of a second try.
		}
	}
	if err != nil && n > 0 {
		return fmt.Errorf("the export is not whole, with %s: %w", countLetters(n), err)
	} else if err != nil {
		return err
	}
	a.announce()
	if a.json && path != "-" {
		return a.printJSON(map[string]int{"exported": n})
	}
	fmt.Fprintln(a.status, "exported", countLetters(n))
	return nil
}

func (a *app) importCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "import QUEUE FILE",
		Short: "Park the letters of an exported file",
		Long: `Park the letters of a file that export or discard wrote; - is standard input.
Every line is checked before any is stored. Letters that the queue already holds
are skipped, so an import can be run again.`,
		Example: `  tailrace import orders.dlq orders.jsonl
  gunzip < recent.jsonl.gz | tailrace import orders.dlq -`,
		Args: positional(false, "QUEUE", "FILE"),
		ValidArgsFunction: func(command *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return a.completeQueue()(command, args, prefix)
		},
	}
	operator := addOperatorFlags(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		file, closeFile, err := openSeekable(args[1])
		if err != nil {
			return err
		}
		defer closeFile()
		if err := a.connect(command.Context()); err != nil {
			return err
		}
		a.announce()
		result, err := triage.Import(command.Context(), a.broker, args[0], file, *operator)
		switch {
		case err != nil && result.Imported == 0:
			return fmt.Errorf("nothing was imported: %w", err)
		case a.json:
			return cmp.Or(a.printJSON(result), err)
		case result.Present > 0:
			fmt.Fprintf(a.out, "imported %s; %d were already there\n", countLetters(result.Imported), result.Present)
		default:
			fmt.Fprintln(a.out, "imported", countLetters(result.Imported))
		}
		return err
	}
	return command
}

// openSeekable copies a pipe to a temporary file, since an import reads its input twice.
func openSeekable(path string) (_ io.ReadSeeker, closeFile func(), err error) {
	source := os.Stdin
	if path != "-" {
		if source, err = os.Open(filepath.Clean(path)); err != nil {
			return nil, nil, err
		}
	}
	if info, err := source.Stat(); err == nil && info.Mode().IsRegular() {
		return source, func() { _ = source.Close() }, nil
	}
	defer source.Close()
	spool, err := os.CreateTemp("", "tailrace-import-")
	if err != nil {
		return nil, nil, err
	}
	closeFile = func() { _, _ = spool.Close(), os.Remove(spool.Name()) }
	if _, err := io.Copy(spool, source); err != nil {
		closeFile()
		return nil, nil, fmt.Errorf("cannot read %s: %w", path, err)
	}
	return spool, closeFile, nil
}
