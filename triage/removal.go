package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Tally counts letters.
type Tally struct {
	Count    int                       `json:"count"`
	ByReason map[deadletter.Reason]int `json:"by_reason"`
	// UnknownIDs are the filter's ids that no matching letter has.
	UnknownIDs []string `json:"unknown_ids,omitempty"`
}

func (t *Tally) add(reason deadletter.Reason) {
	t.Count++
	t.ByReason[reason]++
}

// unseenIDs tracks which of a filter's ids no letter has had yet.
type unseenIDs map[string]bool

func (u unseenIDs) see(letter *deadletter.Letter) {
	delete(u, letter.ID)
	delete(u, letter.MessageID)
}

func (u unseenIDs) sorted() []string { return slices.Sorted(maps.Keys(u)) }

// Selection is the letters that matched a filter at one moment. Discard and Move
// take those of them that are still parked, and no others. Use it once.
type Selection struct {
	Tally
	// Progress, if set, is told how many have been removed so far.
	Progress func(removed int)

	broker  *brokers.Broker
	queue   string
	filter  Filter
	pending map[letterKey]int32
	saved   bool
	// matches stands in for pending in a selection that is made as it goes.
	matches func(*deadletter.Letter) bool
	unseen  unseenIDs
}

// Select reads the queue, and changes nothing.
func Select(ctx context.Context, broker *brokers.Broker, queue string, filter Filter) (*Selection, error) {
	s := &Selection{
		Tally: Tally{ByReason: map[deadletter.Reason]int{}}, broker: broker, queue: queue, filter: filter, pending: map[letterKey]int32{},
	}
	unseen := unseenIDs(newSet(filter.IDs))
	err := browse(ctx, broker, queue, filter, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
		unseen.see(letter)
		s.add(letter.Reason)
		s.pending[keyOf(letter)]++
		return nil
	})
	if err != nil {
		return nil, err
	}
	s.UnknownIDs = unseen.sorted()
	return s, nil
}

// Save writes the letters as Export does, and leaves them parked. Discard then takes only those that were written.
func (s *Selection) Save(ctx context.Context, out io.Writer) error {
	e, written := newExporter(out, s.queue, Redaction{}), map[letterKey]int32{}
	err := browse(ctx, s.broker, s.queue, Filter{}, func(letter *deadletter.Letter, message *deadletter.Envelope) error {
		key := keyOf(letter)
		if written[key] == s.pending[key] {
			return nil
		}
		written[key]++
		return e.write(letter, message)
	})
	if err = cmp.Or(err, e.out.Flush()); err == nil {
		s.pending, s.saved = written, true
	}
	return err
}

// DiscardOptions need Save or NoSave, unless the selection has been saved.
type DiscardOptions struct {
	// Save gets the letters as Export writes them, before they are removed. If it has
	// a method Sync, as a file does, that is called first too.
	Save io.Writer
	// SavedAs names the copy in the audit trail.
	SavedAs string
	// NoSave waives the copy: the letters are gone for good.
	NoSave   bool
	Operator Operator
}

// Discard removes the letters. The tally is valid even with an error.
func (s *Selection) Discard(ctx context.Context, options DiscardOptions) (Tally, error) {
	detail := "without a copy"
	if options.Save != nil || s.saved && !options.NoSave {
		detail = "saved to " + cmp.Or(options.SavedAs, "a file")
	} else if !options.NoSave {
		return Tally{}, errors.New("discarding needs Save, or NoSave to waive it")
	}
	return s.remove(ctx, options.Operator, "discard", detail, func(page parcel, audit *recorder) (parcel, error) {
		if options.Save != nil {
			if err := s.save(page, options.Save); err != nil {
				return parcel{}, fmt.Errorf("cannot save the letters, so they stay parked: %w", err)
			}
		}
		if err := audit.note(ctx, page.letters); err != nil {
			return parcel{}, err
		}
		return page, nil
	})
}

func (s *Selection) save(page parcel, out io.Writer) error {
	e := newExporter(out, s.queue, Redaction{})
	for i, l := range page.letters {
		if err := e.write(&deadletter.Letter{ID: l.ID, MessageID: l.MessageID, Reason: l.Reason}, &page.messages[i]); err != nil {
			return err
		}
	}
	if err := e.out.Flush(); err != nil {
		return err
	}
	if file, ok := out.(interface{ Sync() error }); ok {
		return file.Sync()
	}
	return nil
}

