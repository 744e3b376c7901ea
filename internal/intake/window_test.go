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
		{0, 500, 128, 128},
	} {
		for range step.messages {
			w.observe(step.bytes)
		}
		if w.size < step.least || w.size > step.most {
			t.Errorf("after %d payloads of %d bytes the window is %d, want %d to %d", step.messages, step.bytes, w.size, step.least, step.most)
		}
	}
}

func TestWindowDoesNotSwingWithMixedSizes(t *testing.T) {
	w, resizes := newWindow(Options{Concurrency: 64}), 0
	for i := 1; i < 10_000; i++ {
		before, size := w.size, 1<<10
		if i%40 == 0 {
			size = 2 << 20
		}
		if w.observe(size); w.size != before {
			resizes++
		}
	}
	if resizes > 3 {
		t.Errorf("it was resized %d times", resizes)
	}
}
