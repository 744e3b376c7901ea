package snapshots

import (
	"cmp"
	"context"
	"encoding/json"
	"runtime"
	"slices"
	"sync"
	"time"

	"strings"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

// View is the part of a snapshot that matches a filter.
type View struct {
	State State
	// Examined counts the letters that the filter has been tried on. If it is below State.Letters, ask again.
	Examined int
	// Count is how many matched.
	Count int
	// ByReason counts them as if the filter named no reason, cause or limit, to show what else there is.
	ByReason  map[deadletter.Reason]int
	Causes    []triage.Cause
	Histogram Histogram

	matches []*entry
}

// View filters the letters that are copied so far. If ctx ends first, it returns the
// matches so far, and goes on for a few seconds, so that the same call gets further.
// The only error is an invalid filter's.
func (s *Snapshot) View(ctx context.Context, filter triage.Filter) (*View, error) {
	if _, err := (triage.Filter{Limit: filter.Limit}).Matcher(); err != nil {
		return nil, err
	}
	// Reasons and causes are what people click through, and are too cheap to be worth remembering.
	costly := filter
	costly.Reasons, costly.Causes, costly.Limit = nil, nil, 0
	costly.Redaction = triage.Redaction{} // The entries have had it.
	found, err := s.search(costly)
	if err != nil {
		return nil, err
	}
	state, entries := s.contents()
	matches, examined := found.through(ctx, entries)

	v := &View{State: state, Examined: min(examined, state.Letters), ByReason: map[deadletter.Reason]int{}}
	diagnosis := triage.Diagnosis{Queue: s.queue}
	var letter deadletter.Letter
	for _, e := range matches {
		v.ByReason[e.Reason]++
		isCause := func(id string) bool { return strings.EqualFold(id, e.causeID) }
		if len(filter.Reasons) > 0 && !slices.Contains(filter.Reasons, e.Reason) || len(filter.Causes) > 0 && !slices.ContainsFunc(filter.Causes, isCause) ||
			filter.Limit > 0 && len(v.matches) == filter.Limit {
			continue
		}
		v.matches = append(v.matches, e)
		e.fill(&letter)
		diagnosis.Add(e.causeID, &letter)
	}
	v.Count, v.Causes, v.Histogram = len(v.matches), diagnosis.Causes(), histogram(v.matches)
	return v, nil
}

// Letters returns up to n matches, newest first, after skipping some. Those without a time come last.
func (v *View) Letters(skip, n int) []Summary {
	type ranked struct {
		at    int64
		index int
	}
	order := make([]ranked, len(v.matches))
	for i, e := range v.matches {
		order[len(order)-1-i] = ranked{e.LastFailedAt.UnixMilli(), i} // A queue is nearly in order.
	}
	slices.SortFunc(order, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.at, a.at), cmp.Compare(b.index, a.index)) })
	order = order[min(max(skip, 0), len(order)):]
	page := make([]Summary, min(max(n, 0), len(order)))
	for i := range page {
		page[i] = v.matches[order[i].index].Summary
	}
	return page
}

// search is a filter's progress through a snapshot.
type search struct {
	key     string
	matcher func(*deadletter.Letter) bool

	mu       sync.Mutex
	matches  []*entry
	examined int
	// wanted is what it has been asked to examine. It stops early when nobody has waited since abandonAt.
	wanted    []*entry
	waiting   int
	abandonAt time.Time
	// idle is closed when its goroutine ends, and nil when there is none.
	idle chan struct{}
}

func (s *Snapshot) search(filter triage.Filter) (*search, error) {
	const remembered = 16
	matcher, err := filter.Matcher()
	if err != nil {
		return nil, err
	}
	key, err := json.Marshal(filter)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	found := &search{key: string(key), matcher: matcher}
	if at := slices.IndexFunc(s.searches, func(other *search) bool { return other.key == found.key }); at >= 0 {
		found = s.searches[at]
		s.searches = slices.Delete(s.searches, at, at+1)
	} else if len(s.searches) == remembered {
		s.searches = slices.Delete(s.searches, 0, 1)
	}
	s.searches = append(s.searches, found)
	return found, nil
}

// through returns the matches among the entries, or among the first of them if ctx ends.
func (s *search) through(ctx context.Context, entries []*entry) (matches []*entry, examined int) {
	const patience = 5 * time.Second
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(entries) > len(s.wanted) {
		s.wanted = entries
	}
	if s.examined >= len(entries) {
		return s.matches, s.examined
	}
	if s.idle == nil {
		s.idle = make(chan struct{})
		go s.run()
	}
	idle := s.idle
	s.waiting++
	s.mu.Unlock()
	select {
	case <-idle:
	case <-ctx.Done():
	}
	s.mu.Lock()
	s.waiting--
	s.abandonAt = time.Now().Add(patience)
	return s.matches, s.examined
}

func (s *search) run() {
	const share = 1024
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.examined < len(s.wanted) && (s.waiting > 0 || time.Now().Before(s.abandonAt)) {
		next := s.wanted[s.examined:min(s.examined+share*runtime.GOMAXPROCS(0), len(s.wanted))]
		s.mu.Unlock()
		matched := make([]bool, len(next))
		var workers sync.WaitGroup
		for start := 0; start < len(next); start += share {
			workers.Go(func() {
				var letter deadletter.Letter
				for i := start; i < min(start+share, len(next)); i++ {
					next[i].fill(&letter)
					matched[i] = s.matcher(&letter)
				}
			})
		}
		workers.Wait()
		s.mu.Lock()
		for i, e := range next {
			if matched[i] {
				s.matches = append(s.matches, e)
			}
		}
		s.examined += len(next)
	}
	close(s.idle)
	s.idle = nil
}
