package kafka

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
	"pgregory.net/rapid"
)

func TestProgressSurvivesItsCommit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 80
		p, finished := progress{busy: rapid.Bool().Draw(t, "busy"), lent: rapid.IntRange(0, 9).Draw(t, "lent")}, map[int64]bool{}
		for range rapid.IntRange(0, 40).Draw(t, "additions") {
			start := rapid.Int64Range(0, size-4).Draw(t, "start")
			end := start + rapid.Int64Range(0, 4).Draw(t, "length")
			for p.finished.add(start, end); start < end; start++ {
				finished[start] = true
			}
		}
		back := parseProgress(p.offset(), p.metadata())
		for offset := range int64(size) {
			if back.finished.has(offset) != finished[offset] || offset < p.offset() && !finished[offset] {
				t.Fatalf("offset %d in %v, committed at %d", offset, back.finished, p.offset())
			}
		}
		if finished[p.offset()] || back.busy != p.busy || back.lent != p.lent || back.finished.absent(0, size) != size-len(finished) {
			t.Fatalf("%+v came back as %+v", p, back)
		}
	})
}

func TestTooMuchProgressForACommitIsForgottenNotInvented(t *testing.T) {
	var p progress
	for offset := int64(1); offset < 100_000; offset += 2 {
		p.finished.add(offset, offset+1)
	}
	back := parseProgress(p.offset(), p.metadata()).finished
	if len(p.metadata()) > 4096 || len(back) < 1000 || !reflect.DeepEqual(back, p.finished[:len(back)]) {
		t.Errorf("%d bytes gave %d spans", len(p.metadata()), len(back))
	}
}

// Stored formats, version 1. These samples must never change.
func TestVersion1(t *testing.T) {
	for metadata, want := range map[string]progress{
		"tailrace:1 true 2 AgYEAg": {finished: offsetSet{{0, 10}, {11, 14}, {16, 17}}, busy: true, lent: 2},
		"tailrace:1 false 0 ":      {finished: offsetSet{{0, 10}}},
		"tailrace:1 true 2 AQ":     {finished: offsetSet{{0, 10}}},
		"another client's":         {finished: offsetSet{{0, 10}}},
	} {
		if got := parseProgress(10, metadata); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v, want %+v", metadata, got, want)
		}
	}

	removed, err := removals{}.with(storedRecords(t, "removed_v1.jsonl"))
	if err != nil {
		t.Fatal(err)
	}
	letters := survey{id: "this", removals: removed}
	if got, want := []offsetSet{letters.removed(0), letters.removed(1), letters.removed(2)}, []offsetSet{{{0, 5}}, nil, {{7, 8}}}; !reflect.DeepEqual(got, want) {
		t.Errorf("removed %v, want %v", got, want)
	}
	if _, err := removed.with([]*kgo.Record{{Value: []byte(`{"v":2}`)}}); err == nil {
		t.Error("an unknown version was passed over, so its letters would be replayed again")
	}

	got, err := control{}.with(storedRecords(t, "control_v1.jsonl"))
	want := control{Subscription: &subject{"orders", "billing", "orders.billing", "waits", "failed"}, Paused: new(true), Parking: true}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the control topic says %+v, %v; want %+v", got, err, want)
	}
}

func storedRecords(t *testing.T, file string) (records []*kgo.Record) {
	t.Helper()
	stored, err := os.ReadFile(filepath.Join("testdata", file))
	if err != nil {
		t.Fatal(err)
	}
	for line := range bytes.Lines(stored) {
		records = append(records, &kgo.Record{Topic: "orders.billing.tailrace", Value: line})
	}
	return records
}
