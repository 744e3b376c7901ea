package redis

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"

	goredis "github.com/redis/go-redis/v9"

	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// A round trip carries about this much at most, so that it ends well inside replyTimeout.
	tripCommands = 2048
	tripBytes    = 4 << 20
	// redisReadBytes is how much of a connection Redis reads at a time.
	redisReadBytes = 16 << 10
)

// pipeline sends the commands of all callers on one connection. Whatever arrives during
// a round trip shares the next one, and its fsync; on an idle connection nothing waits.
type pipeline struct {
	shared  *link
	woken   chan struct{}
	stopped chan struct{}

	mu   sync.Mutex
	jobs []*job
}

type job struct {
	ctx      context.Context //nolint:containedctx // A job whose caller has left is not sent.
	commands []*goredis.Cmd
	// bytes is set for commands that store messages, of which only the errors are read.
	bytes    int
	followUp followUp
	done     chan struct{}
}

// followUp is a command that ends a round trip, once for all the jobs that want it. Nothing depends on its result.
type followUp struct {
	// bell is a key to ring.
	bell string
	// member is a name to add to set.
	set, member string
}

func (f followUp) command() *goredis.Cmd {
	if f.bell != "" {
		return command("XADD", f.bell, "NOMKSTREAM", "MAXLEN", 1, "*", "ring", "")
	}
	return command("SADD", f.set, f.member)
}

func startPipeline(shared *link) *pipeline {
	p := &pipeline{shared: shared, woken: make(chan struct{}, 1), stopped: make(chan struct{})}
	go p.run()
	return p
}

func command(args ...any) *goredis.Cmd { return goredis.NewCmd(context.Background(), args...) }

// exec sends commands in order. Without an error each has its own result; after one they must not be touched.
func (p *pipeline) exec(ctx context.Context, commands ...*goredis.Cmd) error {
	return p.submit(&job{ctx: ctx, commands: commands})
}

func (p *pipeline) submit(j *job) error {
	if err := context.Cause(p.shared.life); err != nil {
		return err
	}
	j.done = make(chan struct{})
	p.mu.Lock()
	p.jobs = append(p.jobs, j)
	p.mu.Unlock()
	wake.Up(p.woken)
	select {
	case <-j.done:
		return nil
	case <-j.ctx.Done():
		return j.ctx.Err()
	case <-p.shared.life.Done():
		return context.Cause(p.shared.life)
	}
}

// all is exec for commands of which none may fail.
func (p *pipeline) all(ctx context.Context, commands ...*goredis.Cmd) error {
	if err := p.exec(ctx, commands...); err != nil {
		return err
	}
	for _, c := range commands {
		if err := c.Err(); err != nil {
			return err
		}
	}
	return nil
}

// one returns a command with its result.
func (p *pipeline) one(ctx context.Context, c *goredis.Cmd) *goredis.Cmd {
	if err := p.exec(ctx, c); err != nil {
		return goredis.NewCmdResult(nil, err)
	}
	return c
}

func (p *pipeline) do(ctx context.Context, args ...any) *goredis.Cmd {
	return p.one(ctx, command(args...))
}

func (p *pipeline) run() {
	defer close(p.stopped)
	for p.shared.life.Err() == nil {
		jobs := p.take()
		if len(jobs) == 0 {
			select {
			case <-p.woken:
			case <-p.shared.life.Done():
			}
			continue
		}
		// Each command gets its own error, but that of a closed driver has a better name.
		if err := p.shared.use(func(client *goredis.Client) error { return p.trip(client, jobs) }); err != nil && p.shared.life.Err() != nil {
			return
		}
		for _, j := range jobs {
			close(j.done)
		}
		if len(jobs) > 1 {
			runtime.Gosched() // Callers that send again at once then share the next trip.
		}
	}
}

// trip puts the messages of a large one in a transaction. Redis reads a connection in small
// parts, and flushes its file after each part that wrote; a transaction writes once, at its end.
func (p *pipeline) trip(client *goredis.Client, jobs []*job) error {
	var stores, others, followUps []*goredis.Cmd
	bytes, wanted := 0, map[followUp]bool{{}: true}
	for _, j := range jobs {
		if bytes += j.bytes; j.bytes > 0 {
			stores = append(stores, j.commands...)
		} else {
			others = append(others, j.commands...)
		}
		if !wanted[j.followUp] {
			wanted[j.followUp], followUps = true, append(followUps, j.followUp.command())
		}
	}
	send := func(commands ...[]*goredis.Cmd) error {
		pipe := client.Pipeline()
		for _, c := range slices.Concat(commands...) {
			_ = pipe.Process(p.shared.life, c) // It only queues.
		}
		_, err := pipe.Exec(p.shared.life)
		return err
	}
	if len(stores) < 2 || bytes < redisReadBytes {
		return send(stores, followUps, others)
	}

	begin, commit := command("MULTI"), command("EXEC")
	err := send([]*goredis.Cmd{begin}, stores, []*goredis.Cmd{commit}, followUps, others)
	switch {
	case isRefusal(begin.Err()): // They ran one by one.
	case goredis.HasErrorPrefix(commit.Err(), "EXECABORT"): // None ran, and one that is refused must not fail the others.
		return send(stores, followUps)
	default:
		shareResults(commit, stores)
	}
	return err
}

// shareResults gives each command of a transaction its part of EXEC's reply.
func shareResults(commit *goredis.Cmd, commands []*goredis.Cmd) {
	results, err := commit.Slice()
	if err == nil && len(results) != len(commands) {
		err = fmt.Errorf("Redis answered %d of %d commands", len(results), len(commands))
	}
	for i, c := range commands {
		if err != nil {
			c.SetErr(err)
		} else if results[i] == nil {
			c.SetErr(goredis.Nil)
		} else if failure, failed := results[i].(error); failed {
			c.SetErr(failure)
		}
	}
}

func (p *pipeline) take() (jobs []*job) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var taken, commands, bytes int
	for ; taken < len(p.jobs) && commands < tripCommands && bytes < tripBytes; taken++ {
		if j := p.jobs[taken]; j.ctx.Err() == nil {
			jobs, commands, bytes = append(jobs, j), commands+len(j.commands), bytes+j.bytes
		}
	}
	clear(p.jobs[:taken])
	p.jobs = p.jobs[taken:]
	return jobs
}
