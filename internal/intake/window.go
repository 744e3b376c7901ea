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
	// A resize costs round trips, so only a large difference earns one.
	if fits <= w.size/2 || fits >= w.size*2 {
		w.size = min(fits, w.maxMessages)
	}
}
