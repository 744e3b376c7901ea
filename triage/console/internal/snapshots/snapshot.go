// Package snapshots copies a parking queue into memory, for the console to page, filter and chart.
package snapshots

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/triage"
)

// defaultBytes holds about 250,000 letters with small payloads.
const defaultBytes = 256 << 20

// Options configure a snapshot. The zero value is valid.
type Options struct {
	// Redaction applies to all that the snapshot returns, and to all that its filters see. Causes' ids
	// come from the redacted errors, so a filter that names one needs the same Redaction.
	Redaction triage.Redaction
	// MaxBytes ends the scan when the copy takes about so much memory. The default is defaultBytes.
	MaxBytes int
}

// Snapshot is a copy of a parking queue in memory, which can be paged, filtered
// and charted without touching the broker, also while it is being filled. It
// holds nothing on the broker once Fill has returned, and never changes after
// that: take a new one to see what is new. It is safe for concurrent use.
type Snapshot struct {
	queue   string
	options Options
	done    chan struct{}

	mu      sync.Mutex
	state   State
	entries []*entry // only ever appended to
	// searches are the latest filters' results, the most recently used last.
	searches []*search
}

// State says how far a snapshot can be trusted.
type State struct {
	// TakenAt is when the scan began. It is zero until then.
	TakenAt time.Time
	// Letters counts those that are copied so far, and Bytes estimates their memory.
	Letters, Bytes int
	// Done is set once the scan has ended. The copy is complete if Err is nil then.
	Done bool
	Err  error
}

// New returns an empty snapshot of a queue.
func New(queue string, options Options) *Snapshot {
	options.MaxBytes = cmp.Or(options.MaxBytes, defaultBytes)
	return &Snapshot{queue: queue, options: options, done: make(chan struct{})}
}

// State returns the present state.
func (s *Snapshot) State() State {
	state, _ := s.contents()
	return state
}

func (s *Snapshot) contents() (State, []*entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state, s.entries
}

