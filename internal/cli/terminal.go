package cli

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/fatih/color"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/tailrace-go/tailrace/internal/safetext"
)

// These do nothing unless standard output is a terminal, and NO_COLOR is unset.
var (
	bold  = color.New(color.Bold).Sprint
	faint = color.New(color.Faint).Sprint
	good  = color.New(color.FgGreen).Sprint
	bad   = color.New(color.FgRed).Sprint
)

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// consent asks whether to go on, unless --yes has answered. done is the action's past participle.
func (a *app) consent(ctx context.Context, flags *changeFlags, question, done string) error {
	if flags.yes {
		return nil
	}
	fmt.Fprintf(a.status, "%s [y/N] ", question)
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n') // No answer is a no.
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	var answer string
	select {
	case answer = <-answers:
	case <-ctx.Done():
	}
	interactive := isTerminal(os.Stdin)
	if !interactive || ctx.Err() != nil {
		fmt.Fprintln(a.status)
	}
	switch {
	case answer == "y" || answer == "yes":
		return nil
	case answer == "" && !interactive:
		return usagef("nothing was %s: there is no terminal to ask on, so pass --yes", done)
	default:
		return fmt.Errorf("nothing was %s", done)
	}
}

// progress is a bar on standard error, if that is a terminal.
type progress struct {
	bar  *progressbar.ProgressBar
	verb string
}

// newProgress takes a total of -1 if that is unknown.
func (a *app) newProgress(verb string, total int) progress {
	if !isTerminal(os.Stderr) {
		return progress{}
	}
	const barWidth, redraw = 20, 100 * time.Millisecond
	return progress{verb: verb, bar: progressbar.NewOptions(total,
		progressbar.OptionSetWriter(a.status), progressbar.OptionSetDescription(verb), progressbar.OptionSetWidth(barWidth),
		progressbar.OptionShowCount(), progressbar.OptionThrottle(redraw), progressbar.OptionClearOnFinish(),
		progressbar.OptionSetSpinnerChangeInterval(0),
	)}
}

func (p progress) set(done int) { p.setWaiting(done, "") }

func (p progress) setWaiting(done int, waiting string) {
	if p.bar == nil {
		return
	}
	if _ = p.bar.Set(done); waiting == "" { // A bar that cannot be drawn stops nothing.
		p.bar.Describe(p.verb)
	} else {
		const longest = 36
		p.bar.Describe(fmt.Sprintf("waiting for %.*s", longest, safetext.Line(waiting)))
	}
}

func (p progress) clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
