package main

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// story prints each order's fate, and knows when all are told. A real service needs none of this.
type story struct {
	began   time.Time
	changed chan struct{}

	mu    sync.Mutex
	ended map[string]bool
	ends  int
}

func newStory() *story {
	return &story{began: time.Now(), changed: make(chan struct{}, 1), ended: map[string]bool{}}
}

func (s *story) tell(order, fate, detail string) {
	fmt.Printf("%5.1fs  %s  %-8s  %s\n", time.Since(s.began).Seconds(), order, fate, detail)
}

func (s *story) end(order, fate, detail string) {
	s.tell(order, fate, detail)
	s.mu.Lock()
	s.ended[order] = true
	s.ends++
	s.mu.Unlock()
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

func (s *story) hasEnded(orders []*message.Message) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !slices.ContainsFunc(orders, func(order *message.Message) bool { return !s.ended[order.UUID] })
}

func (s *story) awaitEnds(ctx context.Context, orders []*message.Message) {
	for !s.hasEnded(orders) && ctx.Err() == nil {
		select {
		case <-s.changed:
		case <-ctx.Done():
		}
	}
}

func (s *story) countEnds() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ends
}

// awaitQuiet waits for the backlog to end, and then for a second without news.
func (s *story) awaitQuiet(ctx context.Context, backlog int) {
	for ctx.Err() == nil {
		select {
		case <-s.changed:
		case <-ctx.Done():
		case <-time.After(time.Second):
			if s.countEnds() >= backlog {
				fmt.Println("\nNo more orders are waiting.")
				return
			}
		}
	}
}

// troubleOnly drops the log lines that the story already tells.
type troubleOnly struct{ slog.Handler }

func (h troubleOnly) Handle(ctx context.Context, record slog.Record) error {
	if record.Message == "retrying" || record.Message == "parked" {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}
