package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

// definitionsFlags name a RabbitMQ definitions file that stands in for a broker.
type definitionsFlags struct{ path, vhost string }

func (f *definitionsFlags) addTo(command *cobra.Command) {
	command.Flags().StringVar(&f.path, "definitions", "", "work on this RabbitMQ definitions `FILE`, or - for standard input, with no broker")
	command.Flags().StringVar(&f.vhost, "vhost", "", "the virtual host's `NAME`, when there is no broker to name it")
	_ = command.MarkFlagFilename("definitions", "json")
	completeWith(command, "vhost")
}

func (f *definitionsFlags) check(command *cobra.Command, offline bool) error {
	switch flags := command.Flags(); {
	case (offline || f.path != "") && flags.Changed("broker"):
		return usagef("--broker has no use without a connection; leave it out")
	case !offline && f.path == "" && flags.Changed("vhost"):
		return usagef("--vhost goes with --definitions; a broker's URL names its own")
	}
	return nil
}

func (f *definitionsFlags) read(use func(io.Reader) error) error {
	file := os.Stdin
	if f.path != "-" {
		var err error
		if file, err = os.Open(f.path); err != nil {
			return err
		}
		defer file.Close()
	}
	if err := use(file); err != nil {
		return fmt.Errorf("%s: %w", file.Name(), err)
	}
	return nil
}

func (a *app) doctorCommand() *cobra.Command {
	var definitions definitionsFlags
	var ignored []string
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Find the settings that lose or loop messages",
		Long: `Find the settings that lose or loop messages, and print a fix for each.

It changes nothing, and exits 1 if it finds an error or a warning. A note is a risk
that it cannot check, or that no setting removes. On RabbitMQ it reads the URL's
virtual host through the management API, or else an exported definitions file.`,
		Example: `  tailrace doctor
  tailrace doctor --definitions definitions.json --ignore at-most-once
  rabbitmqctl export_definitions - | tailrace doctor --definitions - --json`,
		Args:              positional(false),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := definitions.check(command, false); err != nil {
				return err
			}
			findings, err := a.examine(command.Context(), definitions)
			if err != nil {
				return err
			}
			if definitions.path == "" {
				a.announce()
			}
			found := len(findings)
			findings = slices.DeleteFunc(findings, func(f triage.Finding) bool {
				return slices.Contains(ignored, f.Check) || slices.Contains(ignored, f.Check+":"+f.Subject)
			})
			return a.diagnose(findings, found-len(findings))
		},
	}
	definitions.addTo(command)
	command.Flags().StringSliceVar(&ignored, "ignore", nil, "leave out a `CHECK`, or CHECK:SUBJECT for one queue")
	_ = command.RegisterFlagCompletionFunc("ignore", a.completeCheck(&definitions)) // The flag exists.
	return command
}

// completeCheck offers the checks that find something.
func (a *app) completeCheck(definitions *definitionsFlags) cobra.CompletionFunc {
	return func(command *cobra.Command, _ []string, _ string) (checks []string, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(command.Context(), completionPatience)
		defer cancel()
		if definitions.path != "-" {
			findings, _ := a.examine(ctx, *definitions) // Nothing is offered then.
			for _, f := range findings {
				checks = append(checks, f.Check)
			}
		}
		slices.Sort(checks)
		return slices.Compact(checks), cobra.ShellCompDirectiveNoFileComp
	}
}

func (a *app) examine(ctx context.Context, definitions definitionsFlags) (findings []triage.Finding, err error) {
	if definitions.path != "" {
		err = definitions.read(func(file io.Reader) error {
			findings, err = rabbitmq.ExamineDefinitions(file, definitions.vhost)
			return err
		})
		triage.SortFindings(findings)
		return findings, err
	}
	if err := a.connect(ctx); err != nil {
		return nil, err
	}
	return triage.Examine(ctx, a.broker)
}

func (a *app) diagnose(findings []triage.Finding, ignored int) error {
	if a.json {
		if err := printEach(a, findings); err != nil {
			return err
		}
	} else {
		printFindings(a.out, findings)
	}
	summary := summarizeFindings(findings)
	if ignored > 0 {
		summary += fmt.Sprintf("; %d ignored", ignored)
	}
	if len(findings) > countWith(driver.SeverityNote, findings) {
		return fmt.Errorf("found %s", summary)
	}
	fmt.Fprintln(a.status, "found", summary)
	return nil
}

func printFindings(out io.Writer, findings []triage.Finding) {
	printed := map[string]string{}
	for _, f := range findings {
		fix := safetext.Line(f.Fix)
		if check, again := printed[f.Subject+"\n"+f.Fix]; again {
			fix = "the same as for its " + check
		} else {
			printed[f.Subject+"\n"+f.Fix] = f.Check
		}
		fmt.Fprintf(out, "%s: %s: %s\n  %s\n  fix: %s\n\n", f.Severity, f.Check, safetext.Line(f.Subject), safetext.Line(f.Problem), fix)
	}
}

func countWith(severity driver.Severity, findings []triage.Finding) (n int) {
	for _, f := range findings {
		if f.Severity == severity {
			n++
		}
	}
	return n
}

func summarizeFindings(findings []triage.Finding) string {
	errors, notes := countWith(driver.SeverityError, findings), countWith(driver.SeverityNote, findings)
	summary := "nothing"
	if len(findings) > notes {
		summary = countOf(errors, "error") + " and " + countOf(len(findings)-errors-notes, "warning")
	}
	if notes > 0 {
		summary += "; " + countOf(notes, "note")
	}
	return summary
}
