package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/triage/console"
)

// consoleFlags are those of the commands that serve the console.
type consoleFlags struct {
	address string
	config  console.Config
}

func (f *consoleFlags) addTo(command *cobra.Command) {
	flags := command.Flags()
	flags.StringVar(&f.address, "listen", "127.0.0.1:0", "the `ADDRESS` to serve on; port 0 is any free one")
	flags.StringSliceVar(&f.config.Hosts, "allow-host", nil, "also answer to this host `NAME`; needed to listen beyond loopback")
	flags.BoolVar(&f.config.ReadOnly, "read-only", false, "let nobody change anything")
	flags.StringVar(&f.config.TraceURL, "trace-url", "", "link to traces with this `TEMPLATE`, which holds {trace_id}; also $TAILRACE_TRACE_URL")
}

func (a *app) consoleCommand() *cobra.Command {
	var flags consoleFlags
	var memory int
	command := &cobra.Command{
		Use:   "console [QUEUE...]",
		Short: "Serve the web console",
		Long: `Serve the web console on loopback, and print a link that holds its token. Every
start has a new token. Without a QUEUE it shows all the parking queues that the broker lists.`,
		Example: `  tailrace console
  tailrace console --read-only --redact-header authorization --redact-field card.number
  tailrace console --listen 127.0.0.1:7433 --trace-url 'https://jaeger.example.com/trace/{trace_id}'`,
		Args:              positional(true),
		ValidArgsFunction: a.completeQueue(),
		RunE: func(command *cobra.Command, args []string) error {
			const mostMiB = 1 << 20
			if memory < 1 || memory > mostMiB {
				return usagef("--memory is %d; it must be from 1 to %d", memory, mostMiB)
			}
			flags.config.Queues, flags.config.MaxSnapshotBytes = args, memory<<20
			if err := a.connect(command.Context()); err != nil {
				return err
			}
			return a.serveConsole(command.Context(), flags, "")
		},
	}
	flags.addTo(command)
	command.Flags().BoolVar(&flags.config.NoAudit, "no-audit", false, "make changes without recording them in the audit trail")
	command.Flags().IntVar(&memory, "memory", 256, "the `MiB` that one queue's letters may take")
	return command
}

// serveConsole returns nil when ctx ends. The advice follows the link, on standard error.
func (a *app) serveConsole(ctx context.Context, flags consoleFlags, advice string) error {
	config := flags.config
	config.Token, config.Redaction, config.TraceURL = rand.Text(), a.redaction, cmp.Or(config.TraceURL, os.Getenv("TAILRACE_TRACE_URL"))
	handler, err := console.New(a.broker, config)
	if err != nil {
		return usageError{errors.Unwrap(err)}
	}
	defer handler.Close()
	listener, host, err := flags.listen(ctx)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()

	// A browser sends a host's cookies to all its ports. The random folder keeps this one from other local servers.
	link := url.URL{Scheme: "http", Host: host, Path: "/" + strings.ToLower(rand.Text()[:10]) + "/", RawQuery: "token=" + config.Token}
	a.announce()
	if err := a.printLink(link.String(), "The console is at"); err != nil {
		return err
	}
	fmt.Fprintln(a.status, advice+"Press Ctrl-C to stop.")
	select {
	case <-ctx.Done():
		return nil
	case err := <-served:
		return err
	}
}

// listen also returns the host and port for the link.
func (f *consoleFlags) listen(ctx context.Context) (net.Listener, string, error) {
	address, err := net.ResolveTCPAddr("tcp", f.address)
	if err != nil {
		return nil, "", usagef("--listen needs a host and a port, such as 127.0.0.1:7433: %v", err)
	}
	host := address.IP.String()
	if !address.IP.IsLoopback() {
		if len(f.config.Hosts) == 0 {
			return nil, "", usagef("%s is not a loopback address, and the console has no TLS; use an SSH tunnel, or pass --allow-host NAME to serve it anyway", f.address)
		}
		host = strings.Trim(f.config.Hosts[0], "[]")
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address.String())
	if err != nil {
		return nil, "", err
	}
	return listener, net.JoinHostPort(host, strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)), nil
}
