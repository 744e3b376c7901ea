package cli

import (
	"cmp"
	"runtime/debug"
)

// version is set by scripts/dist.
var version string

// versionName falls back on the module's version, which go install records.
func versionName() string {
	var recorded string
	if build, ok := debug.ReadBuildInfo(); ok {
		recorded = build.Main.Version
	}
	return cmp.Or(version, recorded, "(devel)")
}
