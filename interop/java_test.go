package interop

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/internal/rig"
)

// program is one of the Java programs, running.
type program struct {
	input io.Writer
	ended chan struct{}

	mu    sync.Mutex
	lines map[string]chan struct{}
}

// startJava starts a module's main class, which is killed when the test ends.
func startJava(t *testing.T, module, class string, args ...string) *program {
	t.Helper()
	target, err := filepath.Abs(filepath.Join(module, "target"))
	rig.Must(t, err)
	classpath := filepath.Join(target, "classes") + string(os.PathListSeparator) + rig.ReadLine(t, filepath.Join(target, "classpath"))
	command := exec.CommandContext(t.Context(), "java", append([]string{
		"-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
		"-cp", classpath, "interop." + class,
	}, args...)...)
	command.Dir = t.TempDir()
	p := &program{ended: make(chan struct{}), lines: map[string]chan struct{}{}}
	p.input, err = command.StdinPipe()
	rig.Must(t, err)
	output, err := command.StdoutPipe()
	rig.Must(t, err)
	command.Stderr = command.Stdout
	rig.Must(t, command.Start())

	var log strings.Builder
	go func() {
		defer close(p.ended)
		seen := map[string]bool{}
		lines := bufio.NewScanner(output)
		for lines.Buffer(nil, 1<<20); lines.Scan(); {
			if line := lines.Text(); !seen[line] && !strings.HasPrefix(line, "\tat ") {
				seen[line] = true
				fmt.Fprintf(&log, "%.300s\n", line)
				close(p.printed(line))
			}
		}
		_ = command.Wait() // It ends by being killed.
	}()
	t.Cleanup(func() {
		if <-p.ended; t.Failed() {
			t.Logf("%s printed:\n%s", class, &log)
		}
	})
	return p
}

// printed is closed once the program has printed the line.
func (p *program) printed(line string) chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lines[line] == nil {
		p.lines[line] = make(chan struct{})
	}
	return p.lines[line]
}

func (p *program) await(t *testing.T, line string) {
	t.Helper()
	select {
	case <-p.printed(line):
	case <-p.ended:
		t.Fatalf("the program ended without printing %q", line)
	case <-time.After(2 * rig.Patience):
		t.Fatalf("timed out waiting for %q", line)
	}
}

// repair makes a consumer accept the order that it has been declining.
func (p *program) repair(t *testing.T, consumer string) {
	t.Helper()
	_, err := fmt.Fprintln(p.input, consumer)
	rig.Must(t, err)
	p.await(t, "repaired "+consumer)
}
