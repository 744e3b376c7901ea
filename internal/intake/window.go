package intake

import "cmp"

const (
	defaultWindowBytes = 64 << 20
	minDefaultWindow   = 64
	windowPerWorker    = 8
	// firstWindow holds until a message has shown how large they are.
	firstWindow = 8
	// smoothing keeps one large message from collapsing the window.
	smoothing = 8
)

// window turns limits in messages and bytes into the one number that brokers
// take, a count of unsettled deliveries.
type window struct {
	maxMessages, maxBytes int
	size                  int
	meanBytes             int
	// roomy counts the messages in a row for which the window could have been twice as large.
	roomy, patience int
}

// Window returns the most deliveries that may be unsettled.
func (o Options) Window() int {
	return cmp.Or(o.WindowMessages, max(minDefaultWindow, windowPerWorker*o.Concurrency))
}

func newWindow(options Options) window {
	maxMessages := options.Window()
	return window{
		maxMessages: maxMessages,
		maxBytes:    cmp.Or(options.WindowBytes, defaultWindowBytes),
		size:        min(maxMessages, firstWindow),
	}
}

// observe takes in a payload's size.
func (w *window) observe(payloadBytes int) {
	if w.meanBytes == 0 {
		w.meanBytes = payloadBytes
	}
	w.meanBytes = max(1, w.meanBytes+(payloadBytes-w.meanBytes)/smoothing)
	fits := max(1, w.maxBytes/w.meanBytes)
	if fits < w.size*2 || w.size == w.maxMessages {
		w.roomy = 0
	} else {
		w.roomy++
	}
	// It shrinks at once, and grows only after small messages have lasted. By then the
	// prefetch of the last resize is used up, so that prefetches cannot pile up.
	if fits <= w.size/2 || w.roomy > w.patience {
		w.size, w.roomy = min(fits, w.maxMessages), 0
	}
	w.patience = 2 * w.maxMessages
}
