package triage

import (
	"bytes"
	"cmp"
	"compress/flate"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
)

// DefaultSnapshotBytes holds about 250,000 letters with small payloads.
const DefaultSnapshotBytes = 256 << 20

// SnapshotOptions configure a snapshot. The zero value is valid.
type SnapshotOptions struct {
	// Redaction applies to all that the snapshot returns, and to all that its filters see. Causes' ids
	// come from the redacted errors, so a filter that names one needs the same Redaction.
	Redaction Redaction
	// MaxBytes ends the scan when the copy takes about so much memory. The default is [DefaultSnapshotBytes].
	MaxBytes int
}

// Snapshot is a copy of a parking queue in memory, which can be paged, filtered
// and charted without touching the broker, also while it is being filled. It
// holds nothing on the broker once Fill has returned, and never changes after
// that: take a new one to see what is new. It is safe for concurrent use.
type Snapshot struct {
	queue   string
	options SnapshotOptions
	done    chan struct{}

	mu      sync.Mutex
	state   SnapshotState
	entries []*entry // only ever appended to
	// searches are the latest filters' results, the most recently used last.
	searches []*search
}

// SnapshotState says how far a snapshot can be trusted.
type SnapshotState struct {
	// TakenAt is when the scan began. It is zero until then.
	TakenAt time.Time
	// Letters counts those that are copied so far, and Bytes estimates their memory.
	Letters, Bytes int
	// Done is set once the scan has ended. The copy is complete if Err is nil then.
	Done bool
	Err  error
}

// NewSnapshot returns an empty snapshot of a queue.
func NewSnapshot(queue string, options SnapshotOptions) *Snapshot {
	options.MaxBytes = cmp.Or(options.MaxBytes, DefaultSnapshotBytes)
	return &Snapshot{queue: queue, options: options, done: make(chan struct{})}
}

// State returns the present state.
func (s *Snapshot) State() SnapshotState {
	state, _ := s.contents()
	return state
}

func (s *Snapshot) contents() (SnapshotState, []*entry) {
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

	c := copier{Snapshot: s, diagnosis: Diagnosis{Queue: s.queue}, texts: map[string]string{}, block: &block{}}
	err := browse(ctx, broker, s.queue, Filter{}, c.add)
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
	causeID string
	// cause counts nothing, and never changes: a view counts in a copy.
	cause *Cause

	key, shownPayload       []byte
	headers, failureHeaders deadletter.Headers
	replays                 []deadletter.Event

	// The message as it is parked is payload, and the rest in a block.
	payload []byte
	block   *block
	place   int
}

// fill sets the fields that a Filter reads.
func (e *entry) fill(l *deadletter.Letter) {
	l.ID, l.MessageID, l.BusinessID, l.TraceID = e.ID, e.MessageID, e.BusinessID, e.TraceID
	l.Reason, l.Origin.Queue, l.Error.Type, l.Error.Message = e.Reason, e.Origin, e.ErrorType, e.Error
	l.LastFailedAt, l.Attempts, l.Replays, l.History = e.LastFailedAt, e.Attempts, e.Replays, e.replays
	l.Message.Key, l.Message.Payload, l.Message.Headers, l.FailureHeaders = e.key, e.shownPayload, e.headers, e.failureHeaders
}

// copier is the state of Fill.
type copier struct {
	*Snapshot
	diagnosis  Diagnosis
	texts      map[string]string
	block      *block
	compressor compressor
	bytes      int
}

func (c *copier) add(letter *deadletter.Letter, parked *deadletter.Envelope) error {
	if c.bytes >= c.options.MaxBytes {
		return fmt.Errorf("%w: only the first %d fit in the %d MiB of a snapshot", brokers.ErrIncomplete, len(c.entries), c.options.MaxBytes>>20)
	}
	rest := *parked
	rest.Payload = nil
	encoded, err := rest.MarshalJSON()
	if err != nil {
		return fmt.Errorf("letter %s: %w", letter.ID, err)
	}
	e := c.newEntry(letter, parked.Payload)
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
	id := CauseOf(&shown)
	e := &entry{
		Summary: Summary{
			ID: c.own(shown.ID), MessageID: c.own(shown.MessageID), BusinessID: c.own(shown.BusinessID), TraceID: c.own(shown.TraceID),
			Reason: deadletter.Reason(c.share(string(shown.Reason))), Origin: c.share(shown.Origin.Queue),
			ErrorType: c.share(shown.Error.Type), Error: c.share(shown.Error.Message),
			LastFailedAt: shown.LastFailedAt, Attempts: shown.Attempts, Replays: shown.Replays,
		},
		causeID: c.share(id), cause: c.diagnosis.causeFor(id, &shown),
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

// blockBytes is enough to compress well, and little to unpack for one letter.
const blockBytes = 128 << 10

// block is a run of messages in JSON. Their failure headers are so alike that they shrink to a tenth.
type block struct {
	mu     sync.Mutex
	data   []byte
	count  int
	sealed bool
}

type compressor struct {
	out    bytes.Buffer
	writer *flate.Writer
}

func (b *block) add(encoded []byte) (place int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, encoded...)
	b.count++
	return b.count - 1
}

// seal compresses the block, and returns its size. Nothing here can fail: the level is valid, and the output is memory.
func (b *block) seal(c *compressor) int {
	if c.writer == nil {
		c.writer, _ = flate.NewWriter(nil, flate.BestSpeed)
	}
	c.out.Reset()
	c.writer.Reset(&c.out)
	_, _ = c.writer.Write(b.data)
	_ = c.writer.Close()

	b.mu.Lock()
	defer b.mu.Unlock()
	b.data, b.sealed = bytes.Clone(c.out.Bytes()), true
	return len(b.data)
}

func (b *block) message(place int) (message deadletter.Envelope, err error) {
	b.mu.Lock()
	data, sealed := b.data, b.sealed
	b.mu.Unlock()
	decoder := json.NewDecoder(bytes.NewReader(data))
	if sealed {
		decoder = json.NewDecoder(flate.NewReader(bytes.NewReader(data)))
	}
	var encoded json.RawMessage
	for range place + 1 {
		if err := decoder.Decode(&encoded); err != nil {
			return message, err
		}
	}
	err = json.Unmarshal(encoded, &message)
	return message, err
}

// Learn takes a queue's oldest letter from a complete snapshot, which spares the watcher a scan of its own.
func (w *Watcher) Learn(s *Snapshot) {
	state, entries := s.contents()
	if !state.Done || state.Err != nil {
		return
	}
	reading := Reading{Queue: s.queue, Depth: state.Letters, ScannedAt: state.TakenAt}
	for _, e := range entries {
		reading.see(e.LastFailedAt)
	}
	w.queues.Store(s.queue, &watched{Reading: reading})
}
