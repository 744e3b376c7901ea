package redis

import (
	"embed"

	goredis "github.com/redis/go-redis/v9"
)

//go:embed lua
var luaFiles embed.FS

// script is sent whole each time. Redis compiles it once, and no restart can leave it unknown.
type script string

// What frees memory, or keeps a consumer going, must also run when Redis is full.
const (
	evenIfFull = "#!lua flags=allow-oom\n"
	readOnly   = "#!lua flags=no-writes\n"
)

var (
	declareScript  = load(evenIfFull, "common", "declare")
	appearScript   = load(evenIfFull, "appear")
	renewScript    = load(evenIfFull, "common", "renew")
	sweepScript    = load(evenIfFull, "common", "consumer", "sweep")
	giveBackScript = load(evenIfFull, "common", "consumer", "giveback")
	tendScript     = load(evenIfFull, "common", "consumer", "tend")
	leaveScript    = load(evenIfFull, "common", "consumer", "leave")
	holdScript     = load(evenIfFull, "common", "hold")
	aliveScript    = load(readOnly, "common", "alive")
	countScript    = load(readOnly, "common", "count")
	describeScript = load(readOnly, "describe")
	groupsScript   = load(readOnly, "common", "groups")
	delayScript    = load("", "delay")
	journalScript  = load("", "journal")
)

func load(flags string, parts ...string) script {
	source := []byte(flags)
	for _, part := range parts {
		text, err := luaFiles.ReadFile("lua/" + part + ".lua")
		if err != nil {
			panic(err)
		}
		source = append(source, text...)
	}
	return script(source)
}

func (s script) call(keys []string, args ...any) *goredis.Cmd {
	all := append(make([]any, 0, 3+len(keys)+len(args)), "EVAL", string(s), len(keys))
	for _, key := range keys {
		all = append(all, key)
	}
	return command(append(all, args...)...)
}