// Move carries the letters, as they are, to the parking queue of the same name on another
// broker. Each is removed only after its copy is confirmed. The tally is valid even with an error.
func (s *Selection) Move(ctx context.Context, to *brokers.Broker, operator Operator) (Tally, error) {
	if err := refuseSame(s.broker, to); err != nil {
		return Tally{}, err
	}
	checked := false
	return s.remove(ctx, operator, "move", "to "+to.String(), func(page parcel, audit *recorder) (parcel, error) {
		if !checked {
			if err := refuseAlias(ctx, audit, to); err != nil {
				return parcel{}, err
			}
			checked = true
		}
		stored, err := page.park(ctx, to, s.queue)
		return stored, cmp.Or(audit.noteLater(ctx, stored.letters), err)
	})
}

func refuseSame(from, to *brokers.Broker) error {
	// Brokers in memory, and those in a caller's database, have a scheme for a name.
	if name := from.String(); from == to || name == to.String() && name[len(name)-1] != ':' {
		return fmt.Errorf("%s is both the source and the target", from)
	}
	return nil
}

// refuseAlias tells another URL of the source by finding the move's own first record there.
func refuseAlias(ctx context.Context, audit *recorder, to *brokers.Broker) error {
	changes, _ := readTrail(ctx, to, trailOf(audit.head.Queue), func(*ChangedLetter) bool { return false }) // Moving there loses nothing either way.
	if slices.ContainsFunc(changes, func(change Change) bool { return change.ID == audit.head.ID }) {
		return fmt.Errorf("%s is the source, under another name", to)
	}
	return nil
}

// remove passes the selected part of each page to dispose, which returns what may be removed.
func (s *Selection) remove(ctx context.Context, operator Operator, action, detail string, dispose func(parcel, *recorder) (parcel, error)) (Tally, error) {
	removed := Tally{ByReason: map[deadletter.Reason]int{}, UnknownIDs: s.UnknownIDs}
	if s.isSpent() {
		return removed, nil
	}
	audit, err := operator.begin(ctx, s.broker, Change{Action: action, Queue: s.queue, Filter: s.filter, Detail: detail})
	if err != nil {
		return removed, err
	}
	err = scan(ctx, s.broker, s.queue, driver.Take, func(page []deadletter.Envelope) ([]int, error) {
		selected := s.claim(page)
		if len(selected.indexes) == 0 {
			return nil, ctx.Err()
		}
		done, err := dispose(selected, audit)
		for _, letter := range done.letters {
			removed.add(letter.Reason)
		}
		if s.Progress != nil {
			s.Progress(removed.Count)
		}
		if err == nil && s.isSpent() {
			err = errEnough
		}
		return done.indexes, cmp.Or(err, ctx.Err())
	})
	if s.matches != nil && err == nil {
		removed.UnknownIDs = s.unseen.sorted()
	}
	return removed, audit.end(ctx, fmt.Sprintf("removed %d of %d", removed.Count, s.Count), err)
}

func (s *Selection) isSpent() bool {
	if s.matches != nil {
		return s.Count > 0 && s.Count == s.filter.Limit
	}
	return len(s.pending) == 0
}

func (s *Selection) claim(page []deadletter.Envelope) (selected parcel) {
	for i := range page {
		if letter := deadletter.Read(page[i], s.queue); !s.isSpent() && s.takes(&letter) {
			selected.add(i, &page[i], changedLetter(&letter, ""))
		}
	}
	return selected
}

func (s *Selection) takes(letter *deadletter.Letter) bool {
	if s.matches != nil {
		if !s.matches(letter) {
			return false
		}
		s.unseen.see(letter)
		s.add(letter.Reason)
		return true
	}
	key := keyOf(letter)
	if s.pending[key] == 0 {
		return false
	}
	if s.pending[key]--; s.pending[key] == 0 {
		delete(s.pending, key)
	}
	return true
}

// Move is Select and then [Selection.Move] in one reading of the queue, for a caller that needs no plan. progress may be nil.
func Move(ctx context.Context, from, to *brokers.Broker, queue string, filter Filter, operator Operator, progress func(moved int)) (Tally, error) {
	matches, err := filter.Matcher()
	if err != nil {
		return Tally{}, err
	}
	if _, err := describeQueue(ctx, from, queue); errors.Is(err, brokers.ErrQueueNotFound) { // A typo must not start an audit trail.
		return Tally{}, err
	}
	s := &Selection{
		Tally: Tally{ByReason: map[deadletter.Reason]int{}}, Progress: progress, broker: from, queue: queue, filter: filter,
		matches: matches, unseen: newSet(filter.IDs),
	}
	return s.Move(ctx, to, operator)
}
