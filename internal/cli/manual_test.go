package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/tailrace-go/tailrace/internal/manual"
)

var (
	// invocation captures the arguments, up to a pipe, a redirection or a comment.
	invocation = regexp.MustCompile(`(?:^\s*(?:\$ )?(?:\w+=\S+ )*|[(|;&] *|go run \./cmd/)tailrace((?: +(?:'[^']*'|"[^"]*"|[^\s'"|<>#;&)])+)+)`)
	shellWord  = regexp.MustCompile(`(?:'[^']*'|"[^"]*"|\S)+`)
)

// checkCommandLine checks the names in each invocation. In a line that is meant
// to be run as it is, it checks the flags' values and the arguments too.
func checkCommandLine(line string, runnable bool) error {
	for _, match := range invocation.FindAllStringSubmatch(line, -1) {
		words := shellWord.FindAllString(match[1], -1)
		for i, word := range words {
			words[i] = strings.Trim(word, `'"`)
		}
		root := new(app).rootCommand()
		root.InitDefaultHelpCmd()
		root.InitDefaultCompletionCmd()
		command, args, err := root.Find(words)
		if err != nil {
			return err
		}
		command.InitDefaultHelpFlag()
		command.InitDefaultVersionFlag()
		for _, arg := range args {
			if name, _, _ := strings.Cut(arg, "="); strings.HasPrefix(name, "--") && command.Flag(name[2:]) == nil {
				return fmt.Errorf("%s has no flag %s", command.CommandPath(), name)
			}
		}
		if !runnable || slices.Contains(args, "--help") {
			continue
		}
		if err := command.ParseFlags(args); err != nil {
			return err
		}
		if err := command.ValidateArgs(command.Flags().Args()); err != nil {
			return err
		}
	}
	return nil
}

func TestDocumentedCommandLinesExist(t *testing.T) {
	check := func(place string, number int, line string, runnable bool) {
		if err := checkCommandLine(line, runnable); err != nil {
			t.Errorf("%s:%d: %s: %v", place, number, line, err)
		}
	}
	commands := new(app).rootCommand().Commands()
	for _, command := range commands {
		for i, line := range strings.Split(command.Example, "\n") {
			check(command.Name()+" --help", i+1, line, true)
		}
	}
	for _, page := range manual.Pages(t) {
		for _, block := range page.Blocks {
			for i, line := range strings.Split(strings.ReplaceAll(block.Code, "\\\n", ""), "\n") {
				if block.Language == "sh" || block.Language == "console" {
					check(page.Path, block.Line+i, line, true)
				}
			}
		}
		for i, line := range page.Prose {
			for _, span := range manual.CodeSpan.FindAllStringSubmatch(line, -1) {
				code := span[1]
				if slices.ContainsFunc(commands, func(c *cobra.Command) bool { return strings.HasPrefix(code, c.Name()+" ") }) {
					code = "tailrace " + code
				}
				check(page.Path, i+1, code, false)
			}
		}
	}
}

func TestMistakesInCommandLinesAreFound(t *testing.T) {
	for _, line := range []string{
		"tailrace lsit orders.dlq", "$ tailrace list orders.dlq --yes", "tailrace list", "tailrace replay q --rate fast",
		"source <(tailrace complete bash)", `A=b tailrace list q --where 'a > 1' --nope # why`, "go run ./cmd/tailrace dmeo",
	} {
		if checkCommandLine(line, true) == nil {
			t.Errorf("no mistake was found in %q", line)
		}
	}
}
