package rig

import (
	"flag"
	"runtime"
	"strconv"
	"testing"
)

// Heavy runs a package whose tests keep the processor busy, where those of others mostly wait.
// Many of them at once end no sooner, and starve each other past their deadlines.
type Heavy struct{ *testing.M }

// Run lowers -parallel to two tests for each core.
func (h Heavy) Run() int {
	flag.Parse()
	parallel := flag.Lookup("test.parallel").Value
	asked, _ := strconv.Atoi(parallel.String()) // The flag holds a number, and takes any.
	_ = parallel.Set(strconv.Itoa(min(asked, 2*runtime.GOMAXPROCS(0))))
	return h.M.Run()
}
