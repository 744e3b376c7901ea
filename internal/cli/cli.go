// Package cli is the tailrace command.
package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all" // The command speaks to any broker.
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

const (
	exitFailure = 1
	exitUsage   = 2
	defaultFile = "tailrace.db"
)

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// app is the state of one run of the command.
type app struct {
	brokerURL string
	json      bool
	out       *bufio.Writer
	status    io.Writer

	// running is set once the command line has been accepted.
	running   bool
	broker    *brokers.Broker
	announced bool
}

// Main runs the command on the process's arguments, and returns its exit status.
func Main() int {
	// Dying, even of a closed pipe, would leave a scan's letters to be put back by the broker.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal kills.

	a := &app{out: bufio.NewWriter(os.Stdout), status: os.Stderr}
	command, err := a.rootCommand().ExecuteContextC(ctx)
	outputErr := a.out.Flush()
	if errors.Is(outputErr, syscall.EPIPE) && (err == nil || errors.Is(err, outputErr)) { // as with | head
		err, outputErr = nil, nil
	}
	err = cmp.Or(err, outputErr)
	if a.broker != nil {
		_ = a.broker.Close() // Everything was confirmed before.
	}

	status, text := exitFailure, fmt.Sprint(err)
	switch _, misused := errors.AsType[usageError](err); {
	case err == nil:
		return 0
	case misused || !a.running:
		status, text = exitUsage, fmt.Sprintf("%v (see '%s --help')", err, command.CommandPath())
	case ctx.Err() != nil:
		text = "interrupted"
	case a.broker != nil && !a.announced:
		text = fmt.Sprintf("%s: %v", a.broker, err)
	}
	fmt.Fprintln(a.status, "tailrace:", safetext.Line(safetext.WithoutPasswords(text)))
	return status
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "tailrace",
		Short: "List, show and replay dead letters",
		Long: `List, show and replay dead letters.

The broker is --broker, or else $TAILRACE_BROKER, or else sqlite:tailrace.db if
that file exists. The exit status is 0, 1 on failure, and 2 on wrong usage.`,
		SilenceErrors:      true,
		SilenceUsage:       true,
		DisableSuggestions: true, // They would break an error over several lines.
		PersistentPreRun:   func(*cobra.Command, []string) { a.running = true },
	}
	root.PersistentFlags().StringVar(&a.brokerURL, "broker", "", "the broker's `URL`, such as amqp://user:password@host/vhost or sqlite:PATH")
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print JSON, one value per line")
	root.AddCommand(a.listCommand(), a.showCommand(), a.replayCommand())
	return root
}

func (a *app) connect(ctx context.Context) (err error) {
	url := cmp.Or(a.brokerURL, os.Getenv("TAILRACE_BROKER"))
	if url == "" {
		if _, err := os.Stat(defaultFile); err != nil {
			return usagef("no broker: pass --broker URL or set TAILRACE_BROKER; there is no %s here", defaultFile)
		}
		url = "sqlite:" + defaultFile
	}
	a.broker, err = brokers.Open(ctx, url)
	return err
}

// announce names the broker before the first result. Until then an error names it, in its one line.
func (a *app) announce() {
	if !a.announced {
		a.announced = true
		fmt.Fprintln(a.status, "broker:", safetext.Line(a.broker.String()))
	}
}

// positional checks for the named arguments, and allows further ones if more is set.
func positional(more bool, names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		for i, name := range names {
			if i >= len(args) || args[i] == "" {
				return usagef("%s is missing", name)
			}
		}
		if !more && len(args) > len(names) {
			return usagef("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}

// reasonsFlag collects --reason, repeated or comma-separated.
type reasonsFlag struct{ names []string }

func (f *reasonsFlag) addTo(command *cobra.Command) {
	command.Flags().StringSliceVar(&f.names, "reason", nil,
		"only letters with this `REASON`: permanent, exhausted, rejected, expired, maxlen, delivery_limit or unknown")
}

func (f *reasonsFlag) parse(command *cobra.Command) (reasons []deadletter.Reason, err error) {
	if len(f.names) == 0 && command.Flags().Changed("reason") { // an unset shell variable, say
		return nil, usagef("--reason is empty")
	}
	for _, name := range f.names {
		reason, err := deadletter.ParseReason(name)
		if err != nil {
			return nil, usageError{err}
		}
		reasons = append(reasons, reason)
	}
	return reasons, nil
}
