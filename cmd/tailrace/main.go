// Command tailrace lists, shows and replays dead letters.
package main

import (
	"os"

	"github.com/tailrace-go/tailrace/internal/cli"
)

func main() { os.Exit(cli.Main()) }
