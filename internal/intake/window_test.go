package intake

import "testing"

func TestWindowFollowsPayloadSize(t *testing.T) {
	w := newWindow(Options{Concurrency: 16})
	for _, step := range []struct{ bytes, messages, least, most int }{
		{0, 0, firstWindow, firstWindow},
		{1 << 10, 1, 128, 128},
		{4 << 20, 1, 128, 128}, // One large message changes nothing.
		{8 << 20, 50, 8, 16},
		{200 << 20, 50, 1, 1},
		{0, 200, 128, 128},
	} {
		for range step.messages {
			w.observe(step.bytes)
		}
		if w.size < step.least || w.size > step.most {
			t.Errorf("after %d payloads of %d bytes the window is %d, want %d to %d", step.messages, step.bytes, w.size, step.least, step.most)
		}
	}
}
