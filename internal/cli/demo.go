package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/internal/demo"
	"github.com/tailrace-go/tailrace/internal/safetext"
)

func (a *app) demoCommand() *cobra.Command {
	var flags consoleFlags
	command := &cobra.Command{
		Use:   "demo",
		Short: "Try the console on a small failing service",
		Long: `Run a small web shop and the console, on an embedded broker in a temporary folder
that is removed at the end. The shop starts with the letters of a made-up bad morning,
and goes on taking orders. It never touches the broker in $TAILRACE_BROKER.`,
		Example: `  tailrace demo
  tailrace demo --redact-field email`,
		Args: positional(false),
		RunE: func(command *cobra.Command, _ []string) error {
			if a.brokerURL != "" {
				return usagef("the demo has a broker of its own; for yours, run 'tailrace console'")
			}
			return a.demo(command.Context(), flags)
		},
	}
	flags.addTo(command)
	return command
}

const demoAdvice = `
Things to try in orders.billing.dlq:
  - Replay "connection refused". The gateway is back, so the canary passes.
  - Replay "unknown customer". That is not fixed, so the canary stops it.
  - Edit a letter whose cents are a string, and replay it.

The command works on it too:
  tailrace --broker %s triage orders.billing.dlq

`

func (a *app) demo(ctx context.Context, flags consoleFlags) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP) // Closing the terminal must clean up too.
	defer stop()
	folder, err := os.MkdirTemp("", "tailrace-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	url := "sqlite:" + filepath.Join(folder, "shop.db")
	if a.broker, err = brokers.Open(ctx, url); err != nil {
		return err
	}
	defer func() {
		_ = a.broker.Close() // Its file is about to go.
		a.broker = nil
	}()
	wait, err := demo.Start(ctx, a.broker)
	if err != nil {
		return err
	}
	stopped := make(chan error, 1)
	go func() {
		defer stop()
		stopped <- wait()
	}()
	err = a.serveConsole(ctx, flags, fmt.Sprintf(demoAdvice, safetext.ShellWord(url)))
	stop()
	return cmp.Or(err, <-stopped)
}
