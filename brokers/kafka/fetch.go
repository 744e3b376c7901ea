package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/internal/wake"
)

const (
	// troublePause keeps the client from asking again at once for a partition that it could not read.
	troublePause    = time.Second
	troubleInterval = 30 * time.Second
)

func (s *stream) fetch() {
	for s.live.Err() == nil {
		s.mu.Lock()
		full := s.isFull()
		s.mu.Unlock()
		if full {
			select {
			case <-s.drained:
			case <-s.live.Done():
			}
			continue
		}
		fetches := s.client.PollFetches(s.live)
		fetches.EachError(func(name string, index int32, err error) {
			_, isGroups := errors.AsType[*kgo.ErrGroupSession](err)
			switch id := (partitionID{name, index}); {
			case isGroups && (isFatal(err) || s.failedJoins.Add(1) >= joinFailures):
				s.end(fmt.Errorf("cannot join group %q: %w", groupID(s.sub), err))
			case isFatal(err) || errors.Is(err, kgo.ErrClientClosed):
				s.end(s.kafka.orClosed(fmt.Errorf("cannot read topic %q: %w", name, err)))
			case !isGroups && isLasting(err):
				s.rest(id)
				s.complain(id, err)
			}
		})
		fetches.EachPartition(s.acceptAll)
		s.client.AllowRebalance()
		wake.Up(s.arrived)
	}
}

func (s *stream) acceptAll(fetched kgo.FetchTopicPartition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.partitions[partitionID{fetched.Topic, fetched.Partition}]
	if p == nil || p.revoked.Err() != nil {
		return
	}
	for _, record := range fetched.Records {
		if record.Offset < p.fetched { // The log was cut back, so its offsets now mean other records.
			p = s.own(p.partitionID, parseProgress(record.Offset, ""))
		}
		s.accept(p, record)
	}
}

// isLasting matches a partition's errors that waiting for a new leader or topic would not cure.
func isLasting(err error) bool {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return false
	}
	return !kerr.IsRetriable(err)
}

func (s *stream) ReportTrouble(report func(error)) { s.report.Store(&report) }

// complain reports a partition's trouble, unless it just has.
func (s *stream) complain(id partitionID, trouble error) {
	report := s.report.Load()
	s.mu.Lock()
	isDue := report != nil && time.Since(s.reported[id]) > troubleInterval
	if isDue {
		s.reported[id] = time.Now()
	}
	s.mu.Unlock()
	if isDue {
		(*report)(id.blame(trouble))
	}
}

// rest pauses a partition that cannot be read, while the others go on.
func (s *stream) rest(id partitionID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.partitions[id]
	if p == nil || p.revoked.Err() != nil {
		return
	}
	s.setPaused(p, true)
	time.AfterFunc(troublePause, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if p.revoked.Err() == nil && s.live.Err() == nil { // If it holds too much, its next record pauses it again.
			s.setPaused(p, false)
		}
	})
}
