package triage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Imported says what an import did.
type Imported struct {
	Imported int `json:"imported"`
	// Present counts the letters that were skipped, as the queue already held them.
	Present int `json:"present"`
}

const (
	pageLetters = 1000
	pageBytes   = 8 << 20
)

// Import parks the letters of a file that Export wrote. It checks every line before it
// stores any, and skips letters that the queue already holds, so it can be run again
// after an interruption. A missing queue is created if it is named as parking queues are.
func Import(ctx context.Context, broker *brokers.Broker, queue string, file io.ReadSeeker, operator Operator) (result Imported, err error) {
	lines := 0
	if err := readExport(ctx, file, func(*deadletter.Envelope) error { lines++; return nil }); err != nil || lines == 0 {
		return result, err
	}
	present := map[letterKey]int32{}
	err = browse(ctx, broker, queue, Filter{}, func(letter *deadletter.Letter, _ *deadletter.Envelope) error {
		present[keyOf(letter)]++
		return nil
	})
	if err != nil && (!errors.Is(err, brokers.ErrQueueNotFound) || !deadletter.IsParkingName(queue)) {
		return result, err
	}
	audit, err := operator.begin(ctx, broker, Change{Action: "import", Queue: queue})
	if err != nil {
		return result, err
	}

	var page parcel
	size := 0
	flush := func() error {
		stored, err := page.park(ctx, broker, queue)
		result.Imported += len(stored.letters)
		page, size = parcel{}, 0
		return cmp.Or(audit.noteLater(ctx, stored.letters), err)
	}
	err = readExport(ctx, file, func(message *deadletter.Envelope) error {
		letter := deadletter.Read(*message, queue)
		if key := keyOf(&letter); present[key] > 0 {
			present[key]--
			result.Present++
			return nil
		}
		page.add(0, message, changedLetter(&letter, ""))
		if size += len(message.Payload); size < pageBytes && len(page.messages) < pageLetters {
			return nil
		}
		return flush()
	})
	if err == nil {
		err = flush()
	}
	return result, audit.end(ctx, fmt.Sprintf("imported %d, skipped %d", result.Imported, result.Present), err)
}
