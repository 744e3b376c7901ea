package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

const (
	// fruitlessReads is how often a scan begins again without getting further.
	fruitlessReads = 3
	// removalsAtOnce keeps far below the queue of API requests, which all clients share and the server drops when full.
	removalsAtOnce = 250
	removalTimeout = 30 * time.Second

	codeSequenceNotFound jetstream.ErrorCode = 10043
	codeDeleteFailed     jetstream.ErrorCode = 10057
)

// scan is one pass over a parking queue.
type scan struct {
	client *client
	link   *link
	from   place
	visit  driver.Visitor
	// hold is nil for a scan that only browses.
	hold *hold
	// next and last are the sequence numbers that are still to be seen.
	next, last uint64
	// cleared is set while the stream holds nothing before next.
	cleared bool
}

func (c *client) Scan(ctx context.Context, queue string, mode driver.ScanMode, visit driver.Visitor) error {
	s := &scan{client: c, visit: visit}
	find := func(ctx context.Context, l *link) (err error) {
		s.link = l
		s.from, err = l.findLetters(ctx, queue)
		return err
	}
	if err := c.insist(ctx, find); err != nil {
		return err
	}
	if mode == driver.Take {
		if config := &s.from.info().Config; config.DenyDelete || config.Sealed {
			return fmt.Errorf("the stream %q does not allow deleting messages, so its letters can only be listed", config.Name)
		}
		var err error
		if s.hold, err = s.link.takeHold(ctx, queue); err != nil {
			return err
		}
		defer s.hold.release()
	}
	info := s.from.info()
	s.next, s.last, s.cleared = max(1, info.State.FirstSeq), info.State.LastSeq, roleOf(info) == roleParking && len(info.Config.Subjects) == 1 && !info.Config.DenyPurge
	return s.run(ctx)
}

// run asks the stream itself whether anything is left, as a reader's consumer may lag, or expire during a long visit.
func (s *scan) run(ctx context.Context) error {
	var trouble error
	for fruitless := 0; s.next <= s.last; {
		first, err := s.peek(ctx, s.next)
		if err != nil || first.sequence > s.last {
			return s.incomplete(ctx, err)
		}
		if fruitless++; fruitless > fruitlessReads {
			return s.incomplete(ctx, cmp.Or(trouble, errNoAnswer))
		}
		s.next = first.sequence
		read := s.readByConsumer
		if s.from.info().Config.Retention != jetstream.LimitsPolicy { // There a consumer would remove what it reads.
			read = s.readOneByOne
		}
		if trouble, err = read(ctx); err != nil {
			return err
		}
		if s.next > first.sequence {
			fruitless = 0
		}
	}
	return nil
}

func (s *scan) incomplete(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil || errors.Is(err, driver.ErrClosed) {
		return err
	}
	return fmt.Errorf("%w: %w", driver.ErrIncomplete, err)
}

// peek returns the first letter from a sequence number on, or one that is past the last.
func (s *scan) peek(ctx context.Context, from uint64) (letter stored, err error) {
	err = s.link.insist(ctx, func(ctx context.Context) error {
		raw, err := s.from.stream.GetMsg(ctx, from, jetstream.WithGetMsgSubject(s.from.subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			letter.sequence = s.last + 1
			return nil
		} else if err != nil {
			return err
		}
		if letter = (stored{raw.Sequence, raw.Header, raw.Data}); s.from.info().Config.AllowDirect {
			for _, added := range []string{jetstream.StreamHeader, jetstream.SubjectHeader, jetstream.SequenceHeader, jetstream.TimeStampHeaer} {
				raw.Header.Del(added)
			}
		}
		return nil
	})
	return letter, err
}

// readByConsumer returns trouble after which the scan can go on, or an error that ends it.
func (s *scan) readByConsumer(ctx context.Context) (trouble, err error) {
	r, trouble := s.link.read(ctx, s.from, s.next)
	if trouble != nil {
		return trouble, nil
	}
	defer r.close()
	for trouble = r.ask(); trouble == nil && s.next <= s.last; {
		var page []stored
		if page, trouble = r.page(ctx); len(page) == 0 {
			break
		}
		if trouble == nil && page[len(page)-1].sequence < s.last {
			trouble = r.ask() // It arrives during the visit.
		}
		if err := s.offer(ctx, page); err != nil {
			return nil, err
		}
	}
	return trouble, nil
}

func (s *scan) readOneByOne(ctx context.Context) (trouble, err error) {
	var page []stored
	for from, bytes := s.next, 0; from <= s.last && len(page) < pageMessages && bytes < pageBytes; {
		var letter stored
		if letter, trouble = s.peek(ctx, from); trouble != nil {
			break
		}
		page, from, bytes = append(page, letter), letter.sequence+1, bytes+len(letter.data)
	}
	return trouble, s.offer(ctx, page)
}

func (s *scan) offer(ctx context.Context, page []stored) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if s.hold != nil && s.hold.lost() != nil {
		return s.incomplete(ctx, s.hold.lost())
	}
	letters := make([]deadletter.Envelope, 0, len(page))
	for _, letter := range page {
		if s.next = letter.sequence + 1; letter.sequence <= s.last {
			letters = append(letters, toEnvelope(letter.header, letter.data))
		}
	}
	if len(letters) == 0 {
		return nil
	}
	indexes, err := s.visit(letters)
	if s.hold == nil {
		return err
	}
	// The copies are stored, so an interruption, or a new connection, must not leave their letters.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removalTimeout)
	defer cancel()
	if removeErr := s.client.insist(ctx, func(ctx context.Context, l *link) error { return s.remove(ctx, l, page[:len(letters)], indexes) }); removeErr != nil {
		return errors.Join(err, fmt.Errorf("cannot remove letters: %w", removeErr))
	}
	return err
}

func (s *scan) remove(ctx context.Context, l *link, page []stored, indexes []int) error {
	indexes = slices.Compact(slices.Sorted(slices.Values(indexes)))
	if s.cleared = s.cleared && len(indexes) == len(page); len(indexes) == 0 {
		return nil
	}
	// In a stream that was made anew during the visit, the same numbers are other letters.
	now, err := l.js.Stream(ctx, s.from.name())
	if err != nil {
		return err
	} else if !now.CachedInfo().Created.Equal(s.from.info().Created) {
		return fmt.Errorf("the stream %q was replaced", s.from.name())
	}
	if s.cleared {
		return now.Purge(ctx, jetstream.WithPurgeSequence(page[len(page)-1].sequence+1))
	}
	for part := range slices.Chunk(indexes, removalsAtOnce) {
		errs := make([]error, len(part))
		l.exchange(ctx, errs, func(i int) *nats.Msg { return l.removal(s.from.name(), page[part[i]].sequence) })
		if err := cmp.Or(slices.DeleteFunc(errs, isAlreadyGone)...); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) removal(stream string, sequence uint64) *nats.Msg {
	return &nats.Msg{Subject: l.api + "STREAM.MSG.DELETE." + stream, Data: fmt.Appendf(nil, `{"seq":%d,"no_erase":true}`, sequence)}
}

func isAlreadyGone(err error) bool {
	refusal, _ := errors.AsType[*jetstream.APIError](err)
	return hasCode(err, codeSequenceNotFound) || hasCode(err, codeDeleteFailed) && refusal.Description == "no message found"
}
