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
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers"
	_ "github.com/tailrace-go/tailrace/brokers/all" // The command speaks to any broker.
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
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
	redaction triage.Redaction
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
	endings := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		endings = append(endings, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), endings...)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal kills.

	a := &app{out: bufio.NewWriterSize(os.Stdout, 64<<10), status: os.Stderr}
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
		text = strings.NewReplacer(context.Canceled.Error(), "interrupted", context.Cause(ctx).Error(), "interrupted").Replace(text)
	case errors.Is(err, triage.ErrNoAudit):
		text += "; grant that, or pass --no-audit"
	case a.broker != nil && !a.announced:
		text = fmt.Sprintf("%s: %v", a.broker, err)
	}
	fmt.Fprintln(a.status, "tailrace:", safetext.Line(safetext.WithoutPasswords(text)))
	return status
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "tailrace",
		Short: "Diagnose, replay and move dead letters",
		Long: `Diagnose, replay and move dead letters, whichever framework parked them.

The broker is --broker, or else $TAILRACE_BROKER, or else sqlite:tailrace.db if
that file exists. The exit status is 0, 1 on failure or a finding, and 2 on wrong usage.`,
		Example: `  tailrace queues
  tailrace triage orders.dlq
  tailrace replay orders.dlq --reason exhausted`,
		Version:            versionName(),
		SilenceErrors:      true,
		SilenceUsage:       true,
		DisableSuggestions: true, // They would break an error over several lines.
		PersistentPreRunE: func(command *cobra.Command, _ []string) error {
			// Flags add to these, so that one cannot uncover what the environment hides.
			err := cmp.Or(refuseEmptyFlags(command), command.ValidateRequiredFlags(), command.ValidateFlagGroups())
			a.redaction.Headers = withEnv(a.redaction.Headers, "TAILRACE_REDACT_HEADERS")
			a.redaction.Fields = withEnv(a.redaction.Fields, "TAILRACE_REDACT_FIELDS")
			a.running = err == nil
			return err
		},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.brokerURL, "broker", "", "the broker's `URL`, such as amqp://user:password@host/vhost or sqlite:PATH")
	flags.BoolVar(&a.json, "json", false, "print JSON, one value per line")
	flags.StringSliceVar(&a.redaction.Headers, "redact-header", nil, "hide the value of the header with this `NAME`; also $TAILRACE_REDACT_HEADERS")
	flags.StringSliceVar(&a.redaction.Fields, "redact-field", nil, "hide the JSON field with this `NAME` or dotted path; also $TAILRACE_REDACT_FIELDS")

	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, command := range commands {
			command.GroupID = title
			root.AddCommand(command)
		}
	}
	cobra.EnableCommandSorting = false
	group("Look",
		a.queuesCommand(), a.triageCommand(), a.listCommand(), a.showCommand(), a.findCommand(), a.auditCommand(), a.exportCommand(),
	)
	group("Change",
		a.replayCommand(), a.discardCommand(), a.importCommand(), a.moveCommand(), a.pauseCommand(), a.resumeCommand(), a.topologyCommand(),
	)
	group("In a browser",
		a.consoleCommand(), a.demoCommand(),
	)
	group("Keep watch",
		a.watchCommand(), a.checkCommand(), a.doctorCommand(),
	)
	return root
}

// withEnv adds a variable's comma-separated names to a flag's.
func withEnv(names []string, variable string) (all []string) {
	for _, name := range slices.Concat(names, strings.Split(os.Getenv(variable), ",")) {
		if name = strings.TrimSpace(name); name != "" {
			all = append(all, name)
		}
	}
	return all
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

// inThisContext makes a printed command reach this broker, hide what this one hides, and
// have the given flags. A URL with a password or options is not printed.
func (a *app) inThisContext(command string, flags ...string) string {
	words := strings.SplitN(command, " ", 3) // tailrace, its subcommand, and the rest
	for _, name := range a.redaction.Headers {
		flags = append(flags, "--redact-header", name)
	}
	for _, name := range a.redaction.Fields {
		flags = append(flags, "--redact-field", name)
	}
	for i, word := range flags {
		flags[i] = safetext.ShellWord(word)
	}
	switch {
	case a.brokerURL == "" || a.brokerURL == os.Getenv("TAILRACE_BROKER"):
	case strings.ContainsAny(a.brokerURL, "@?"):
		flags = append(flags, "--broker", `"${BROKER_URL:?}"`)
	default:
		flags = append(flags, "--broker", safetext.ShellWord(a.brokerURL))
	}
	if strings.Contains(" "+words[2], " -- ") { // No flag may follow that.
		return strings.Join(slices.Insert(words, 2, flags...), " ")
	}
	return strings.Join(append(words, flags...), " ")
}
