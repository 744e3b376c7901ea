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
}

func newWindow(options Options) window {
	maxMessages := cmp.Or(options.WindowMessages, max(minDefaultWindow, windowPerWorker*options.Concurrency))
	return window{
		maxMessages: maxMessages,
		maxBytes:    cmp.Or(options.WindowBytes, defaultWindowBytes),
		size:        min(maxMessages, firstWindow),
	}
}

// observe takes in a payload's size, and reports whether the window changed.
func (w *window) observe(payloadBytes int) bool {
	if w.meanBytes == 0 {
		w.meanBytes = payloadBytes
	}
	w.meanBytes = max(1, w.meanBytes+(payloadBytes-w.meanBytes)/smoothing)
	fits := max(1, w.maxBytes/w.meanBytes)
	wanted := min(fits, w.maxMessages)
	// A resize costs round trips, so only a large difference earns one.
	if wanted == w.size || fits > w.size/2 && fits < w.size*2 {
		return false
	}
	w.size = wanted
	return true
}
