package kafka

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/internal/intake"
)

// A client sends some of its requests to the seeds for as long as it lives. One that
// refuses costs nothing, but a silent one would hold each such request for 10 to 20 s.

// seeds are those that clients are given.
type seeds struct {
	mu     sync.Mutex
	usable []string
	probes sync.WaitGroup
}

func (s *seeds) current() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.usable
}

// setSilentSeedsAside leaves out the seeds that do not answer when another does, each until it answers.
func (k *kafka) setSilentSeedsAside(ctx context.Context) {
	const askAgainAfter = 5 * time.Second
	for _, seed := range k.silentSeeds(ctx) {
		k.changeSeeds(func(usable []string) []string {
			return slices.DeleteFunc(usable, func(other string) bool { return other == seed })
		})
		k.seeds.probes.Go(func() {
			for !k.answers(k.open, seed) {
				if !intake.Sleep(k.open, askAgainAfter) {
					return
				}
			}
			k.changeSeeds(func(usable []string) []string { return append(usable, seed) })
		})
	}
}

// silentSeeds asks all at once. If none answers, it singles out none.
func (k *kafka) silentSeeds(ctx context.Context) []string {
	const headStart = time.Second
	all := slices.Compact(slices.Sorted(slices.Values(k.config.Seeds)))
	if len(all) == 1 {
		return nil
	}
	asking, stop := context.WithCancel(ctx)
	defer stop()
	var mu sync.Mutex
	var silent []string
	var anyAnswered bool
	var asked sync.WaitGroup
	for _, seed := range all {
		asked.Go(func() {
			answered := k.answers(asking, seed)
			mu.Lock()
			defer mu.Unlock()
			if answered {
				anyAnswered = true
				time.AfterFunc(headStart, stop)
			} else if asking.Err() != nil {
				silent = append(silent, seed)
			}
		})
	}
	if asked.Wait(); !anyAnswered {
		return nil
	}
	return silent
}

// answers reports whether a Kafka broker is there, even one that refuses the user.
func (k *kafka) answers(ctx context.Context, seed string) bool {
	client, err := k.newClient(ctx, kgo.SeedBrokers(seed))
	if err != nil {
		return false
	}
	defer client.Close()
	err = client.Ping(ctx)
	_, refused := errors.AsType[*kerr.Error](err)
	return err == nil || refused
}

func (k *kafka) changeSeeds(change func([]string) []string) {
	k.seeds.mu.Lock()
	defer k.seeds.mu.Unlock()
	k.seeds.usable = change(slices.Clone(k.seeds.usable))
	_ = k.client.UpdateSeedBrokers(k.seeds.usable...) // The client has parsed them before.
}