// Fill scans the queue into the snapshot, and returns its state's Err. Call it once.
// If the queue does not fit, it keeps the first letters, and wraps [brokers.ErrIncomplete].
func (s *Snapshot) Fill(ctx context.Context, broker *brokers.Broker) error {
	s.mu.Lock()
	s.state.TakenAt = time.Now()
	s.mu.Unlock()

	c := copier{Snapshot: s, texts: map[string]string{}, block: &block{}}
	err := broker.Driver().Scan(ctx, s.queue, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		for i := range page {
			if err := c.add(&page[i]); err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
	c.block.seal(&c.compressor)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Done, s.state.Err = true, err
	close(s.done)
	return err
}

// Wait returns when the scan or ctx has ended.
func (s *Snapshot) Wait(ctx context.Context) {
	select {
	case <-s.done:
	case <-ctx.Done():
	}
}

// Letter returns the letter with that letter id, if it has been copied.
func (s *Snapshot) Letter(id string) (letter deadletter.Letter, found bool, err error) {
	_, entries := s.contents()
	at := slices.IndexFunc(entries, func(e *entry) bool { return e.ID == id })
	if at < 0 {
		return letter, false, nil
	}
	e := entries[at]
	message, err := e.block.message(e.place)
	if err != nil {
		return letter, false, fmt.Errorf("letter %s: %w", id, err)
	}
	message.Payload = e.payload
	letter = deadletter.Read(message, s.queue)
	return s.options.Redaction.Apply(&letter), true, nil
}

// Teach spares a watcher a scan of its own, if the snapshot is complete.
func (s *Snapshot) Teach(watcher *triage.Watcher) {
	state, entries := s.contents()
	if !state.Done || state.Err != nil {
		return
	}
	parkedAt := make([]time.Time, len(entries))
	for i, e := range entries {
		parkedAt[i] = e.LastFailedAt
	}
	watcher.Learn(s.queue, state.TakenAt, parkedAt)
}

// Summary is what a list shows of a letter.
type Summary struct {
	ID, MessageID, BusinessID, TraceID string
	Reason                             deadletter.Reason
	Origin                             string
	ErrorType, Error                   string
	LastFailedAt                       time.Time
	Attempts                           deadletter.Count
	Replays                            int
}

// entry keeps what lists and filters need of a letter, redacted. Whole letters would take three times the memory.
type entry struct {
	Summary
	causeID             string
	inferred, topicOnly bool

	key, shownPayload       []byte
	headers, failureHeaders deadletter.Headers
	replays                 []deadletter.Event

	// The message as it is parked is payload, and the rest in a block.
	payload []byte
	block   *block
	place   int
}

// fill sets the fields that a filter or a diagnosis reads.
func (e *entry) fill(l *deadletter.Letter) {
	l.ID, l.MessageID, l.BusinessID, l.TraceID = e.ID, e.MessageID, e.BusinessID, e.TraceID
	l.Reason, l.Origin.Queue, l.Error.Type, l.Error.Message = e.Reason, e.Origin, e.ErrorType, e.Error
	l.Origin.Inferred, l.Origin.TopicOnly = e.inferred, e.topicOnly
	l.LastFailedAt, l.Attempts, l.Replays, l.History = e.LastFailedAt, e.Attempts, e.Replays, e.replays
	l.Message.Key, l.Message.Payload, l.Message.Headers, l.FailureHeaders = e.key, e.shownPayload, e.headers, e.failureHeaders
}

// copier is the state of Fill.
type copier struct {
	*Snapshot
	texts      map[string]string
	block      *block
	compressor compressor
	bytes      int
}

func (c *copier) add(parked *deadletter.Envelope) error {
	if c.bytes >= c.options.MaxBytes {
		return fmt.Errorf("%w: only the first %d fit in the %d MiB of a snapshot", brokers.ErrIncomplete, len(c.entries), c.options.MaxBytes>>20)
	}
	letter, rest := deadletter.Read(*parked, c.queue), *parked
	rest.Payload = nil
	encoded, err := rest.MarshalJSON()
	if err != nil {
		return fmt.Errorf("letter %s: %w", letter.ID, err)
	}
	e := c.newEntry(&letter, parked.Payload)
	e.block, e.place = c.block, c.block.add(encoded)
	if len(c.block.data) >= blockBytes {
		c.bytes += c.block.seal(&c.compressor)
		c.block = &block{}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = append(c.entries, e)
	c.state.Letters, c.state.Bytes = len(c.entries), c.bytes
	return nil
}

// newEntry copies all that it keeps, which could otherwise keep a whole page of messages in memory.
func (c *copier) newEntry(letter *deadletter.Letter, payload []byte) *entry {
	const entryBytes, eventBytes = 400, 224
	shown := c.options.Redaction.Apply(letter)
	e := &entry{
		Summary: Summary{
			ID: c.own(shown.ID), MessageID: c.own(shown.MessageID), BusinessID: c.own(shown.BusinessID), TraceID: c.own(shown.TraceID),
			Reason: deadletter.Reason(c.share(string(shown.Reason))), Origin: c.share(shown.Origin.Queue),
			ErrorType: c.share(shown.Error.Type), Error: c.share(shown.Error.Message),
			LastFailedAt: shown.LastFailedAt, Attempts: shown.Attempts, Replays: shown.Replays,
		},
		causeID: c.share(triage.CauseOf(&shown)), inferred: shown.Origin.Inferred, topicOnly: shown.Origin.TopicOnly,
		key: bytes.Clone(shown.Message.Key), payload: bytes.Clone(payload),
		headers: c.ownHeaders(shown.Message.Headers), failureHeaders: c.ownHeaders(shown.FailureHeaders),
	}
	if e.shownPayload = e.payload; !bytes.Equal(shown.Message.Payload, payload) {
		e.shownPayload = bytes.Clone(shown.Message.Payload)
		c.bytes += len(e.shownPayload)
	}
	for _, event := range shown.History {
		if event.Traceparent != "" {
			e.replays = append(e.replays, deadletter.Event{Traceparent: c.own(event.Traceparent)})
		}
	}
	c.bytes += entryBytes + eventBytes*len(e.replays) + len(e.key) + len(payload)
	return e
}

func (c *copier) own(text string) string {
	c.bytes += len(text)
	return strings.Clone(text)
}

// share keeps one copy of a text that letters are likely to repeat.
func (c *copier) share(text string) string {
	const most = 4096
	shared, found := c.texts[text]
	if !found {
		if len(c.texts) == most {
			clear(c.texts)
		}
		shared = c.own(text)
		c.texts[shared] = shared
	}
	return shared
}

func (c *copier) ownHeaders(headers deadletter.Headers) deadletter.Headers {
	const headerBytes = 48
	owned := (&deadletter.Envelope{Headers: headers}).Clone().Headers
	for i, header := range owned {
		if text, isText := header.Value.(string); isText {
			owned[i].Value = c.share(text)
		} else {
			c.bytes += len(header.Text())
		}
		owned[i].Name = c.share(header.Name)
		c.bytes += headerBytes
	}
	return owned
}
