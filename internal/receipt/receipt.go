// Package receipt carries the results of a replay's canaries from a route to the
// operator. A copy names its wave in a header, and the route adds up how first
// attempts went in its subscription's journal. No other delivery touches it.
package receipt

import (
	"context"
	"encoding/json"
	"log/slog"
	"sync"
	"time"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Header names a copy's wave. Like all of Tailrace's headers it is hidden from
// handlers, and no retry keeps it.
const Header = "tailrace-receipt"

// Count is how first attempts went.
type Count struct {
	Passed int `json:"passed"`
	Failed int `json:"failed"`
}

// record is version 1 of a receipt. It shares the journal with other events. One
// without counts says that a route has begun the wave, and will report on it.
type record struct {
	Version int    `json:"v"`
	Event   string `json:"event"`
	Wave    string `json:"wave"`
	Count
}

const (
	event = "receipt"
	// Producers can write the header too, so these bound what it can cost.
	maxWaveBytes, maxWaves = 64, 20_000
	// gatherTime makes one record serve many attempts.
	gatherTime = 20 * time.Millisecond
	storeTime  = 10 * time.Second
)

// Writer gives one subscription's receipts. It is safe for concurrent use, and a nil one gives none.
type Writer struct {
	journal driver.Journal
	sub     driver.Subscription
	log     *slog.Logger
	writing sync.WaitGroup

	mu     sync.Mutex
	begun  map[string]func()
	unsent map[string]Count
}

// NewWriter returns nil for a driver without a journal.
func NewWriter(d driver.Driver, sub driver.Subscription, log *slog.Logger) *Writer {
	journal, ok := d.(driver.Journal)
	if !ok {
		return nil
	}
	return &Writer{journal: journal, sub: sub, log: log, begun: map[string]func(){}, unsent: map[string]Count{}}
}

func (w *Writer) waveOf(message *deadletter.Envelope) string {
	if wave := message.Headers.Text(Header); w != nil && len(wave) <= maxWaveBytes {
		return wave
	}
	return ""
}

// Begin precedes an attempt. A wave's first one waits until it is on record that a
// route has it, so that a hang or a crash is not taken for a consumer without receipts.
func (w *Writer) Begin(message *deadletter.Envelope) {
	wave := w.waveOf(message)
	if wave == "" {
		return
	}
	w.mu.Lock()
	announce := w.begun[wave]
	if announce == nil {
		if len(w.begun) == maxWaves {
			clear(w.begun)
		}
		announce = sync.OnceFunc(func() { w.store(wave, Count{}) })
		w.begun[wave] = announce
	}
	w.mu.Unlock()
	announce()
}

// End follows a first attempt.
func (w *Writer) End(message *deadletter.Envelope, passed bool) {
	wave := w.waveOf(message)
	if wave == "" {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	count, gathering := w.unsent[wave]
	if passed {
		count.Passed++
	} else {
		count.Failed++
	}
	if w.unsent[wave] = count; !gathering {
		w.writing.Go(func() { w.flush(wave) })
	}
}

func (w *Writer) flush(wave string) {
	time.Sleep(gatherTime)
	w.mu.Lock()
	count := w.unsent[wave]
	delete(w.unsent, wave)
	w.mu.Unlock()
	w.store(wave, count)
}

// store tries once. A receipt that is lost makes a replay stop, which is the safe side.
func (w *Writer) store(wave string, count Count) {
	ctx, cancel := context.WithTimeout(context.Background(), storeTime)
	defer cancel()
	encoded, err := json.Marshal(record{Version: 1, Event: event, Wave: wave, Count: count})
	if err == nil {
		err = w.journal.Append(ctx, w.sub, encoded)
	}
	if err != nil {
		w.log.Warn("cannot give a replay its receipt", "error", err)
	}
}

// Close follows the last attempt.
func (w *Writer) Close() {
	if w != nil {
		w.writing.Wait()
	}
}
